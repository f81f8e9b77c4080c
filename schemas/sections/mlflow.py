"""A job file's `mlflow` section. It has no effect on the weights."""

from typing import Annotated

from pydantic import Field

from rollq.schemas.sections.section import Section

# MLflow refuses a whole batch for one bad name, so names are checked before they get there.
PlainName = Annotated[str, Field(max_length=200, pattern="^[A-Za-z0-9_][A-Za-z0-9_. -]*$")]
Name = Annotated[str, Field(min_length=1, max_length=200)]


class MlflowConfig(Section):
    experiment: Name | None = Field(None, description="By default the job's `name`.")
    run_name: Name | None = Field(
        None, description="Any overrides are added to it. With neither, it is the job's id."
    )
    tags: dict[PlainName, str | int | float | bool] = Field(
        {}, max_length=90, description="The run's tags."
    )
    log_model: bool = Field(
        False, description="Log the final model, as `runs:/RUN_ID/model`, when the job succeeds."
    )
    register_as: PlainName | None = Field(
        None, description="Log it, and add it to the model registry as a version of this name."
    )
