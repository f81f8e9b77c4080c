"""A job file's `data` section."""

import codecs
import datetime
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from rollq.schemas.sections.section import Section, Text
from rollq.schemas.sections.sources import Source, name_of, named_sources
from rollq.schemas.template import fields_of

Format = Literal["json", "parquet", "csv", "tsv", "text"]
PromptPart = Literal["input", "system", "history", "tools", "chat_template_kwargs"]


def _check_encoding(name: str) -> str:
    """Returns Python's own name for a text encoding, and refuses any other codec."""
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f"'{name}' is unknown. Name one such as utf-8 or cp1251") from None
    return codecs.lookup(name).name


def _check_date(value: object) -> str:
    """Returns a date as YYYY-MM-DD. YAML gives one that has no quotes as a `date`."""
    text = str(value)
    try:
        return datetime.date.fromisoformat(text).isoformat()
    except ValueError:
        raise ValueError(f"write it as YYYY-MM-DD, such as 2026-01-31, not {text!r}") from None


class DataConfig(Section):
    """The prompts to train and evaluate on, and how they are read."""

    train: Source = Field(
        description="The training data: a file, a glob, a folder from `save_to_disk`, a list of "
        "these, or `{dataset: ID}` for a data set on the Hugging Face hub. A list with entries "
        "such as `{name: math, path: FILE, weight: 3}` is a mix.",
    )
    eval: Source | None = Field(
        None,
        description="The held-out (validation) data to evaluate on: a file, a glob, a folder from "
        "`save_to_disk`, a list of these, or `{dataset: ID}` for a data set on the Hugging Face "
        "hub. Entries such as `{name: math, path: FILE}` are evaluated apart as well as together.",
    )
    eval_split: float | None = Field(
        None,
        gt=0,
        description="Holds out rows of `data.train` for evaluation, in place of `data.eval`: this "
        "share of the rows if it is below 1, else this many rows.",
    )
    format: Literal["auto", Format] = Field(
        "auto",
        description="The format of the data files. `auto` goes by each file's extension, `json` "
        "includes JSON Lines, and `text` has a prompt on each line.",
    )
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = Field(
        None,
        description="The character encoding of data files that are neither Unicode nor "
        "Windows-1252, such as `cp1251`.",
    )
    prompt_column: Text | None = Field(
        None,
        description="The data column with the prompt: a string, or a list of chat messages. By "
        "default it is found by a usual name, such as `prompt`, `messages` or `question`.",
    )
    prompt_parts: dict[PromptPart, Text] = Field(
        {},
        description="The data columns with the other parts of a prompt, such as `{system: "
        "persona}`. The parts are `system`, `history`, `tools`, `chat_template_kwargs` and "
        "Alpaca's `input`. By default each is found by that name.",
    )
    ignore_columns: list[Text] = Field(
        [],
        description="Data columns that are no part of the prompt although their names suggest it, "
        "such as `system` or `images`. They are neither used in it nor warned of. Rewards still "
        "get them.",
    )
    continue_final_message: bool | None = Field(
        None,
        description="Whether the model continues a prompt that ends on an assistant turn (a "
        "prefill). If false that turn is cut, and by default it is cut with a warning. In a column "
        "of whole chats, such as `messages`, it is the answer and is always cut.",
    )
    prompt_template: str | None = Field(
        None,
        description="A template that makes each row's prompt. `{prompt}` stands for the prompt "
        "column, and `{NAME}` for any other column.",
    )
    prompt_format: Literal["auto", "chat", "plain"] = Field(
        "auto",
        description="How a prompt that is a string reaches the model. `chat` makes it a user turn "
        "of the chat template, and `plain` has the model continue it. `auto` is `chat` if there "
        "is a chat template, else `plain`.",
    )
    system_prompt: str | None = Field(
        None, description="A system prompt, which is added to every chat prompt that has none."
    )
    chat_template: Text | None = Field(
        None,
        description="A Jinja chat template, or a file with one, to use in place of the model's "
        "own.",
    )
    chat_template_kwargs: dict[str, JsonValue] = Field(
        {},
        description="Variables for the chat template, such as `{enable_thinking: false}`. A row's "
        "own take their place.",
    )
    template_date: Annotated[str, BeforeValidator(_check_date)] | None = Field(
        None,
        description="The date that a chat template prints as today's, as YYYY-MM-DD. By default "
        "the day on which the job is submitted, in UTC.",
    )
    max_prompt_tokens: int | None = Field(
        None,
        ge=2,
        description="The most tokens in a prompt (the maximum prompt length). By default the "
        "model's context length less `generate.max_new_tokens`.",
    )
    overlong_prompts: Literal["cut_start", "cut_middle", "drop", "refuse"] = Field(
        "cut_start",
        description="What happens to a prompt that is longer than `max_prompt_tokens`. "
        "`cut_start` truncates it from the left, `cut_middle` removes its middle, `drop` leaves "
        "its row out, and `refuse` makes it an error.",
    )
    shuffle: bool = Field(
        True,
        description="Whether the training rows are shuffled, in a new seeded order every epoch. "
        "If false, they are taken in the data's order.",
    )
    offset: int = Field(
        0,
        description="The number of training rows that are skipped before step 1, in the order in "
        "which training takes them. A job that branches from another sets it itself.",
    )
    skip_solved: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="Rests each training prompt whose recent pass rate is above this, such as 0.9, "
        "and samples another in its place. By default none is rested.",
    )
    rest_epochs: float = Field(
        4.0,
        gt=0,
        description="For how many passes over its source a prompt that `skip_solved` rests stays "
        "away, before it is tried again.",
    )

    @model_validator(mode="after")
    def _check_that_keys_agree(self) -> Self:
        if self.eval and self.eval_split:
            raise ValueError("eval and eval_split both give held-out prompts. Remove one")
        split = self.eval_split
        if split is not None and split >= 1 and not float(split).is_integer():
            raise ValueError("eval_split is a share below 1, or a whole number of rows")
        if self.prompt_template is not None and not fields_of(self.prompt_template):
            raise ValueError(
                "prompt_template has no field, so every prompt would be the same. Put {prompt} "
                "or a {column} in it, in single braces"
            )
        return self

    @model_validator(mode="after")
    def _check_named_sources(self) -> Self:
        for key, source in (("train", self.train), ("eval", self.eval)):
            names = [name_of(entry) for entry in named_sources(source)]
            for index, name in enumerate(names):
                if name in names[:index]:
                    raise ValueError(
                        f"{key}.{names.index(name)} and {key}.{index} both have the name '{name}'. "
                        "Give each a `name` of its own"
                    )
        if any(entry.weight for entry in named_sources(self.eval)):
            raise ValueError("an evaluation takes each prompt once. Remove `weight` from eval")
        return self

    @property
    def train_names(self) -> list[str]:
        """The names of the sources in the training mix, which are none if it is no mix."""
        return [name_of(entry) for entry in named_sources(self.train)]

    @property
    def eval_names(self) -> list[str]:
        """The names of the held-out sets. Rows that `eval_split` holds out keep their source's."""
        if self.eval_split:
            return self.train_names
        return [name_of(entry) for entry in named_sources(self.eval)]

    @property
    def has_names(self) -> bool:
        """Whether the training data or the held-out data has named sources."""
        return bool(self.train_names or self.eval_names)

    @property
    def reads_prompt_column(self) -> bool:
        """Whether rows need a prompt column. They do not if a template uses only other columns."""
        return self.prompt_template is None or "prompt" in fields_of(self.prompt_template)

    @property
    def chat_template_file(self) -> str | None:
        """The file that `chat_template` names, or None if it is unset or is a template itself."""
        if self.chat_template is None or "{" in self.chat_template:
            return None
        return self.chat_template
