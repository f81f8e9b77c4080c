"""Where a job's rows come from: files, a data set on the hub, or a mix of named sources."""

import re
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag

from rollq.schemas.given import is_given
from rollq.schemas.sections.section import Section, Text

MAX_NAME_LENGTH = 60


class HubData(Section):
    """A data set on the Hugging Face hub."""

    dataset: Text = Field(
        description="The data set's id on the Hugging Face hub, such as `openai/gsm8k`."
    )
    subset: str | None = Field(
        None, description="The name of the data set's configuration (subset), such as `main`."
    )
    split: str = Field(
        "train",
        description="The split of the data set to load, such as `test`, or a slice such as "
        "`train[:1000]`.",
    )
    revision: str | None = Field(
        None, description="The data set's branch, tag or commit on the Hugging Face hub."
    )


def _check_name(name: str) -> str:
    if not re.fullmatch(rf"[A-Za-z0-9_-]{{1,{MAX_NAME_LENGTH}}}", name):
        raise ValueError(
            f"it goes into the names of metrics, so use up to {MAX_NAME_LENGTH} letters, digits, "
            "_ or -"
        )
    return name


def _check_weight(weight: float) -> float:
    if weight <= 0:
        raise ValueError("set it above 0. To train without a source, remove its entry")
    return weight


class NamedSource(Section):
    """One source of a data mix, or one named set of held-out prompts."""

    name: Annotated[str, AfterValidator(_check_name)] | None = Field(
        None,
        description="The source's name in metrics, rollouts and the column `data_source`. By "
        "default that of its file or data set.",
    )
    weight: Annotated[float, AfterValidator(_check_weight)] | None = Field(
        None,
        description="The source's share of each training step's prompts, relative to the other "
        "weights. By default 1, or its number of rows if no source has a weight.",
    )
    prompt_column: Text | None = Field(
        None, description="The column with the prompt in this source, if it is not a usual one."
    )
    answer_column: Text | None = Field(
        None,
        description="The column with the reference answer in this source, if it is not a usual "
        "one.",
    )
    response_column: Text | None = Field(
        None,
        description="The column with the response for `sft` in this source, if it is not a usual "
        "one.",
    )


class FileSource(NamedSource):
    """A named source whose rows are in files."""

    path: Text = Field(
        description="The source's data: a file, a glob, or a folder from `save_to_disk`."
    )


class HubSource(NamedSource, HubData):
    """A named source whose rows are a data set on the Hugging Face hub."""


def name_of(entry: FileSource | HubSource) -> str:
    """Returns a source's own name, or else one made of its file's or its data set's."""
    if entry.name:
        return entry.name
    written = entry.path if isinstance(entry, FileSource) else entry.dataset
    path = PurePath(written.partition(":")[2] if is_given(written) else written)
    stem = next((part for part in reversed(path.parts) if "*" not in part), "").partition(".")[0]
    return re.sub(r"[^A-Za-z0-9_-]+", "_", stem)[:MAX_NAME_LENGTH] or "data"


def _tag_of_entry(entry: Any) -> str:
    if isinstance(entry, dict):
        return "HubSource" if "dataset" in entry else "FileSource"
    return type(entry).__name__


def _tag_of(source: Any) -> str:
    """Returns the tag of the form in `Source` that is to validate a value."""
    return "HubData" if isinstance(source, dict) else type(source).__name__


def _as_list_if_named(source: Any) -> Any:
    """Puts a named source that stands alone into a list."""
    is_named = isinstance(source, dict) and source.keys() & {"path", *NamedSource.model_fields}
    return [source] if is_named else source


Entry = Annotated[
    Annotated[Text, Tag("str")]
    | Annotated[FileSource, Tag("FileSource")]
    | Annotated[HubSource, Tag("HubSource")],
    Discriminator(
        _tag_of_entry,
        custom_error_type="source",
        custom_error_message="must be a file, {path: FILE} or {dataset: ID}",
    ),
]
Source = Annotated[
    Annotated[Text, Tag("str")]
    | Annotated[list[Entry], Field(min_length=1), Tag("list")]
    | Annotated[HubData, Tag("HubData")],
    Discriminator(
        _tag_of,
        custom_error_type="source",
        custom_error_message="must be a file, a list of files or {dataset: ID}",
    ),
    BeforeValidator(_as_list_if_named),
]


def named_sources(source: Source | None) -> list[FileSource | HubSource]:
    """Returns the entries of a mix. There are none if the source is only paths or one data set."""
    if not isinstance(source, list) or all(isinstance(entry, str) for entry in source):
        return []
    return [FileSource(path=entry) if isinstance(entry, str) else entry for entry in source]
