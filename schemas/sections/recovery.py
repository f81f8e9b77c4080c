"""A job file's `checkpoint` and `unit` sections. Neither has any effect on the weights."""

from typing import Annotated, Literal

from pydantic import Field

from rollq.schemas.sections.section import Section

# With `minutes: auto`, the least time between checkpoints and the most of a job's that they take.
AUTO_MINUTES = 10
AUTO_SHARE = 0.05


class CheckpointConfig(Section):
    """When checkpoints are written, which are kept, and how weights are stored."""

    every: int | None = Field(
        None,
        ge=1,
        description="Steps between checkpoints (the save frequency). By default checkpoints go by "
        "`minutes`.",
    )
    minutes: Annotated[float, Field(gt=0)] | Literal["auto"] = Field(
        "auto",
        description="Minutes between checkpoints, unless `every` is set. `auto` is "
        f"{AUTO_MINUTES}, or as many more as keeps writing them to {AUTO_SHARE:.0%} of the job's "
        "time.",
    )
    keep_every: int | None = Field(
        None,
        ge=1,
        description="Every step that is a multiple of this gets a checkpoint that is never "
        "deleted. Of the other checkpoints, the latest two are kept.",
    )
    snapshot_every: int = Field(
        20,
        ge=1,
        description="In a bfloat16 job, one version of the weights in this many is stored in "
        "full, and each of the others as a delta: its changes since the version before. 1 stores "
        "every version in full.",
    )


class UnitConfig(Section):
    """The retries and the time-out of a unit of work, which is one stage run on one batch."""

    attempts: int = Field(
        5,
        ge=1,
        description="The most failures of one unit of work before the job fails. An error or a "
        "hang counts once every able worker has met it, and a worker's death always counts. An "
        "error that would only recur fails the job the first time that it counts.",
    )
    timeout_seconds: float = Field(
        3600.0,
        gt=0,
        description="Seconds that a unit of work may go without finishing a micro-batch before it "
        "counts as hung. Loading the model must fit in this time.",
    )
