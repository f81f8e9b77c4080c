"""The job: everything that decides the result of one training run."""

import math
from typing import Any, Literal, Self, get_args

from pydantic import Field, model_validator

from rollq.schemas.errors import suggest
from rollq.schemas.sections.algorithms import AlgorithmConfig, ClippedConfig, GrpoConfig, PpoConfig
from rollq.schemas.sections.data import DataConfig
from rollq.schemas.sections.evaluation import EvalConfig
from rollq.schemas.sections.generate import ROLLOUTS_PER_BATCH, GenerateConfig
from rollq.schemas.sections.lora import LoraConfig
from rollq.schemas.sections.mlflow import MlflowConfig
from rollq.schemas.sections.model import ModelConfig
from rollq.schemas.sections.recovery import CheckpointConfig, UnitConfig
from rollq.schemas.sections.rewards import Reward, reward_names
from rollq.schemas.sections.section import Section
from rollq.schemas.sections.train import TrainConfig
from rollq.schemas.sections.watching import NotifyConfig, StopRule, Symptom

Stage = Literal["generate", "reward", "logprob", "update"]
STAGES: tuple[Stage, ...] = get_args(Stage)

# The default of `algorithm.importance_cap` when vLLM samples.
VLLM_IMPORTANCE_CAP = 2.0


class Job(Section):
    """One training run, with everything that decides its result."""

    name: str = Field(
        "job",
        min_length=1,
        max_length=200,
        description="The job's name, which starts its id and is the default name of its MLflow "
        "experiment. By default the job file's name.",
    )
    seed: int = Field(
        0,
        description="The random seed, which decides the order of prompts and minibatches, every "
        "sampled response and a new LoRA adapter's first weights.",
    )
    model: ModelConfig = Field(
        description="The model to train (the policy): a Hugging Face id or a folder, or a section "
        "with `path`.",
    )
    data: DataConfig = Field(
        description="The prompts to train and evaluate on, and how they are read."
    )
    rewards: list[Reward] = Field(
        min_length=1,
        description="The reward functions and reward models that score each response. A rollout's "
        "reward is the weighted sum of their scores.",
    )
    algorithm: AlgorithmConfig = Field(
        GrpoConfig(),
        description="The RL algorithm: a name such as `grpo`, `ppo` or `online_dpo`, or a section "
        "with `type` and its settings. By default GRPO.",
    )
    generate: GenerateConfig = Field(
        GenerateConfig(),
        description="How responses are sampled: the engine, group size, length and temperature.",
    )
    train: TrainConfig = Field(
        TrainConfig(),
        description="The number of steps, the batch sizes and the optimiser's settings.",
    )
    lora: LoraConfig | None = Field(
        None,
        description="Trains a LoRA adapter in place of all the weights. `lora: {}` takes the "
        "defaults.",
    )
    eval: EvalConfig | None = Field(
        None,
        description="How often, and with what sampling settings, the held-out prompts of "
        "`data.eval` or `data.eval_split` are evaluated.",
    )
    checkpoint: CheckpointConfig = Field(
        CheckpointConfig(),
        description="How often checkpoints are written, and which of them are kept.",
    )
    unit: UnitConfig = Field(
        UnitConfig(),
        description="The retries and the time-out of a unit of work, which is one stage run on "
        "one batch.",
    )
    mlflow: MlflowConfig = Field(
        MlflowConfig(),
        description="The MLflow experiment, run name and tags, and whether the final model is "
        "logged.",
    )
    stop: list[StopRule] = Field(
        [],
        description="Early stopping: rules that end or pause the job when a metric passes a bound.",
    )
    mute: list[Symptom] = Field(
        [],
        description="The warnings about the course of training that are not to be shown: "
        "`equal_rewards` (no reward differs within a group), `constant_reward` (one reward never "
        "varies), `flat_reward` (the mean does not rise), `empty_responses`, `truncated` (most "
        "responses are cut off), `length_hack` (length is what earns reward), `entropy_collapse`, "
        "`kl_growth` or `sampler_gap` (sampler and trainer disagree on log-probs).",
    )
    notify: NotifyConfig | None = Field(
        None,
        description="A webhook, such as Slack's, that is told when the job ends, pauses or warns.",
    )

    @model_validator(mode="before")
    @classmethod
    def _evaluate_held_out_data(cls, fields: Any) -> Any:
        """Gives the default `eval` section to a job that has held-out data and no such section."""
        if not isinstance(fields, dict) or fields.get("eval") is not None:
            return fields
        data = fields.get("data")
        if isinstance(data, dict) and (data.get("eval") or data.get("eval_split")):
            return {**fields, "eval": {}}
        return fields

    @model_validator(mode="after")
    def _check_that_sections_agree(self) -> Self:
        self._check_group_sizes()
        self._check_algorithm()
        self._check_engine()
        self._check_quantisation()
        self._check_length_rewards()
        self._check_evaluation()
        return self

    def _check_group_sizes(self) -> None:
        if self._compares_rollouts and self.generate.rollouts_per_prompt < 2:
            raise ValueError(
                f"generate.rollouts_per_prompt: {self.algorithm.type} as set here compares the "
                "rollouts of a prompt, so one alone teaches nothing. Set it to 2 or more"
            )
        if self.train.minibatches > self.train.prompts_per_step:
            raise ValueError(
                "train.minibatches: a minibatch holds whole groups, so set it to at most "
                f"train.prompts_per_step ({self.train.prompts_per_step})"
            )

    def _check_algorithm(self) -> None:
        algorithm = self.algorithm
        if isinstance(algorithm, PpoConfig) and algorithm.target_kl and not algorithm.beta:
            raise ValueError("algorithm.target_kl: it scales algorithm.beta, so set that above 0")
        if 0 < self.importance_cap < 1:
            raise ValueError("algorithm.importance_cap: set it to 1 or more, or to 0 for none")

    def _check_engine(self) -> None:
        if self.generate.tensor_parallel_size > 1 and self.generate.engine != "vllm":
            raise ValueError("generate.tensor_parallel_size: it needs generate.engine=vllm")

    def _check_quantisation(self) -> None:
        if self.model.quantize and self.lora is None:
            raise ValueError(
                "model.quantize: 4-bit weights cannot be trained, only an adapter on them. Add "
                "`lora: {}`"
            )

    def _check_length_rewards(self) -> None:
        for index, reward in enumerate(self.rewards):
            if reward.type != "length":
                continue
            max_tokens = reward.max_tokens or self.generate.max_new_tokens
            if reward.free_tokens >= max_tokens:
                raise ValueError(
                    f"rewards.{index}.free_tokens: set it below its max_tokens, which by default "
                    "is generate.max_new_tokens"
                )

    def _check_evaluation(self) -> None:
        if self.eval is None:
            return
        if not (self.data.eval or self.data.eval_split):
            raise ValueError(
                "eval: there are no held-out prompts. Name their file in data.eval, or set "
                "data.eval_split"
            )
        pass_reward = self.eval.pass_reward
        if pass_reward is not None and pass_reward not in self.reward_names:
            fix = suggest(pass_reward, self.reward_names).rstrip(".")
            raise ValueError(f"eval.pass_reward: no reward has this name. {fix}")

    @property
    def _compares_rollouts(self) -> bool:
        """Whether the algorithm learns from the differences between the rollouts of a prompt."""
        algorithm = self.algorithm
        if algorithm.sampling_rounds > 1 or algorithm.type == "online_dpo":
            return True
        return isinstance(algorithm, GrpoConfig) and algorithm.advantage != "whitened"

    @property
    def needs_reference(self) -> bool:
        """Whether the job needs the log-probs of the reference model."""
        return self.algorithm.beta > 0

    @property
    def most_new_tokens(self) -> int:
        """The most tokens that a response can have, in training or in an evaluation."""
        in_evaluation = self.eval.max_new_tokens if self.eval else None
        return max(self.generate.max_new_tokens, in_evaluation or 0)

    @property
    def has_token_advantages(self) -> bool:
        """Whether each token has an advantage of its own, and not its whole response's."""
        whitened = getattr(self.algorithm, "advantage", None) == "whitened"
        return whitened or isinstance(self.algorithm, PpoConfig)

    @property
    def importance_cap(self) -> float:
        """The cap on importance weights with its default resolved, or 0 if there are none."""
        if not isinstance(self.algorithm, ClippedConfig):
            return 0.0
        if self.algorithm.importance_cap is None:
            return VLLM_IMPORTANCE_CAP if self.generate.engine == "vllm" else 0.0
        return self.algorithm.importance_cap

    @property
    def vllm_stages(self) -> dict[Stage, str]:
        """The stages that run on vLLM, each with the job-file key that asks for it."""
        stages: dict[Stage, str] = {}
        if self.generate.engine == "vllm":
            stages["generate"] = "generate.engine"
        for index, reward in enumerate(self.rewards):
            if reward.type == "model" and reward.engine == "vllm":
                stages["reward"] = f"rewards.{index}.engine"
        return stages

    @property
    def reward_names(self) -> list[str]:
        """The name of each reward, as its metrics and columns have it."""
        return reward_names(self.rewards)

    @property
    def pass_reward(self) -> str:
        """The name of the reward that decides whether a response of an evaluation passes."""
        assert self.eval
        return self.eval.pass_reward or self.reward_names[0]

    @property
    def prompts_per_batch(self) -> int:
        """The prompts in a batch: as many as the job sets, or else an even part of a step."""
        if self.generate.prompts_per_batch:
            return self.generate.prompts_per_batch
        prompts = self.train.prompts_per_step
        batches = math.ceil(prompts * self.generate.rollouts_per_prompt / ROLLOUTS_PER_BATCH)
        return math.ceil(prompts / batches)

    @property
    def batches_per_step(self) -> int:
        return math.ceil(self.train.prompts_per_step / self.prompts_per_batch)

    def groups_of(self, batch: int) -> range:
        """Returns the numbers of a batch's groups.

        Batches and groups are numbered on through the rounds of dynamic sampling.
        """
        round_number, batch_in_round = divmod(batch, self.batches_per_step)
        round_start = round_number * self.train.prompts_per_step
        round_end = round_start + self.train.prompts_per_step
        start = round_start + batch_in_round * self.prompts_per_batch
        return range(start, min(start + self.prompts_per_batch, round_end))

    def batch_with(self, group: int) -> int:
        """Returns the number of the batch that a group is in."""
        round_number, group_in_round = divmod(group, self.train.prompts_per_step)
        return round_number * self.batches_per_step + group_in_round // self.prompts_per_batch

    def for_evaluation(self) -> "Job":
        """Returns a copy that samples as the evaluation does, with a step of all its prompts."""
        assert self.eval
        sampling = self.eval.model_dump(include=set(GenerateConfig.model_fields), exclude_none=True)
        if sampling.get("temperature") == 0:
            # Greedy decoding, without dividing the logits by 0.
            sampling["temperature"] = 1.0
            sampling["top_k"] = 1
        training_rollouts = self.prompts_per_batch * self.generate.rollouts_per_prompt
        rollouts_per_batch = max(training_rollouts, ROLLOUTS_PER_BATCH)
        sampling["prompts_per_batch"] = max(1, rollouts_per_batch // self.eval.rollouts_per_prompt)
        generate = self.generate.model_copy(update=sampling)
        train = self.train.model_copy(update={"prompts_per_step": self.eval.prompts})
        return self.model_copy(update={"generate": generate, "train": train})

    def replace(self, **sections: dict[str, object]) -> "Job":
        """Returns a validated copy with some keys of some sections changed."""
        fields = self.model_dump()
        for section, changes in sections.items():
            fields[section] |= changes
        return Job.model_validate(fields)
