"""The job: everything that decides the result of one training run."""

import math
from typing import Any, Literal, Self, get_args

from pydantic import Field, model_validator

from rollq.schemas.errors import suggest
from rollq.schemas.sections.algorithms import AlgorithmConfig, ClippedConfig, GrpoConfig, PpoConfig
from rollq.schemas.sections.data import DataConfig
from rollq.schemas.sections.evaluation import EvalConfig
from rollq.schemas.sections.lora import LoraConfig
from rollq.schemas.sections.mlflow import MlflowConfig
from rollq.schemas.sections.recovery import CheckpointConfig, UnitConfig
from rollq.schemas.sections.rewards import Reward, reward_names
from rollq.schemas.sections.section import Dtype, EngineName, Section, Text
from rollq.schemas.sections.watching import StopRule, Symptom

Stage = Literal["generate", "reward", "logprob", "update"]
STAGES: tuple[Stage, ...] = get_args(Stage)

ROLLOUTS_PER_BATCH = 128
VLLM_IMPORTANCE_CAP = 2.0


class ModelConfig(Section):
    path: str = Field(
        min_length=1, description="A Hugging Face id or a folder. `model: X` is short for this."
    )
    revision: str | None = Field(
        None, description="A branch, tag or commit on the hub. Pinned to a commit at submit."
    )
    dtype: Literal["auto", Dtype] = Field(
        "auto",
        description="Of forward passes and versions; the optimiser's weights are always float32. "
        "`auto` is bfloat16 on a GPU that has it, else float32.",
    )


class GenerateConfig(Section):
    engine: Literal["auto", EngineName] = Field(
        "auto",
        description="What samples the responses. `auto` is vLLM if a worker that serves generate "
        "has it and a GPU.",
    )
    rollouts_per_prompt: int = Field(8, ge=1, description="The size of a group.")
    max_new_tokens: int = Field(256, ge=1, description="The longest response.")
    temperature: float = Field(
        1.0, gt=0, description="Divides the logits, in sampling and in every log-prob."
    )
    top_k: int = Field(0, ge=0, description="Sample from the k likeliest tokens. 0 is off.")
    top_p: float = Field(
        1.0, gt=0, le=1, description="Sample from the fewest tokens that hold this probability."
    )
    stop: list[Text] = Field(
        [], description="A response also ends with the token that completes one of these strings."
    )
    prompts_per_batch: int | None = Field(
        None,
        ge=1,
        description="Groups in a batch, the share of a step that one worker takes. By default a "
        f"step is split evenly into batches of about {ROLLOUTS_PER_BATCH} rollouts at most.",
    )
    micro_batch_size: int = Field(
        128, ge=1, description="Rollouts decoded together. Halved when memory runs out."
    )
    tensor_parallel_size: int = Field(1, ge=1, description="GPUs over which vLLM splits the model.")
    gpu_memory_utilization: float = Field(
        0.7, gt=0, le=1, description="The share of each GPU that vLLM takes while it is awake."
    )


class TrainConfig(Section):
    steps: int = Field(100, ge=1, description="Rounds of the four stages.")
    prompts_per_step: int = Field(8, ge=1, description="Groups in a step.")
    passes: int = Field(1, ge=1, description="How often the update goes over a step's rollouts.")
    minibatches: int = Field(
        1, ge=1, description="Optimiser updates in a pass. A minibatch holds whole groups."
    )
    staleness: int = Field(
        0, ge=0, description="Step s is sampled by version max(0, s - 1 - `staleness`)."
    )
    learning_rate: float = Field(1e-6, ge=0, description="AdamW's peak learning rate.")
    schedule: Literal["constant", "linear", "cosine"] = Field(
        "constant", description="How the rate falls after warm-up. It changes once a step."
    )
    warmup_steps: int = Field(0, ge=0, description="Steps over which the rate rises to its peak.")
    adam_beta1: float = Field(0.9, ge=0, lt=1, description="Decay of AdamW's first moment.")
    adam_beta2: float = Field(0.999, ge=0, lt=1, description="Decay of AdamW's second moment.")
    adam_epsilon: float = Field(1e-8, gt=0, description="Added to AdamW's denominator.")
    weight_decay: float = Field(
        0.0, ge=0, description="Applies to matrices, not to biases and norms."
    )
    max_grad_norm: float = Field(
        1.0, ge=0, description="The gradient is scaled down to this norm. 0 is off."
    )
    micro_batch_tokens: int = Field(
        2048,
        ge=1,
        description="Distinct tokens in one forward pass of logprob and update. Halved when "
        "memory runs out.",
    )
    activation_checkpointing: bool = Field(
        False,
        description="The update keeps only each layer's input, and runs the layer again in the "
        "backward pass: less memory for a third more arithmetic, with the same result.",
    )


class Job(Section):
    name: str = Field(
        "job",
        min_length=1,
        max_length=200,
        description="Starts the job's id, and names the MLflow experiment. By default the "
        "file's name.",
    )
    seed: int = Field(0, description="Decides the order of prompts and every sample.")
    model: ModelConfig
    data: DataConfig
    rewards: list[Reward] = Field(min_length=1)
    algorithm: AlgorithmConfig = GrpoConfig()
    generate: GenerateConfig = GenerateConfig()
    train: TrainConfig = TrainConfig()
    lora: LoraConfig | None = None
    eval: EvalConfig | None = None
    checkpoint: CheckpointConfig = CheckpointConfig()
    unit: UnitConfig = UnitConfig()
    mlflow: MlflowConfig = MlflowConfig()
    stop: list[StopRule] = Field([], description="Rules that end or pause the job early.")
    mute: list[Symptom] = Field([], description="Warnings that are not to be shown.")

    @model_validator(mode="before")
    @classmethod
    def _held_out_data_is_evaluated(cls, fields: Any) -> Any:
        data = fields.get("data") if isinstance(fields, dict) else None
        wanted = isinstance(data, dict) and (data.get("eval") or data.get("eval_split"))
        return {**fields, "eval": {}} if wanted and fields.get("eval") is None else fields

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        algorithm, generate = self.algorithm, self.generate
        compares = algorithm.sampling_rounds > 1 or algorithm.type == "online_dpo"
        compares |= isinstance(algorithm, GrpoConfig) and algorithm.advantage != "whitened"
        if compares and generate.rollouts_per_prompt < 2:
            raise ValueError(
                f"generate.rollouts_per_prompt: {algorithm.type} as set here compares the rollouts "
                "of a prompt, so one alone teaches nothing. Set it to 2 or more"
            )
        if self.train.minibatches > self.train.prompts_per_step:
            raise ValueError(
                "train.minibatches: a minibatch holds whole groups, so set it to at most "
                f"train.prompts_per_step ({self.train.prompts_per_step})"
            )
        if isinstance(algorithm, PpoConfig) and algorithm.target_kl and not algorithm.beta:
            raise ValueError("algorithm.target_kl: it scales algorithm.beta, so set that above 0")
        if 0 < self.importance_cap < 1:
            raise ValueError("algorithm.importance_cap: set it to 1 or more, or to 0 for none")
        if generate.tensor_parallel_size > 1 and generate.engine != "vllm":
            raise ValueError("generate.tensor_parallel_size: it needs generate.engine=vllm")
        for index, reward in enumerate(self.rewards):
            if reward.type == "length" and reward.free_tokens >= (
                reward.max_tokens or generate.max_new_tokens
            ):
                raise ValueError(
                    f"rewards.{index}.free_tokens: set it below its max_tokens, which by default "
                    "is generate.max_new_tokens"
                )
        if self.eval and not (self.data.eval or self.data.eval_split):
            raise ValueError(
                "eval: there are no held-out prompts. Name their file in data.eval, or set "
                "data.eval_split"
            )
        if self.eval and self.eval.pass_reward not in (None, *self.reward_names):
            fix = suggest(str(self.eval.pass_reward), self.reward_names).rstrip(".")
            raise ValueError(f"eval.pass_reward: no reward has this name. {fix}")
        return self

    @property
    def needs_reference(self) -> bool:
        return self.algorithm.beta > 0

    @property
    def has_token_advantages(self) -> bool:
        whitened = getattr(self.algorithm, "advantage", None) == "whitened"
        return whitened or isinstance(self.algorithm, PpoConfig)

    @property
    def importance_cap(self) -> float:
        if not isinstance(self.algorithm, ClippedConfig):
            return 0.0
        if self.algorithm.importance_cap is None:
            return VLLM_IMPORTANCE_CAP if self.generate.engine == "vllm" else 0.0
        return self.algorithm.importance_cap

    @property
    def vllm_stages(self) -> dict[Stage, str]:
        """The stages that run on vLLM, each with a key that says so."""
        stages: dict[Stage, str] = {}
        if self.generate.engine == "vllm":
            stages["generate"] = "generate.engine"
        for index, reward in enumerate(self.rewards):
            if reward.type == "model" and reward.engine == "vllm":
                stages["reward"] = f"rewards.{index}.engine"
        return stages

    @property
    def reward_names(self) -> list[str]:
        return reward_names(self.rewards)

    @property
    def prompts_per_batch(self) -> int:
        prompts = self.train.prompts_per_step
        batches = math.ceil(prompts * self.generate.rollouts_per_prompt / ROLLOUTS_PER_BATCH)
        return self.generate.prompts_per_batch or math.ceil(prompts / batches)

    @property
    def batches_per_step(self) -> int:
        return math.ceil(self.train.prompts_per_step / self.prompts_per_batch)

    def for_evaluation(self) -> "Job":
        """A job with the sampling settings of the evaluation, and a step as large as it."""
        assert self.eval
        settings = self.eval.model_dump(include=set(GenerateConfig.model_fields), exclude_none=True)
        if settings.get("temperature") == 0:
            settings |= {"temperature": 1.0, "top_k": 1}
        rollouts = self.prompts_per_batch * self.generate.rollouts_per_prompt
        prompts = max(rollouts, ROLLOUTS_PER_BATCH) // self.eval.rollouts_per_prompt
        changes: dict[str, dict[str, Any]] = {
            "generate": settings | {"prompts_per_batch": max(1, prompts)},
            "train": {"prompts_per_step": self.eval.prompts},
        }
        sections = {name: getattr(self, name).model_copy(update=changes[name]) for name in changes}
        return self.model_copy(update=sections)

    def replace(self, **sections: dict[str, object]) -> "Job":
        """A copy with some keys of some sections changed."""
        fields = self.model_dump()
        for section, changes in sections.items():
            fields[section] |= changes
        return Job.model_validate(fields)
