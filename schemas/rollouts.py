"""The Arrow columns of a rollout, by the stage that adds them, and their wire format."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rollq.schemas.errors import RollqError
from rollq.schemas.job import STAGES, Job, Stage
from rollq.schemas.sections.algorithms.base import TokenColumn
from rollq.schemas.token_columns import arrays_of, column_of, lengths_of

# The format number that every batch has in its schema's metadata.
FORMAT_KEY = b"rollq.format"
FORMAT = b"2"
# The columns that come from a rollout's data row. A batch refers to that by `row`, and lacks them.
FROM_ROW = ("data", "prompt")
# The format that has them in every rollout: that of exports, and of the first release's batches.
WITH_ROWS = b"1"
# What the name of each reward's column of scores starts with.
SCORE_PREFIX = "score_"

TOKEN_IDS = pa.list_(pa.int32())
TOKEN_VALUES = pa.list_(pa.float32())
TOKEN_MASK = pa.list_(pa.bool_())
SEGMENTS = pa.list_(pa.struct({"start": pa.int32(), "prompt_ids": TOKEN_IDS}))
# The columns of lists that do not have a value for each response token.
NOT_PER_TOKEN = ("prompt_ids", "later_segments")

# What each column means. NAME stands for the name of a reward.
COLUMNS = {
    "step": "The step that the rollout was sampled for, or that its evaluation follows.",
    "group": "The number of the rollout's prompt within its step, from 0.",
    "rollout": "The number of the rollout within its group, from 0.",
    "version": "The version of the weights that sampled the response.",
    "row": "The number of the prompt's row in the data, from 0.",
    "source": "The name of the source or held-out set that the prompt is from. Only a job with "
    "named sources has it.",
    "data": "The prompt's whole row of the data, as JSON.",
    "prompt": "The prompt, as text.",
    "prompt_ids": "The token ids of the prompt, as the model read it.",
    "prompt_truncated": "Whether the prompt was cut to `data.max_prompt_tokens`.",
    "response": "The response (completion) as text, without the closing EOS token. Of an "
    "episode, its last turn.",
    "response_ids": "The token ids of the response, with the closing EOS token if it has one. "
    "Of an episode, all its turns with what the environment said between them.",
    "action_mask": "For each response token, whether the assistant wrote it, and not a user, a "
    "tool or the chat template. Only `sft` and episodes have it.",
    "later_segments": "For each place at which the chat template or an agent rewrote an episode's "
    "history: the `start` in `response_ids` from which tokens follow other `prompt_ids`, and "
    "those. Mostly it is empty.",
    "turns": "How many turns the policy took in an episode.",
    "messages": "An episode's whole conversation, as JSON.",
    "episode": "How an episode went, as JSON: its `ending`, any `error`, and the times of its "
    "`turns` and tool `calls`.",
    "loss_mask": "For each response token, whether it is in the loss.",
    "finish_reason": "Why the response ended: `stop` at an EOS token or a stop string, or "
    "`length` at `max_new_tokens`.",
    "sampler_logprobs": "For each response token, the log-prob that the sampling engine gave it. "
    "It is 0 where `action_mask` is false, and `sft` lacks it.",
    "score_NAME": "The score from the reward NAME, before its weight. Null if it gave none.",
    "reward": "The rollout's total reward: the weighted sum of its scores. Null if it is unscored.",
    "details_NAME": "What the reward NAME gave beside its score, or its error, as JSON.",
    "logprobs": "For each response token, its log-prob in a forward pass of the version that "
    "sampled it (the old log-prob).",
    "entropy": "For each response token, the entropy in nats of the distribution that it was "
    "drawn from, before top-k and top-p.",
    "ref_logprobs": "For each response token, its log-prob under the reference model. Only a job "
    "with `algorithm.beta` above 0 has it.",
    "teacher_logprobs": "For each response token, its log-prob under the teacher. Only `distill` "
    "has it.",
    "advantage": "The rollout's advantage as the update used it, or the mean of "
    "`token_advantages` if there are any. In online DPO it is 1 if chosen and -1 if rejected.",
    "token_advantages": "For each response token, its advantage. Only PPO, `distill` and "
    "whitened advantages (REINFORCE++) have it.",
    "values": "For each response token, the critic's value before the update. Only PPO has it.",
}


def score_column(reward_name: str) -> str:
    return f"{SCORE_PREFIX}{reward_name}"


def details_column(reward_name: str) -> str:
    return f"details_{reward_name}"


def is_held_out(rollouts: pa.Table) -> bool:
    """Tells whether rollouts are an evaluation's. Only that has the version of its own step."""
    return bool(rollouts["version"][0] == rollouts["step"][0])


def response_lengths(rollouts: pa.Table) -> NDArray[np.int64]:
    """Counts the tokens that the policy wrote in each rollout, and none of an environment's."""
    if "action_mask" not in rollouts.column_names:
        return lengths_of(rollouts["response_ids"])
    masks = arrays_of(rollouts["action_mask"])
    return np.array([np.count_nonzero(mask) for mask in masks], dtype=np.int64)


def added_by(stage: Stage, job: Job) -> list[pa.Field]:
    """Returns the columns that a stage adds to a batch."""
    return [field for field in _fields_of(stage, job) if field.name not in FROM_ROW]


def exported_schema(job: Job) -> pa.Schema:
    """Returns the schema of a step's rollouts as users get them."""
    fields = [field for stage in STAGES for field in _fields_of(stage, job)]
    return pa.schema(fields, metadata={FORMAT_KEY: WITH_ROWS})


def _fields_of(stage: Stage, job: Job) -> list[pa.Field]:
    """Returns the columns that come of a stage. Only those of the reward stage may be null."""
    types_of = {
        "generate": _generate_types,
        "reward": _reward_types,
        "logprob": _logprob_types,
        "update": _update_types,
    }
    types = types_of[stage](job)
    return [pa.field(name, type_, nullable=stage == "reward") for name, type_ in types.items()]


def _generate_types(job: Job) -> dict[str, pa.DataType]:
    types = {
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
        "loss_mask": TOKEN_MASK,
        "finish_reason": pa.string(),
    }
    if job.algorithm.samples_responses:
        types["sampler_logprobs"] = TOKEN_VALUES
    if job.episodes or not job.algorithm.samples_responses:
        types["action_mask"] = TOKEN_MASK
    if job.episodes:
        types["later_segments"] = SEGMENTS
        types |= {"turns": pa.int32(), "messages": pa.string(), "episode": pa.string()}
    if job.data.has_names:
        types["source"] = pa.string()
    return types


def _reward_types(job: Job) -> dict[str, pa.DataType]:
    scores = {score_column(name): pa.float64() for name in job.reward_names}
    details = {details_column(name): pa.string() for name in job.reward_names}
    return {**scores, "reward": pa.float64(), **details}


def _logprob_types(job: Job) -> dict[str, pa.DataType]:
    always = {"logprobs": TOKEN_VALUES, "entropy": TOKEN_VALUES}
    return always | _declared_types(job, "ref_logprobs", "teacher_logprobs")


def _update_types(job: Job) -> dict[str, pa.DataType]:
    return {"advantage": pa.float64()} | _declared_types(job, "token_advantages", "values")


def _declared_types(job: Job, *names: TokenColumn) -> dict[str, pa.DataType]:
    """Returns those of the columns that the job's algorithm declares."""
    return {name: TOKEN_VALUES for name in names if name in job.algorithm.columns}


def schema_after(stage: Stage, job: Job) -> pa.Schema:
    """Returns the schema of a job's batches once they have passed this stage."""
    done = STAGES[: STAGES.index(stage) + 1]
    fields = [field for earlier in done for field in added_by(earlier, job)]
    return pa.schema(fields, metadata={FORMAT_KEY: FORMAT})


def batch_of(columns: Mapping[str, Iterable[Any]], stage: Stage, job: Job) -> pa.Table:
    """Makes the batch that leaves a stage. A column of lists may be an array for each rollout.

    Any of `columns` that this job does not have is left out, and is never iterated over.
    """
    schema = schema_after(stage, job)
    arrays = []
    for field in schema:
        column = columns[field.name]
        is_of_arrays = field.type in (TOKEN_IDS, TOKEN_VALUES, TOKEN_MASK)
        if is_of_arrays and not isinstance(column, pa.ChunkedArray):
            column = column_of(column, field.type)
        arrays.append(column)
    return pa.table(arrays, schema=schema)


def with_columns(
    batch: pa.Table, stage: Stage, job: Job, columns: Mapping[str, Iterable[Any]]
) -> pa.Table:
    """Returns the batch as it leaves a stage, with `columns` added or replaced."""
    no_details = {details_column(name): [None] * len(batch) for name in job.reward_names}
    existing = {name: batch[name] for name in batch.column_names}
    return batch_of({**no_details, **existing, **columns}, stage, job)


def check_batch(batch: pa.Table, stage: Stage, job: Job) -> None:
    """Refuses a batch that is not what this stage of this job puts out."""
    problem = _find_problem(batch, schema_after(stage, job))
    if problem:
        raise RollqError(
            f"a batch from the {stage} stage is not valid: {problem}. "
            "Run the same version of rollq on every worker."
        )


def _find_problem(batch: pa.Table, schema: pa.Schema) -> str | None:
    """Returns the first way in which a batch differs from a schema, or None."""
    found_format = (batch.schema.metadata or {}).get(FORMAT_KEY, b"none")
    if found_format != FORMAT:
        return f"its format is {found_format.decode()}, not {FORMAT.decode()}"
    mismatched = set(batch.column_names) ^ set(schema.names)
    if mismatched:
        return f"these columns are missing or unknown: {', '.join(sorted(mismatched))}"
    for field in schema:
        if batch[field.name].type != field.type:
            return f"{field.name} is {batch[field.name].type}, not {field.type}"
        if batch[field.name].null_count and not field.nullable:
            return f"{field.name} holds nulls"
    lengths = pc.list_value_length(batch["response_ids"])
    for field in schema:
        per_token = pa.types.is_list(field.type) and field.name not in NOT_PER_TOKEN
        if per_token and not pc.list_value_length(batch[field.name]).equals(lengths):
            return f"{field.name} does not have one value for each response token"
    return None


def to_ipc(batch: pa.Table) -> memoryview:
    """Serialises a batch as an Arrow IPC stream."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_table(batch)
    return memoryview(sink.getvalue()).cast("B")


def from_ipc(payload: bytes | memoryview) -> pa.Table:
    """Reads a batch that is a view of an Arrow IPC stream, and raises if it is malformed."""
    batch = pa.ipc.open_stream(payload).read_all()
    batch.validate(full=True)
    if (batch.schema.metadata or {}).get(FORMAT_KEY) == WITH_ROWS:
        kept = [name for name in batch.column_names if name not in FROM_ROW]
        return batch.select(kept).replace_schema_metadata({FORMAT_KEY: FORMAT})
    return batch
