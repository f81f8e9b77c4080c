"""A job, with its own copy of everything that it reads."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from rollq.schemas.job import Job
from rollq.schemas.sections.lora import DEFAULT_RANK

ADAPTER_CONFIG = "adapter_config.json"


class Findings(BaseModel):
    """What was found out when the job's data was checked."""

    # What the user should know of how the data was read, by kind. These are the first warnings.
    notes: dict[str, str] = {}
    # One prompt for each order of roles that occurs, by its place in the data.
    examples: dict[str, Any] = {}
    # How the chat template ends every prompt, if one is used.
    template_ending: str | None = None


@dataclass(frozen=True)
class Inputs:
    """A job, and the folder of the data, code and model files that were copied at submit."""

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
        """The folder of the model's configuration, tokenizer and, unless on the hub, weights."""
        return self.folder / "model"

    @property
    def model_source(self) -> str:
        """The hub name or the folder that `from_pretrained` loads version 0 from."""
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
        """The configuration of the user's adapter, which is empty if the job names none."""
        file = self.adapter_folder / ADAPTER_CONFIG
        return dict(json.loads(file.read_bytes())) if self.has_adapter else {}

    @property
    def lora_rank(self) -> int:
        """The highest LoRA rank of any layer."""
        lora = self.job.lora
        job_rank = lora.rank if lora and lora.rank else DEFAULT_RANK
        config = self.adapter_config
        ranks_by_layer = config.get("rank_pattern") or {}
        return int(max([config.get("r", job_rank), *ranks_by_layer.values()]))

    @property
    def algorithm_folder(self) -> Path:
        return self.folder / "algorithm"

    def reward_folder(self, index: int) -> Path:
        return self.folder / "rewards" / str(index)
