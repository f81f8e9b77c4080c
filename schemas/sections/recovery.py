"""A job file's `checkpoint` and `unit` sections. Neither has any effect on the weights."""

from pydantic import Field

from rollq.schemas.sections.section import Section


class CheckpointConfig(Section):
    every: int | None = Field(
        None, ge=1, description="Steps between checkpoints. By default they go by `minutes`."
    )
    minutes: float = Field(10.0, gt=0, description="Time between them, unless `every` is set.")
    keep_every: int | None = Field(
        None,
        ge=1,
        description="Every step that is a multiple of this gets one that is never deleted. Of "
        "the others, the latest two are kept.",
    )
    snapshot_every: int = Field(
        20,
        ge=1,
        description="In bfloat16, one version in this many is stored whole, and the others as "
        "[deltas](scaling.md#weights). 1 stores all whole.",
    )


class UnitConfig(Section):
    attempts: int = Field(
        5, ge=1, description="How often a unit may raise, hang or lose its worker."
    )
    timeout_seconds: float = Field(
        3600.0,
        gt=0,
        description="A unit counts as hung after this long without finishing a micro-batch. "
        "Loading the model must fit in it.",
    )
