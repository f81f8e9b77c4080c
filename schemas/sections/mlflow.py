"""A job file's `mlflow` section. It has no effect on the weights."""

from typing import Annotated

from pydantic import Field

from rollq.schemas.sections.section import Section

# MLflow refuses a whole batch for one bad name, so names are checked before they get there.
PlainName = Annotated[str, Field(max_length=200, pattern="^[A-Za-z0-9_][A-Za-z0-9_. -]*$")]
Name = Annotated[str, Field(min_length=1, max_length=200)]


class MlflowConfig(Section):
    """How the job is logged to MLflow."""

    experiment: Name | None = Field(
        None,
        description="The MLflow experiment that the job's run is logged in. By default the job's "
        "`name`.",
    )
    run_name: Name | None = Field(
        None,
        description="The name of the job's MLflow run. Any overrides from the command line are "
        "added to it. With no name and no overrides, it is the job's id.",
    )
    tags: dict[PlainName, str | int | float | bool] = Field(
        {}, max_length=90, description="Tags for the job's MLflow run, as names with values."
    )
    log_model: bool = Field(
        False,
        description="Whether the final model is logged to MLflow, as `runs:/RUN_ID/model`, when "
        "the job succeeds.",
    )
    register_as: PlainName | None = Field(
        None,
        description="A name in MLflow's model registry. When the job succeeds, its final model is "
        "logged and registered as a new version of this name.",
    )

    @property
    def wants_model(self) -> bool:
        """Whether the final model is to be uploaded."""
        return self.log_model or self.register_as is not None
