"""The job: everything that decides the result of one training run."""

import math
from typing import Any, Literal, Self, get_args

from pydantic import Field, model_validator

from rollq.schemas.errors import suggest
from rollq.schemas.sections.algorithms import AlgorithmConfig
from rollq.schemas.sections.algorithms.base import ClippedConfig
from rollq.schemas.sections.algorithms.grpo import GrpoConfig
from rollq.schemas.sections.algorithms.own import OwnConfig
from rollq.schemas.sections.data import DataConfig
from rollq.schemas.sections.environment import PYTHON_TOOL, EnvironmentConfig
from rollq.schemas.sections.evaluation import EvalConfig
from rollq.schemas.sections.generate import ROLLOUTS_PER_BATCH, GenerateConfig
from rollq.schemas.sections.lora import LoraConfig
from rollq.schemas.sections.mlflow import MlflowConfig
from rollq.schemas.sections.model import ModelConfig
from rollq.schemas.sections.recovery import CheckpointConfig, UnitConfig
from rollq.schemas.sections.rewards import Reward, reward_names
from rollq.schemas.sections.sandbox import SandboxConfig
from rollq.schemas.sections.section import Section
from rollq.schemas.sections.train import TrainConfig
from rollq.schemas.sections.watching import NotifyConfig, StopRule, Symptom

Stage = Literal["generate", "reward", "logprob", "update"]
STAGES: tuple[Stage, ...] = get_args(Stage)

# The default of `algorithm.importance_cap` when vLLM samples.
VLLM_IMPORTANCE_CAP = 2.0
# The one metric to rank steps by of which higher is better.
REWARD_RANKING = "eval/reward_mean"
# In these sections it matters until submit whether a key was written, or only has its default.
AS_WRITTEN = ("model", "train", "generate")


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
        description="The model to train (the policy): a Hugging Face id, a folder, `job:ID` for "
        "another job's result, or a section with `path`.",
    )
    data: DataConfig = Field(
        description="The prompts to train and evaluate on, and how they are read."
    )
    rewards: list[Reward] = Field(
        [],
        description="The reward functions and reward models that score each response. A rollout's "
        "reward is the weighted sum of their scores. `sft`, `distill` and a job whose environment "
        "gives a reward need none.",
    )
    environment: EnvironmentConfig | None = Field(
        None,
        description="Makes each rollout an episode of several turns, with tools, an environment "
        "or an agent.",
    )
    sandbox: SandboxConfig = Field(
        SandboxConfig(),
        description="Where the `code` reward and the `python` tool run the model's code, and "
        "within what limits.",
    )
    algorithm: AlgorithmConfig = Field(
        GrpoConfig(),
        description="The algorithm: a name such as `grpo`, `ppo`, `online_dpo` or `sft`, or a "
        "section with `type` and its settings. By default GRPO.",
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
        self.algorithm.check(self)
        self._check_group_sizes()
        self._check_resting()
        self._check_environment()
        self._check_engine()
        self._check_quantisation()
        self._check_length_rewards()
        self._check_evaluation()
        return self

    def _check_group_sizes(self) -> None:
        compares_rollouts = self.may_have_rewards and self.algorithm.compares_rollouts
        if compares_rollouts and self.generate.rollouts_per_prompt < 2:
            raise ValueError(
                f"generate.rollouts_per_prompt: {self.algorithm.type} as set here compares the "
                "rollouts of a prompt, so one alone teaches nothing. Set it to 2 or more"
            )
        if self.train.minibatches > self.train.prompts_per_step:
            raise ValueError(
                "train.minibatches: a minibatch holds whole groups, so set it to at most "
                f"train.prompts_per_step ({self.train.prompts_per_step})"
            )

    def _check_resting(self) -> None:
        if self.data.skip_solved is not None and not self.may_have_rewards:
            raise ValueError("data.skip_solved: only rewards can tell what is solved. Add one")

    def _check_environment(self) -> None:
        episodes = self.episodes
        for index, reward in enumerate(self.rewards):
            if reward.type == "environment" and not (episodes and episodes.may_give_reward):
                raise ValueError(
                    f"rewards.{index}: only an environment.class or an environment.agent gives "
                    "this reward. Add one, or remove it"
                )
            if (
                reward.type == "python"
                and reward.in_episode
                and not (episodes and episodes.class_name)
            ):
                raise ValueError(
                    f"rewards.{index}.in_episode: there is no environment.class whose instance it "
                    "could read. Add one, or turn it off"
                )
        if episodes and self.data.continue_final_message:
            raise ValueError(
                "data.continue_final_message: an episode starts with a turn of its own. Remove it"
            )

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
            if self.only_evaluates:
                raise ValueError(
                    "train.steps: with 0 a job only evaluates, and this one has no data.eval. "
                    "Set it to 1 or more"
                )
            return
        if not (self.data.eval or self.data.eval_split):
            raise ValueError(
                "eval: there are no held-out prompts. Name their file in data.eval, or set "
                "data.eval_split"
            )
        pass_reward = self.eval.pass_reward
        names = self.reward_names
        if self.episodes and self.episodes.may_give_reward:
            names = [*names, "environment"]
        if pass_reward is not None and pass_reward not in names:
            fix = suggest(pass_reward, names).rstrip(".") if names else "Remove it"
            raise ValueError(f"eval.pass_reward: no reward has this name. {fix}")

    @property
    def episodes(self) -> EnvironmentConfig | None:
        """The environment that its rollouts are episodes in. `sft` only shows one's tools."""
        return self.environment if self.algorithm.samples_responses else None

    @property
    def may_have_rewards(self) -> bool:
        """Whether it has rewards, or an environment whose own may be added at submit."""
        return bool(self.rewards or (self.episodes and self.episodes.may_give_reward))

    @property
    def needs_reference(self) -> bool:
        """Whether the job needs the log-probs of the reference model."""
        return "ref_logprobs" in self.algorithm.columns

    @property
    def most_new_tokens(self) -> int:
        """The most tokens that a response can have, in training or in an evaluation."""
        in_evaluation = self.eval.max_new_tokens if self.eval else None
        return max(self.generate.max_new_tokens, in_evaluation or 0)

    @property
    def has_token_advantages(self) -> bool:
        """Whether each token has an advantage of its own, and not its whole response's."""
        return "token_advantages" in self.algorithm.columns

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
        if self.generate.engine == "vllm" and self.algorithm.samples_responses:
            stages["generate"] = "generate.engine"
        for index, reward in enumerate(self.rewards):
            if reward.type == "model" and reward.engine == "vllm":
                stages["reward"] = f"rewards.{index}.engine"
        return stages

    @property
    def sandbox_stages(self) -> dict[Stage, str]:
        """The stages that run the model's code, each with the job-file key that asks for it."""
        stages: dict[Stage, str] = {}
        if self.episodes and PYTHON_TOOL in self.episodes.tools:
            stages["generate"] = "environment.tools"
        for index, reward in enumerate(self.rewards):
            if reward.type == "code":
                stages["reward"] = f"rewards.{index}"
        return stages

    @property
    def code_by_stage(self) -> dict[Stage, dict[str, str]]:
        """The names of the user's code that each stage runs, by the keys that name it."""
        code: dict[Stage, dict[str, str]] = {stage: {} for stage in STAGES}
        if self.environment:
            code["generate"] |= self.environment.code_names
        for index, reward in enumerate(self.rewards):
            if reward.type == "python":
                stage: Stage = "generate" if reward.in_episode else "reward"
                code[stage][f"rewards.{index}.function"] = reward.function
        if isinstance(self.algorithm, OwnConfig):
            code["update"]["algorithm.type"] = self.algorithm.type
        return code

    @property
    def only_evaluates(self) -> bool:
        """Whether the job takes no step, and only evaluates the model that it starts from."""
        return self.train.steps == 0 and self.train.epochs is None

    @property
    def reward_names(self) -> list[str]:
        """The name of each reward, as its metrics and columns have it."""
        return reward_names(self.rewards)

    @property
    def pass_rewards(self) -> list[str]:
        """The rewards that decide whether a response passes. The first with a score counts."""
        if self.eval and self.eval.pass_reward:
            return [self.eval.pass_reward]
        names = self.reward_names
        # A job that only evaluates no longer knows whether its training data was a mix.
        if not (self.data.has_names or self.only_evaluates) and self.data.skip_solved is None:
            return names[:1]
        # Those after a reward for every row are never reached.
        for_every_row = [index for index, reward in enumerate(self.rewards) if not reward.when]
        return names[: for_every_row[0] + 1] if for_every_row else names

    @property
    def pass_threshold(self) -> float:
        """The lowest score with which a response passes."""
        return (self.eval or EvalConfig()).pass_threshold

    @property
    def ranking_metric(self) -> str:
        """The metric of an evaluation by which the job's best step is chosen."""
        algorithm = self.algorithm
        learns_from_rewards = self.rewards and algorithm.samples_responses
        if learns_from_rewards or algorithm.held_out_metric is None:
            return REWARD_RANKING
        return algorithm.held_out_metric

    @property
    def evaluation_stages(self) -> tuple[Stage, ...]:
        """The stages that each batch of an evaluation goes through."""
        return STAGES[:3] if self.algorithm.held_out_metric else STAGES[:2]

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

    def has_interval(self, metric: str) -> bool:
        """Tells whether a mean of an evaluation comes with its confidence interval.

        In training only the one that ranks the steps does, or the charts would be three times as
        many.
        """
        return self.only_evaluates or metric == self.ranking_metric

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
        fields = self.as_fields()
        for section, changes in sections.items():
            fields[section] |= changes
        return Job.model_validate(fields)

    def as_fields(self) -> dict[str, Any]:
        """Returns the job as plain values, from which an equal job can be validated."""
        written = {name: getattr(self, name).model_dump(exclude_unset=True) for name in AS_WRITTEN}
        return self.model_dump() | written
