"""Logs a few of a step's episodes as MLflow traces. It is safe to repeat, as ids are derived."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from mlflow.entities import Span, TraceInfo, TraceLocation, TraceState
from mlflow.tracing.client import TracingClient

from rollq.pipeline.data.turns import Message, calls_in
from rollq.schemas.episodes import EpisodeRecord
from rollq.workers.plan.records import Record
from rollq.workers.store.job_store import JobStore
from rollq.workers.tracking.mlflow_run import MlflowRun

PREVIEW_LENGTH = 500
COLUMNS = ["group", "rollout", "reward", "messages", "episode"]


class _Part(NamedTuple):
    """What one span shows. Its times are in seconds since the episode began."""

    name: str
    kind: str
    start: float
    seconds: float
    inputs: object
    outputs: object
    error: str | None = None


def log_traces(run: MlflowRun, job_store: JobStore, record: Record) -> None:
    """Logs a step's best and worst episode, and one that is unscored if there is one."""
    with job_store.open_rollouts(record, in_part=True) as file:
        chosen = _chosen(file.read(["group", "rollout", "reward"]).to_pylist())
        rollouts = file.read(COLUMNS, {group for group, _ in chosen}).to_pylist()
    client = TracingClient(run.client.tracking_uri)
    for rollout in rollouts:
        if (rollout["group"], rollout["rollout"]) in chosen:
            _log_trace(client, run, record, rollout)


def _chosen(rollouts: list[dict[str, Any]]) -> set[tuple[int, int]]:
    scored = [rollout for rollout in rollouts if rollout["reward"] is not None]
    unscored = [rollout for rollout in rollouts if rollout["reward"] is None]
    scored.sort(key=lambda rollout: rollout["reward"])
    return {(one["group"], one["rollout"]) for one in [*scored[:1], *scored[-1:], *unscored[:1]]}


def _log_trace(
    client: TracingClient, run: MlflowRun, record: Record, rollout: dict[str, Any]
) -> None:
    episode = EpisodeRecord.model_validate_json(rollout["episode"])
    messages = json.loads(rollout["messages"])
    name = f"step {record.step}, group {rollout['group']}, rollout {rollout['rollout']}"
    digest = hashlib.blake2b(f"{run.run_id} {record.fence} {name}".encode(), digest_size=16)
    trace_id = f"tr-{digest.hexdigest()}"
    first_turn = episode.turns[0].message if episode.turns else len(messages)
    asked = {"messages": list(map(_as_openai_has_it, messages[:first_turn]))}
    said = {"messages": list(map(_as_openai_has_it, messages[first_turn:]))}
    whole = _Part(name, "AGENT", 0, episode.seconds, asked, said, episode.error)
    parts = [whole, *_parts_of(episode, messages)]

    tags = {"step": record.step, "reward": rollout["reward"], "ending": episode.ending}
    info = TraceInfo(
        trace_id=trace_id,
        trace_location=TraceLocation.from_experiment_id(run.experiment_id),
        request_time=round(episode.started_at * 1000),
        execution_duration=round(episode.seconds * 1000),
        state=TraceState.ERROR if episode.error else TraceState.OK,
        request_preview=_preview(messages[first_turn - 1]),
        response_preview=_preview(messages[-1]) if episode.turns else episode.error,
        trace_metadata={"mlflow.sourceRun": run.run_id, "mlflow.trace_schema.version": "3"},
        tags={"mlflow.traceName": name} | {key: str(value) for key, value in tags.items()},
    )
    client.start_trace(info)
    spans = [_span(trace_id, index, part, episode.started_at) for index, part in enumerate(parts)]
    client.log_spans(run.experiment_id, spans)


def _parts_of(episode: EpisodeRecord, messages: list[Message]) -> Iterator[_Part]:
    """Yields each turn with the messages that are new to it, and then that turn's tool calls."""
    read_from = 0
    for number, turn in enumerate(episode.turns):
        message = messages[turn.message]
        asked = {"messages": list(map(_as_openai_has_it, messages[read_from : turn.message]))}
        said = {"choices": [{"message": _as_openai_has_it(message)}]}
        yield _Part(f"turn {number + 1}", "CHAT_MODEL", turn.start, turn.seconds, asked, said)
        read_from = turn.message + 1

        start = turn.start + turn.seconds
        calls = [call for call in episode.calls if call.turn == number]
        written = message.get("tool_calls", [])
        for index, (call, one) in enumerate(zip(calls, written, strict=False)):
            # A result is only there if the policy read it.
            following = messages[read_from + index : read_from + index + 1]
            result = next((one["content"] for one in following if one["role"] == "tool"), None)
            error = (result or "It failed.") if call.failed else None
            arguments = one["function"]["arguments"]
            yield _Part(call.name, "TOOL", start, call.seconds, arguments, result, error)
            start += call.seconds


def _span(trace_id: str, index: int, part: _Part, started_at: float) -> Span:
    """Makes a span, whose parent is the first unless it is the first."""
    attributes = {
        "mlflow.traceRequestId": trace_id,
        "mlflow.spanType": part.kind,
        "mlflow.spanInputs": part.inputs,
        "mlflow.spanOutputs": part.outputs,
    }
    start = started_at + part.start
    return Span.from_dict(
        {
            "trace_id": trace_id,
            "span_id": f"{index + 1:016x}",
            "parent_span_id": f"{1:016x}" if index else None,
            "name": part.name,
            "start_time_unix_nano": round(start * 1e9),
            "end_time_unix_nano": round((start + part.seconds) * 1e9),
            "status": {"code": "ERROR" if part.error else "OK", "message": part.error or ""},
            "attributes": {key: json.dumps(value) for key, value in attributes.items()},
        }
    )


def _as_openai_has_it(message: Message) -> Message:
    """Returns a message in the form that MLflow shows as a chat."""
    calls = calls_in(message)
    if not calls:
        return message
    written = [
        {
            "id": str(index),
            "type": "function",
            "function": {"name": call.get("name"), "arguments": json.dumps(call.get("arguments"))},
        }
        for index, call in enumerate(calls)
    ]
    return message | {"tool_calls": written}


def _preview(message: Message) -> str:
    return str(message.get("content") or json.dumps(message.get("tool_calls")))[:PREVIEW_LENGTH]
