"""The Arrow columns of a rollout, by the stage that adds them, and their wire format."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rollq.schemas.errors import RollqError
from rollq.schemas.job import STAGES, Job, Stage

FORMAT_KEY, FORMAT = b"rollq.format", b"1"

TOKEN_IDS = pa.list_(pa.int32())
TOKEN_VALUES = pa.list_(pa.float32())


def score_column(reward_name: str) -> str:
    return f"score_{reward_name}"


def details_column(reward_name: str) -> str:
    return f"details_{reward_name}"


def added_by(stage: Stage, job: Job) -> list[pa.Field]:
    """A stage's own columns. Only those of the reward stage may be null."""
    if stage == "reward":
        names = [*map(score_column, job.reward_names), "reward"]
        details = [pa.field(details_column(name), pa.string()) for name in job.reward_names]
        return [*(pa.field(name, pa.float64()) for name in names), *details]
    reference = {"ref_logprobs": TOKEN_VALUES} if job.needs_reference else {}
    per_token = {"token_advantages": TOKEN_VALUES} if job.has_token_advantages else {}
    critic = {"values": TOKEN_VALUES} if job.algorithm.type == "ppo" else {}
    types = {
        "generate": {
            "step": pa.int32(),
            "group": pa.int32(),
            "rollout": pa.int32(),
            "version": pa.int32(),
            "row": pa.int64(),
            "data": pa.string(),
            "prompt": pa.string(),
            "prompt_ids": TOKEN_IDS,
            "prompt_truncated": pa.bool_(),
            "response": pa.string(),
            "response_ids": TOKEN_IDS,
            "loss_mask": pa.list_(pa.bool_()),
            "finish_reason": pa.string(),
            "sampler_logprobs": TOKEN_VALUES,
        },
        "logprob": {"logprobs": TOKEN_VALUES, "entropy": TOKEN_VALUES, **reference},
        "update": {"advantage": pa.float64(), **per_token, **critic},
    }[stage]
    return [pa.field(name, type_, nullable=False) for name, type_ in types.items()]


def schema_after(stage: Stage, job: Job) -> pa.Schema:
    done = STAGES[: STAGES.index(stage) + 1]
    fields = [field for earlier in done for field in added_by(earlier, job)]
    return pa.schema(fields, metadata={FORMAT_KEY: FORMAT})


def with_columns(
    batch: pa.Table, stage: Stage, job: Job, columns: Mapping[str, Sequence[Any]]
) -> pa.Table:
    """The batch as it leaves a stage, which adds or replaces those of these that the job has."""
    kept = {details_column(name): [None] * len(batch) for name in job.reward_names}
    kept |= {name: batch[name] for name in batch.column_names}
    return pa.table({**kept, **columns}, schema=schema_after(stage, job))


def check_batch(batch: pa.Table, stage: Stage, job: Job) -> None:
    """Refuses a batch that is not what this stage of this job puts out."""
    problem = _find_problem(batch, schema_after(stage, job))
    if problem:
        raise RollqError(
            f"a batch from the {stage} stage is not valid: {problem}. "
            "Run the same version of rollq on every worker."
        )


def _find_problem(batch: pa.Table, schema: pa.Schema) -> str | None:
    found_format = (batch.schema.metadata or {}).get(FORMAT_KEY, b"none")
    if found_format != FORMAT:
        return f"its format is {found_format.decode()}, not {FORMAT.decode()}"
    if odd := set(batch.column_names) ^ set(schema.names):
        return f"these columns are missing or unknown: {', '.join(sorted(odd))}"
    for field in schema:
        if batch[field.name].type != field.type:
            return f"{field.name} is {batch[field.name].type}, not {field.type}"
        if batch[field.name].null_count and not field.nullable:
            return f"{field.name} holds nulls"
    response_lengths = pc.list_value_length(batch["response_ids"])
    for field in schema:
        per_token = pa.types.is_list(field.type) and field.name != "prompt_ids"
        if per_token and not pc.list_value_length(batch[field.name]).equals(response_lengths):
            return f"{field.name} does not have one value for each response token"
    return None


def to_ipc(batch: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_table(batch)
    return bytes(sink.getvalue())


def from_ipc(payload: bytes) -> pa.Table:
    batch = pa.ipc.open_stream(payload).read_all()
    batch.validate(full=True)
    return batch
