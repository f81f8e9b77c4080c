"""A job file's `data` section."""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Discriminator, Field, JsonValue, Tag, model_validator

from rollq.schemas.sections.section import Section, Text
from rollq.schemas.template import fields_of

Format = Literal["json", "parquet", "csv", "tsv", "text"]


class HubData(Section):
    dataset: Text = Field(description="Its id on the Hugging Face hub, such as `openai/gsm8k`.")
    subset: str | None = Field(None, description="Its configuration, such as `main`.")
    split: str = Field("train", description="Such as `test`, or `train[:1000]`.")
    revision: str | None = Field(None, description="A branch, tag or commit.")


def _form(source: Any) -> str:
    return "hub" if isinstance(source, dict | HubData) else type(source).__name__


Source = Annotated[
    Annotated[Text, Tag("str")]
    | Annotated[list[Text], Field(min_length=1), Tag("list")]
    | Annotated[HubData, Tag("hub")],
    Discriminator(
        _form,
        custom_error_type="source",
        custom_error_message="must be a file, a list of files or {dataset: ID}",
    ),
]


def _is_an_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f"'{name}' is unknown. Name one such as utf-8 or cp1251") from None
    return codecs.lookup(name).name


class DataConfig(Section):
    train: Source = Field(description="A file, a glob, a list of either, or a hub data set.")
    eval: Source | None = Field(None, description="Held-out prompts to evaluate on, likewise.")
    eval_split: float | None = Field(
        None,
        gt=0,
        description="Holds out rows of `train` instead: a share of them if below 1, else so many.",
    )
    format: Literal["auto", Format] = Field("auto", description="`auto` goes by the file's name.")
    encoding: Annotated[str, AfterValidator(_is_an_encoding)] | None = Field(
        None, description="Of text files that are not Unicode or Windows-1252, such as `cp1251`."
    )
    prompt_column: Text | None = Field(
        None,
        description="The column with the prompt: a string or a list of messages. By default it "
        "is found by its name.",
    )
    prompt_template: str | None = Field(
        None, description="Makes the prompt from `{prompt}` and any other `{column}`."
    )
    prompt_format: Literal["auto", "chat", "plain"] = Field(
        "auto",
        description="`chat` makes a string a user turn of the chat template, and `plain` has the "
        "model continue it. `auto` is `chat` if there is a chat template.",
    )
    system_prompt: str | None = Field(
        None, description="A system turn for every chat prompt that has none."
    )
    chat_template: Text | None = Field(
        None, description="A Jinja template, or a file with one, in place of the model's."
    )
    chat_template_kwargs: dict[str, JsonValue] = Field(
        {}, description="Variables for the chat template, such as `{enable_thinking: false}`."
    )
    max_prompt_tokens: int | None = Field(
        None,
        ge=2,
        description="The longest prompt. By default the model's context less "
        "`generate.max_new_tokens`.",
    )
    overlong_prompts: Literal["cut_start", "cut_middle", "drop", "refuse"] = Field(
        "cut_start", description="What happens to a longer one."
    )
    shuffle: bool = Field(True, description="Take the rows in a new seeded order every epoch.")
    offset: int = Field(
        0, description="Starts this many rows further on in that order. A branch sets it itself."
    )

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.eval and self.eval_split:
            raise ValueError("eval and eval_split both give held-out prompts. Remove one")
        if (self.eval_split or 0) >= 1 and not float(self.eval_split or 0).is_integer():
            raise ValueError("eval_split is a share below 1, or a whole number of rows")
        if self.prompt_template is not None and not fields_of(self.prompt_template):
            raise ValueError(
                "prompt_template has no field, so every prompt would be the same. Put {prompt} "
                "or a {column} in it, in single braces"
            )
        return self

    @property
    def reads_prompt_column(self) -> bool:
        return self.prompt_template is None or "prompt" in fields_of(self.prompt_template)

    @property
    def chat_template_file(self) -> str | None:
        return None if "{" in (self.chat_template or "") else self.chat_template
