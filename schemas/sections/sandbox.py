"""A job file's `sandbox` section."""

from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from rollq.schemas.sections.section import Section


class SandboxConfig(Section):
    """Where code that the model wrote is run, and within what limits."""

    type: Literal["bubblewrap", "sandbox_fusion", "none"] = Field(
        "bubblewrap",
        description="What isolates the model's code: `bubblewrap` on the worker, the "
        "`sandbox_fusion` server at `url`, or `none`, which runs it with the worker's rights.",
    )
    url: str | None = Field(
        None,
        description="The URL of the SandboxFusion server, such as `http://localhost:8080`, for "
        "the sandbox type `sandbox_fusion`.",
    )
    timeout_seconds: float = Field(
        10.0,
        gt=0,
        le=3600,
        description="Seconds of CPU time that one program may use. It may sleep for as long "
        "again. Time spent waiting for a core of a busy machine does not count.",
    )
    memory_mb: int = Field(
        1024,
        ge=64,
        le=2**20,
        description="Megabytes of memory that one program may use, over all of its processes.",
    )
    max_processes: int = Field(
        32,
        ge=1,
        le=4096,
        description="The most processes and threads that one program may have at once. Only "
        "`bubblewrap` enforces it.",
    )
    files_mb: int = Field(
        64,
        ge=1,
        le=2**20,
        description="Megabytes that one program's files may take, with its input. Under "
        "`bubblewrap` they are kept in memory, and in other sandboxes the limit is on each file.",
    )
    output_mb: int = Field(
        8, ge=1, le=1024, description="Megabytes that one program may print before it is stopped."
    )
    concurrency: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="The most programs that one worker runs at once, for each `code` reward and "
        "for the `python` tool. By default one for each core, as far as half of the machine's "
        "memory allows, or 16 with `sandbox_fusion`.",
    )

    @model_validator(mode="after")
    def _check_url(self) -> Self:
        if self.url is None:
            if self.type == "sandbox_fusion":
                raise ValueError("sandbox_fusion needs a server. Add url: http://HOST:PORT")
            return self
        if self.type != "sandbox_fusion":
            raise ValueError(f"{self.type} uses no url. Remove it, or set type: sandbox_fusion")
        parts = urlsplit(self.url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("write its url as http://HOST:PORT, or with https")
        if "@" in parts.netloc:
            raise ValueError("a job file holds no secret. Remove the password from its url")
        return self
