"""A job file's `sandbox` section."""

from typing import Literal

from pydantic import Field

from rollq.schemas.sections.section import Section


class SandboxConfig(Section):
    """Where code that the model wrote is run, and within what limits."""

    type: Literal["bubblewrap", "sandbox_fusion", "none"] = Field(
        "bubblewrap",
        description="What isolates the model's code: `bubblewrap` on the worker, the "
        "`sandbox_fusion` server at `url`, or `none`, which runs it with the worker's rights.",
    )
    timeout_seconds: float = Field(
        10.0, gt=0, le=3600, description="Seconds that one program may run."
    )
