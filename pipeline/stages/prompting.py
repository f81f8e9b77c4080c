"""Turns a batch's prompts into requests for an engine, and their responses into the batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from rollq.pipeline.data.conversation import conversation_of
from rollq.pipeline.data.order import Order
from rollq.pipeline.data.pass_rates import PassRates
from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.engines.interface import Request, Response, Sampling
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.seeds import rollout_seed
from rollq.schemas.rollouts import batch_of


@dataclass
class Prompted:
    """A batch before it is sampled."""

    # For each rollout, its request and the columns of its prompt.
    rollouts: dict[Request, dict[str, Any]] = field(default_factory=dict)
    warnings: dict[str, str] = field(default_factory=dict)


class Prompting:
    """The prompts and the sampling settings of a job's training data, or of its held-out data."""

    def __init__(self, inputs: Inputs, *, evaluation: bool) -> None:
        self._job = job = inputs.job.for_evaluation() if evaluation else inputs.job
        self._evaluation = evaluation
        self._order = Order(inputs, held_out=evaluation)
        self._tokenizer = Tokenizer(job, inputs.model_folder)
        self.sampling = Sampling(job.generate.temperature, job.generate.top_k, job.generate.top_p)

    def prompt(self, step: int, batch: int, rates: PassRates) -> Prompted:
        """Makes a request for each rollout of one batch of a step."""
        job = self._job
        generate = job.generate
        # Every evaluation has the same rows and seeds, so that only the weights differ.
        seed_step = 0 if self._evaluation else step
        prompted = Prompted()
        for group in job.groups_of(batch):
            index = self._order.index_of(step, group, rates)
            shared = self._order.columns(step, group, index)
            shared |= self._prompt_columns(index, prompted.warnings)
            for rollout in range(generate.rollouts_per_prompt):
                request = Request(
                    prompt_ids=shared["prompt_ids"],
                    seed=rollout_seed(job.seed, seed_step, group, rollout),
                    max_new_tokens=generate.max_new_tokens,
                    eos_ids=self._tokenizer.eos_ids,
                    stop=generate.stop,
                )
                prompted.rollouts[request] = {**shared, "rollout": rollout}
        return prompted

    def batch_from(
        self, prompted: Prompted, responses: Mapping[Request, Response], version: int
    ) -> pa.Table:
        """Returns a batch as it leaves the generate stage."""
        rollouts = list(prompted.rollouts.values())
        in_order = [responses[request] for request in prompted.rollouts]
        token_ids = [response.token_ids for response in in_order]
        columns = {
            **{name: [rollout[name] for rollout in rollouts] for name in rollouts[0]},
            "version": [version] * len(rollouts),
            "response": [self._tokenizer.decode(ids.tolist()) for ids in token_ids],
            "response_ids": token_ids,
            "loss_mask": [np.ones(len(ids), dtype=bool) for ids in token_ids],
            "finish_reason": [response.finish_reason for response in in_order],
            "sampler_logprobs": [response.logprobs for response in in_order],
        }
        return batch_of(columns, "generate", self._job)

    def _prompt_columns(self, index: int, warnings: dict[str, str]) -> dict[str, Any]:
        """Tokenises a row's prompt, and returns the columns that its rollouts share."""
        dataset = self._order.dataset
        conversation = conversation_of(self._job.data, dataset[index])
        prompt_ids, truncated = self._tokenizer.encode(conversation)
        if truncated:
            warnings["prompt_truncated"] = (
                f"{dataset.place(index)}: the prompt was cut to {len(prompt_ids)} tokens. "
                "Raise data.max_prompt_tokens, lower generate.max_new_tokens or set "
                "data.overlong_prompts=drop; generate/prompt_truncated_fraction counts them."
            )
        return {"prompt_ids": np.array(prompt_ids, dtype=np.int32), "prompt_truncated": truncated}
