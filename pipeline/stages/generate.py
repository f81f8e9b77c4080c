"""The generate stage: starts a batch by sampling a group for each of its prompts."""

import json
from collections.abc import Callable

import pyarrow as pa

from rollq.pipeline.data.conversation import as_text, prompt_of
from rollq.pipeline.data.dataset import Dataset, row_of_group
from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.engines.interface import Engine, Request, Sampling
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.metrics.measuring import loading
from rollq.pipeline.seeds import rollout_seed
from rollq.pipeline.versions import Version
from rollq.schemas.job import Job
from rollq.schemas.report import Report
from rollq.schemas.rollouts import schema_after

# Takes on one more batch of the same version, and gives its step and number, if there is one.
Later = Callable[[], tuple[int, int] | None]


class GenerateStage:
    def __init__(self, inputs: Inputs, engine: Engine, evaluation: bool = False) -> None:
        self._job = job = inputs.job.for_evaluation() if evaluation else inputs.job
        self._engine, self._evaluation = engine, evaluation
        self._dataset = Dataset(inputs.eval_file if evaluation else inputs.train_file)
        self._tokenizer = Tokenizer(job, inputs.model_folder)
        self._sampling = Sampling(
            job.generate.max_new_tokens,
            job.generate.temperature,
            job.generate.top_k,
            job.generate.top_p,
            self._tokenizer.eos_ids,
            job.generate.stop,
        )

    def __call__(
        self, step: int, batch: int, version: Version, report: Report, later: Later = lambda: None
    ) -> pa.Table:
        def ahead() -> list[Request]:
            return self._prompts(*place, Report())[1] if (place := later()) else []

        rollouts, requests = self._prompts(step, batch, report)
        with loading(report):
            self._engine.load(version)
        responses = self._engine.generate(version, requests, self._sampling, ahead)
        report.oom_splits = self._engine.budget.take_splits()
        for columns, response in zip(rollouts, responses, strict=True):
            columns.update(
                version=version.number,
                response=self._tokenizer.decode(response.token_ids),
                response_ids=response.token_ids,
                loss_mask=[True] * len(response.token_ids),
                finish_reason=response.finish_reason,
                sampler_logprobs=response.logprobs,
            )
        return pa.Table.from_pylist(rollouts, schema_after("generate", self._job))

    def _prompts(
        self, step: int, batch: int, report: Report
    ) -> tuple[list[dict[str, object]], list[Request]]:
        job = self._job
        # Every evaluation has the same rows and seeds, so that only the weights differ.
        seeded_as = 0 if self._evaluation else step
        rollouts, requests = [], []
        for group in _groups_of(job, batch):
            dataset = self._dataset
            index = group if self._evaluation else row_of_group(job, len(dataset), step, group)
            prompt = prompt_of(job.data, data := dataset[index])
            prompt_ids, truncated = self._tokenizer.encode(prompt)
            if truncated:
                report.warnings["prompt_truncated"] = (
                    f"{dataset.place(index)}: the prompt was cut to {len(prompt_ids)} tokens. "
                    "Raise data.max_prompt_tokens, lower generate.max_new_tokens or set "
                    "data.overlong_prompts=drop; generate/prompt_truncated_fraction counts them."
                )
            shared = {
                "step": step,
                "group": group,
                "row": dataset.row_number(index),
                "data": json.dumps(data, ensure_ascii=False),
                "prompt": as_text(prompt),
                "prompt_ids": prompt_ids,
                "prompt_truncated": truncated,
            }
            for rollout in range(job.generate.rollouts_per_prompt):
                rollouts.append({**shared, "rollout": rollout})
                requests.append(
                    Request(prompt_ids, rollout_seed(job.seed, seeded_as, group, rollout))
                )
        return rollouts, requests


def _groups_of(job: Job, batch: int) -> range:
    """Batches and groups are numbered on through the rounds of dynamic sampling."""
    round_, place = divmod(batch, job.batches_per_step)
    prompts, size = job.train.prompts_per_step, job.prompts_per_batch
    return range(round_ * prompts, (round_ + 1) * prompts)[place * size : (place + 1) * size]
