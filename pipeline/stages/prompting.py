"""Turns a batch's prompts into what is to be sampled, and the results into the batch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from rollq.pipeline.data.conversation import conversation_of
from rollq.pipeline.data.order import Order
from rollq.pipeline.data.pass_rates import PassRates
from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.engines.interface import Request, Response, Sampling
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.seeds import rollout_seed
from rollq.schemas.report import Report
from rollq.schemas.rollouts import batch_of

# What one rollout is asked for with, and what comes back for it.
Asked = TypeVar("Asked")
Sampled = TypeVar("Sampled")
Columns = dict[str, Any]


class Group(NamedTuple):
    """The place of one prompt in a job."""

    step: int
    number: int
    # The index of its row in the data.
    row_index: int


@dataclass
class Prompted(Generic[Asked]):
    """A batch before it is sampled."""

    # For each rollout, what it is asked for with, and the columns that refer to its row.
    rollouts: dict[Asked, Columns] = field(default_factory=dict)
    # The place of each rollout's row, to name in a warning.
    places: list[str] = field(default_factory=list)


class Prompting(ABC, Generic[Asked, Sampled]):
    """The prompts and the sampling settings of a job's training data, or of its held-out data."""

    def __init__(self, inputs: Inputs, *, evaluation: bool) -> None:
        self._inputs = inputs
        self._job = job = inputs.job.for_evaluation() if evaluation else inputs.job
        self._evaluation = evaluation
        self._order = Order(inputs, held_out=evaluation)
        self._tokenizer = Tokenizer(job, inputs.model_folder)
        self.sampling = Sampling(job.generate.temperature, job.generate.top_k, job.generate.top_p)

    def prompt(self, step: int, batch: int, rates: PassRates) -> Prompted[Asked]:
        """Asks for each rollout of one batch of a step."""
        prompted: Prompted[Asked] = Prompted()
        for number in self._job.groups_of(batch):
            index = self._order.index_of(step, number, rates)
            shared = self._order.columns(step, number, index)
            of_prompt, asked = self._ask(Group(step, number, index))
            for rollout, one in enumerate(asked):
                prompted.rollouts[one] = shared | of_prompt | {"rollout": rollout}
                prompted.places.append(self._order.dataset.place(index))
        return prompted

    def batch_from(
        self,
        prompted: Prompted[Asked],
        results: Mapping[Asked, Sampled],
        version: int,
        report: Report,
    ) -> pa.Table:
        """Returns a batch as it leaves the generate stage."""
        sampled = self._columns_of([results[asked] for asked in prompted.rollouts], report)
        rollouts: list[Columns] = [
            known | new | {"version": version}
            for known, new in zip(prompted.rollouts.values(), sampled, strict=True)
        ]
        for rollout, place in zip(rollouts, prompted.places, strict=True):
            if rollout["prompt_truncated"]:
                report.warnings["prompt_truncated"] = (
                    f"{place}: the prompt was cut to {len(rollout['prompt_ids'])} tokens. "
                    "Raise data.max_prompt_tokens, lower generate.max_new_tokens or set "
                    "data.overlong_prompts=drop; generate/prompt_truncated_fraction counts them."
                )
        columns = {name: [rollout[name] for rollout in rollouts] for name in rollouts[0]}
        return batch_of(columns, "generate", self._job)

    def _seed_step(self, group: Group) -> int:
        """Every evaluation has the same rows and seeds, so that only the weights differ."""
        return 0 if self._evaluation else group.step

    @abstractmethod
    def _ask(self, group: Group) -> tuple[Columns, list[Asked]]:
        """Returns any columns that a group's rollouts share, and what each is asked for with."""

    @abstractmethod
    def _columns_of(self, results: Sequence[Sampled], report: Report) -> list[Columns]:
        """Returns the columns that come of each rollout's result."""


class ResponsePrompting(Prompting[Request, Response]):
    """The prompting of a job whose rollouts are single responses."""

    def _ask(self, group: Group) -> tuple[Columns, list[Request]]:
        job = self._job
        conversation = conversation_of(job.data, self._order.dataset[group.row_index])
        ids, truncated = self._tokenizer.encode(conversation)
        prompt_ids = np.array(ids, dtype=np.int32)
        requests = [
            Request(
                prompt_ids=prompt_ids,
                seed=rollout_seed(job.seed, self._seed_step(group), group.number, rollout),
                max_new_tokens=job.generate.max_new_tokens,
                eos_ids=self._tokenizer.eos_ids,
                stop=job.generate.stop,
            )
            for rollout in range(job.generate.rollouts_per_prompt)
        ]
        return {"prompt_ids": prompt_ids, "prompt_truncated": truncated}, requests

    def _columns_of(self, results: Sequence[Response], report: Report) -> list[Columns]:
        return [
            {
                "response": self._tokenizer.decode(response.token_ids.tolist()),
                "response_ids": response.token_ids,
                "loss_mask": np.ones(len(response.token_ids), dtype=bool),
                "finish_reason": response.finish_reason,
                "sampler_logprobs": response.logprobs,
            }
            for response in results
        ]
