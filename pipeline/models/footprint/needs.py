"""Estimates what a job's stages need of one device, and whether they can be on it together."""

import math
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.footprint.passes import BFLOAT16, FLOAT32, Footprint, usable_bytes
from rollq.pipeline.models.footprint.sizes import ModelSizes, measure, teacher_bytes
from rollq.pipeline.system.cgroups import host_memory
from rollq.schemas.sections.train import CPU_MICRO_BATCH_TOKENS, GPU_MICRO_BATCH_TOKENS

# Taken for a prompt where they have neither been measured nor limited.
GUESSED_PROMPT_TOKENS = 1024
# vLLM's process has its own CUDA context, graphs and sampler, and prefills so many tokens at once.
VLLM_RUNTIME_BYTES = 4e9
VLLM_PREFILL_TOKENS = 16384
# It does not start unless a sliding window's cache also has room for two such batches.
VLLM_TOKENS_IN_FLIGHT = 2 * VLLM_PREFILL_TOKENS
# Its cache is in blocks, of which the last of each sequence is partly empty.
CACHE_SLACK = 1.25
MOST_VLLM_SHARE = 0.9
# Rather than have less of a GPU than this beside the logprob stage, it takes turns with that.
LEAST_SHARE_BESIDE_LOGPROB = 0.5


class Update(NamedTuple):
    """What the update settles on: its peak on each rank, and the settings that give it."""

    peak_bytes: float
    tokens: int
    checkpointing: bool


class Needs:
    """A job's needs on a GPU of `gpu_bytes`, or with None on this machine's CPU.

    Where work is cut in half when memory runs out, they are those of the cut that fits, if any.
    """

    def __init__(
        self,
        inputs: Inputs,
        sizes: ModelSizes,
        gpu_bytes: int | None,
        prompt_tokens: int | None = None,
    ) -> None:
        self.job = job = inputs.job
        self.footprint = Footprint(job, sizes, gpu_bytes)
        self.device_bytes = gpu_bytes or host_memory().total
        self.room = usable_bytes(self.device_bytes)
        self._prompt_tokens = prompt_tokens or job.data.max_prompt_tokens or GUESSED_PROMPT_TOKENS
        self.rollout_tokens = self._prompt_tokens + job.generate.max_new_tokens
        default_budget = GPU_MICRO_BATCH_TOKENS if gpu_bytes else CPU_MICRO_BATCH_TOKENS
        budget = job.train.micro_batch_tokens
        self._budget = default_budget if budget == "auto" else budget
        self.reward_bytes = sum(self._reward_bytes(inputs, i) for i in range(len(job.rewards)))
        self.teacher_bytes = teacher_bytes(inputs)

    def scoring_bytes(self, *, trains: bool) -> float:
        """Returns the bytes of the models that score and decode, with any teacher."""
        return self.footprint.scoring_bytes(trains=trains) + self.teacher_bytes

    def update(self, ranks: int = 1, bytes_beside: float = 0) -> Update:
        """Follows the update stage: it turns checkpointing on if it may, and then halves."""
        setting = self.job.train.activation_checkpointing
        may_turn_on = setting == "auto" and self.footprint.sizes.can_checkpoint
        checkpointing = setting is True
        tokens = self.full_update_tokens
        while True:
            peak = self.footprint.update_bytes(tokens, ranks, checkpointing=checkpointing)
            fits = peak + bytes_beside <= self.room
            if not fits and may_turn_on and not checkpointing:
                checkpointing = True
            elif not fits and tokens > self.rollout_tokens:
                tokens = max(self.rollout_tokens, tokens // 2)
            else:
                return Update(peak, tokens, checkpointing)

    @property
    def full_update_tokens(self) -> int:
        """The tokens of the update's largest micro-batch, before any halving."""
        job = self.job
        prompts = job.prompts_per_batch if self.footprint.is_fused else job.train.prompts_per_step
        return self._micro_batch_tokens(prompts)

    def logprob_bytes(self) -> float:
        """Returns the peak of the logprob stage, in a process that does not train."""
        if self.footprint.is_fused:
            return 0
        weights = self.scoring_bytes(trains=False)
        tokens = self._micro_batch_tokens(self.job.prompts_per_batch)
        while weights + self.footprint.forward_bytes(tokens) > self.room:
            if tokens == self.rollout_tokens:
                break
            tokens = max(self.rollout_tokens, tokens // 2)
        return weights + self.footprint.forward_bytes(tokens)

    def decode_bytes(self, bytes_beside: float) -> float:
        """Returns the peak of the transformers engine, with the weights that are beside it."""
        job = self.job
        if not job.algorithm.samples_responses:
            return 0
        rollouts = job.prompts_per_batch * job.generate.rollouts_per_prompt
        sequences = min(rollouts, job.generate.micro_batch_size)
        while True:
            peak = bytes_beside + self.footprint.decode_bytes(sequences, self._prompt_tokens)
            if peak <= self.room or sequences == 1:
                return peak
            sequences //= 2

    def process_bytes(self, *, trains: bool) -> float:
        """Returns the peak of a worker's own process, which scores, and may train and decode."""
        footprint = self.footprint
        weights = self.scoring_bytes(trains=trains)
        if trains:
            peak = weights + self.update(bytes_beside=weights).peak_bytes
            weights += footprint.training_bytes()
        else:
            peak = self.logprob_bytes()
        return peak if self.job.generate.engine == "vllm" else max(peak, self.decode_bytes(weights))

    def least_vllm_bytes(self) -> float:
        """Returns what vLLM needs of each of its GPUs to sample one rollout at a time."""
        # With a limit on prompts it wants room for that, however short they are.
        tokens = (self.job.data.max_prompt_tokens or self._prompt_tokens) + self.job.most_new_tokens
        return self._vllm_bytes(self._sequence_bytes(tokens, VLLM_TOKENS_IN_FLIGHT))

    def vllm_share(self) -> float:
        """Returns `generate.gpu_memory_utilization`, with `auto` resolved."""
        setting = self.job.generate.gpu_memory_utilization
        if setting != "auto":
            return setting
        least = self.least_vllm_bytes()
        beside_reward = self.room - self.reward_bytes
        beside_logprob = beside_reward - self.logprob_bytes()
        most = MOST_VLLM_SHARE * self.device_bytes
        if beside_logprob >= max(least, LEAST_SHARE_BESIDE_LOGPROB * self.device_bytes):
            most = min(most, beside_logprob)
        elif beside_reward >= least:
            most = min(most, beside_reward)
        wanted = max(least, self._vllm_bytes(self._wanted_cache_bytes()))
        thousandth = self.device_bytes / 1000
        return min(math.ceil(wanted / thousandth), math.floor(most / thousandth)) / 1000

    def fits_beside_vllm(self, *, trains: bool) -> bool:
        """Estimates whether a worker's own models can stay on the GPU while vLLM is awake."""
        others = self.vllm_share() * self.device_bytes + self.reward_bytes
        return others + self.process_bytes(trains=trains) <= self.room

    def _vllm_bytes(self, cache_bytes: float) -> float:
        footprint = self.footprint
        # vLLM has no weights in 4 bits.
        weights = footprint.number_bytes * footprint.sizes.weights
        split = (weights + cache_bytes) / self.job.generate.tensor_parallel_size
        return split + footprint.layer_forward_bytes(VLLM_PREFILL_TOKENS) + VLLM_RUNTIME_BYTES

    def _wanted_cache_bytes(self) -> float:
        """Returns the cache with which no sequence of vLLM's has to wait for room."""
        job = self.job
        sequences = job.generate.micro_batch_size
        # Never the measured length, so that `rollq check` and a worker come to the same share.
        prompt_tokens = job.data.max_prompt_tokens or GUESSED_PROMPT_TOKENS
        groups = math.ceil(sequences / job.generate.rollouts_per_prompt)
        prompts = groups * self.footprint.cache_bytes(prompt_tokens, beyond_window=0)
        together = prompts + sequences * self._sequence_bytes(job.most_new_tokens, beyond_window=0)
        # Without a limit, one prompt may be as long as the model takes.
        longest = self.footprint.sizes.context
        if job.data.max_prompt_tokens:
            longest = job.data.max_prompt_tokens + job.most_new_tokens
        return CACHE_SLACK * max(together, self._sequence_bytes(longest, VLLM_TOKENS_IN_FLIGHT))

    def _sequence_bytes(self, tokens: int, beyond_window: int) -> float:
        cache = self.footprint.cache_bytes(tokens, beyond_window=beyond_window)
        return cache + self.footprint.recurrent_state_bytes()

    def _micro_batch_tokens(self, prompts: int) -> int:
        """Returns the tokens of the largest micro-batch that so many prompts' groups give."""
        tokens = prompts * self.job.generate.rollouts_per_prompt * self.rollout_tokens
        return max(self.rollout_tokens, min(tokens, self._budget))

    def _reward_bytes(self, inputs: Inputs, index: int) -> float:
        reward = self.job.rewards[index]
        if reward.type != "model":
            return 0
        config = AutoConfig.from_pretrained(inputs.reward_folder(index))
        with torch.device("meta"):
            sizes = measure(AutoModelForSequenceClassification.from_config(config))
        dtype = self.job.model.dtype_of_other(reward.dtype)
        tokens = min(reward.micro_batch_size * self.rollout_tokens, self.full_update_tokens)
        layer = max(layer.linear_numbers + layer.expert_numbers for layer in sizes.layers)
        needed = (BFLOAT16 if dtype == "bfloat16" else FLOAT32) * (sizes.weights + tokens * layer)
        if reward.engine == "vllm":
            return max(needed, reward.gpu_memory_utilization * self.device_bytes)
        return needed
