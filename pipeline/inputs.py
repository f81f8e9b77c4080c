"""A job, with its own copy of everything that it reads."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from rollq.schemas.job import Job
from rollq.schemas.sections.lora import DEFAULT_RANK

ADAPTER_CONFIG = "adapter_config.json"
MODEL_CONFIG = "config.json"
TRAIN_FILE = "data/train.arrow"
# The start of the kind of each warning that is advice on a job's settings.
ADVICE = "advice_"


class ModelFindings(BaseModel):
    """How the job's checkpoint is loaded, which is decided once for the job and its branches."""

    # The checkpoint's tensors that transformers does not load, and that an export gets from it.
    extra_tensors: list[str] = []
    # The layers that are kept in 4 bits, each with the name of its weight in the checkpoint.
    four_bit_layers: dict[str, str] = {}


class Findings(BaseModel):
    """What was found out when the job's data and model were checked."""

    # What the user should know of how the data was read, by kind. These are the first warnings.
    notes: dict[str, str] = {}
    # The warnings about its settings, prompts and rewards, which follow the notes.
    advice: list[str] = []
    # The JSON of one row for each shape of conversation that occurs, by its place in the data.
    example_rows: dict[str, str] = {}
    # How the chat template ends every prompt, if one is used.
    template_ending: str | None = None
    # None in a job that rollq 0.1 stored.
    model: ModelFindings | None = None
    # The last parts of the names of the layers that have a LoRA adapter, such as `q_proj`.
    adapted_layers: list[str] = []
    # The reason why vLLM cannot serve that adapter, if there is one.
    why_not_vllm: str | None = None
    # The number of the first row of each named source, in the training and the held-out data.
    train_starts: list[int] = []
    eval_starts: list[int] = []
    # The `generate.max_new_tokens` that the responses in the data were measured to need.
    response_tokens: int | None = None

    @property
    def warnings(self) -> dict[str, str]:
        """The warnings that a job starts with, by kind and in order."""
        numbered = enumerate(self.advice, start=1)
        return self.notes | {f"{ADVICE}{number}": text for number, text in numbered}


@dataclass(frozen=True)
class Inputs:
    """A job, and the folder of the data, code and model files that were copied at submit."""

    job: Job
    folder: Path

    @property
    def train_file(self) -> Path:
        return self.folder / TRAIN_FILE

    @property
    def eval_file(self) -> Path:
        return self.folder / "data" / "eval.arrow"

    @property
    def columns_file(self) -> Path:
        return self.folder / "data" / "columns.json"

    @functools.cached_property
    def columns(self) -> list[str]:
        """Every column that any row of the data has. Each call of a reward asks for them."""
        return list(json.loads(self.columns_file.read_bytes()))

    def read_findings(self) -> Findings:
        file = self.folder / "data" / "findings.json"
        return Findings.model_validate_json(file.read_bytes()) if file.exists() else Findings()

    def write_findings(self, findings: Findings) -> None:
        (self.folder / "data").mkdir(exist_ok=True)
        (self.folder / "data" / "findings.json").write_bytes(findings.model_dump_json().encode())

    @property
    def model_folder(self) -> Path:
        """The folder of the model's configuration, tokenizer and, unless on the hub, weights."""
        return self.folder / "model"

    @property
    def hub_revision(self) -> str | None:
        """The commit on the hub with the weights of version 0, or None if the job has a copy."""
        return None if self.job.model.store_weights else self.job.model.revision

    @property
    def model_source(self) -> str:
        """The hub name or the folder that `from_pretrained` loads version 0 from."""
        return self.job.model.path if self.hub_revision else str(self.model_folder)

    @property
    def awaits_weights(self) -> bool:
        """Whether the job starts from another job's model, of which it has only the small files."""
        is_chained = self.job.model.source_job is not None
        return is_chained and not any(self.model_folder.glob("*.safetensors"))

    @property
    def keeps_model_whole(self) -> bool:
        """Whether a multimodal model keeps its own class, with all but its text model frozen.

        Else it is what `AutoModelForCausalLM` loads, and LoRA's default is peft's `all-linear`
        on any model. A stored job's checkpoints and adapters fit only the way that it started with.
        """
        return self.read_findings().model is not None

    @property
    def extra_tensors(self) -> list[str]:
        return (self.read_findings().model or ModelFindings()).extra_tensors

    @property
    def four_bit_layers(self) -> dict[str, str]:
        return (self.read_findings().model or ModelFindings()).four_bit_layers

    @property
    def quantization(self) -> dict[str, Any]:
        """How the checkpoint says that it is quantised, which is empty for a plain one."""
        return quantization_of(self.model_folder)

    @property
    def is_four_bit(self) -> bool:
        """Whether the checkpoint is one that bitsandbytes has put into 4 bits."""
        return bool(self.quantization.get("load_in_4bit"))

    @property
    def is_quantised(self) -> bool:
        """Whether version 0's weights differ from the numbers in the checkpoint's files."""
        return bool(self.quantization or self.job.model.quantize)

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

    @property
    def environment_folder(self) -> Path:
        return self.folder / "environment"

    @property
    def teacher_folder(self) -> Path:
        return self.folder / "teacher"

    def reward_folder(self, index: int) -> Path:
        return self.folder / "rewards" / str(index)


def read_model_config(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / MODEL_CONFIG).read_bytes()))


def quantization_of(folder: Path) -> dict[str, Any]:
    """Returns the `quantization_config` of the model in a folder, or of its text model."""
    config = read_model_config(folder)
    text_config = config.get("text_config") or {}
    return config.get("quantization_config") or text_config.get("quantization_config") or {}
