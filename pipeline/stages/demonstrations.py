"""The generate stage of a job whose responses come from its data. It needs no model."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa

from rollq.pipeline.data.order import Order
from rollq.pipeline.data.segments import Segment, segments_of
from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.system.progress import note_progress
from rollq.schemas.report import Report
from rollq.schemas.rollouts import batch_of


class DemonstrationStage:
    """The stage that makes a group of each row, with a rollout for each of its segments."""

    def __init__(self, inputs: Inputs) -> None:
        self._job = inputs.job
        self._order_for = functools.cache(functools.partial(Order, inputs))
        self._tokenizer = Tokenizer(inputs.job, inputs.model_folder)

    def __call__(
        self, step: int, batch: int, version: int, report: Report, evaluation: bool = False
    ) -> pa.Table:
        job = self._job.for_evaluation() if evaluation else self._job
        order = self._order_for(held_out=evaluation)
        rollouts = []
        for group in job.groups_of(batch):
            index = order.index_of(step, group)
            shared = order.columns(step, group, index) | {"version": version}
            place = order.dataset.place(index)
            segments = segments_of(job, order.dataset[index], place, self._tokenizer)
            for number, segment in enumerate(segments):
                segment.cut_to_fit(job.generate.max_new_tokens, self._tokenizer)
                rollouts.append(shared | {"rollout": number} | self._columns(segment))
                report.warnings = warnings_on(segment, place) | report.warnings
            note_progress()
        columns = {name: [rollout[name] for rollout in rollouts] for name in rollouts[0]}
        return batch_of(columns, "generate", job)

    def _columns(self, segment: Segment) -> dict[str, Any]:
        action_mask = np.array(segment.action_mask)
        return {
            "prompt_ids": np.array(segment.prompt_ids, dtype=np.int32),
            "prompt_truncated": segment.prompt_truncated,
            "response": self._tokenizer.decode(segment.response_ids),
            "response_ids": np.array(segment.response_ids, dtype=np.int32),
            "action_mask": action_mask,
            "loss_mask": action_mask,
            "finish_reason": "length" if segment.response_truncated else "stop",
        }


def warnings_on(segment: Segment, place: str) -> dict[str, str]:
    """Returns a warning of each kind for what a segment has lost of its row."""
    warnings = {}
    if segment.prompt_truncated:
        warnings["prompt_truncated"] = (
            f"{place}: the prompt is cut to {len(segment.prompt_ids)} tokens. Raise any "
            "data.max_prompt_tokens, or shorten the row to the model's context; "
            "generate/prompt_truncated_fraction counts them."
        )
    if segment.response_truncated:
        warnings["response_truncated"] = (
            f"{place}: the response is cut to {len(segment.response_ids)} tokens, and so loses its "
            "end. Raise generate.max_new_tokens as far as the model's context allows, or set "
            "algorithm.overlong_filter to leave such rows out; generate/truncated_fraction counts "
            "them."
        )
    if segment.lost_key:
        warnings["reasoning_lost"] = (
            f"{place}: the chat template leaves out a turn's '{segment.lost_key}', which so is not "
            "trained on. Put it in the turn's content, or set data.chat_template."
        )
    return warnings
