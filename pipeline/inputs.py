"""A job with its own copy of all that it reads."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from rollq.schemas.job import Job
from rollq.schemas.sections.lora import DEFAULT_RANK

ADAPTER_CONFIG = "adapter_config.json"


class Findings(BaseModel):
    """What checking the job's data found out."""

    # By kind, what the user should know of how it was read. They become the job's first warnings.
    notes: dict[str, str] = {}
    # By its place, a prompt for each order of roles.
    examples: dict[str, Any] = {}
    # How the chat template ends every prompt, if one is used.
    template_ending: str | None = None


@dataclass(frozen=True)
class Inputs:
    job: Job
    folder: Path

    @property
    def train_file(self) -> Path:
        return self.folder / "data" / "train.arrow"

    @property
    def eval_file(self) -> Path:
        return self.folder / "data" / "eval.arrow"

    @property
    def columns_file(self) -> Path:
        return self.folder / "data" / "columns.json"

    @property
    def columns(self) -> list[str]:
        """Every column that any row of the data has."""
        return list(json.loads(self.columns_file.read_bytes()))

    def read_findings(self) -> Findings:
        file = self.folder / "data" / "findings.json"
        return Findings.model_validate_json(file.read_bytes()) if file.exists() else Findings()

    def write_findings(self, findings: Findings) -> None:
        (self.folder / "data" / "findings.json").write_bytes(findings.model_dump_json().encode())

    @property
    def model_folder(self) -> Path:
        """The model's configuration and tokenizer, and its weights unless the hub has them."""
        return self.folder / "model"

    @property
    def model_source(self) -> str:
        return self.job.model.path if self.job.model.revision else str(self.model_folder)

    @property
    def has_adapter(self) -> bool:
        """Whether version 0's adapter is the user's, and not a new one that changes nothing."""
        return bool(self.job.lora and self.job.lora.adapter)

    @property
    def adapter_folder(self) -> Path:
        return self.folder / "adapter"

    @property
    def adapter_config(self) -> dict[str, Any]:
        file = self.adapter_folder / ADAPTER_CONFIG
        return dict(json.loads(file.read_bytes())) if self.has_adapter else {}

    @property
    def lora_rank(self) -> int:
        """The highest of any layer."""
        own = (self.job.lora and self.job.lora.rank) or DEFAULT_RANK
        config = self.adapter_config
        return int(max([config.get("r", own), *(config.get("rank_pattern") or {}).values()]))

    @property
    def algorithm_folder(self) -> Path:
        return self.folder / "algorithm"

    def reward_folder(self, index: int) -> Path:
        return self.folder / "rewards" / str(index)
