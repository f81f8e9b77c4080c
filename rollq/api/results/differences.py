"""Finds the settings in which jobs differ, and whether their results measure the same thing."""

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any, Self

from pydantic import ValidationError

from rollq.api.lookup import Lookup
from rollq.api.status import JobStatus
from rollq.schemas.job import Job
from rollq.schemas.sections.evaluation import SAMPLING_KEYS
from rollq.schemas.sections.section import Section
from rollq.schemas.sections.sources import named_sources
from rollq.workers.plan.state import JobState

# A job's settings, by dotted key.
Flat = dict[str, Any]

# Keys that say nothing about how a job trains.
LABELS = ("name", "mlflow.*", "notify", "notify.*", "mute")
# Keys that follow from others, from the data or from the day, or that only affect speed and safety.
DERIVED = (
    *(
        "*prompt_column",
        "*answer_column",
        "*.revision",
        "*.store_weights",
        "*.concurrency",
        "*micro_batch_*",
    ),
    *("*.timeout_seconds", "*.max_failed_fraction", "*.gpu_memory_utilization", "*.retries"),
    *("data.template_date", "data.offset", "data.prompt_parts", "eval.prompts"),
    "eval.pass_reward",
    *("generate.prompts_per_batch", "train.recompute", "checkpoint.*", "unit.*"),
)
# The sections that a job without steps does not use.
TRAINING = ("train.*", "algorithm.*", "lora", "lora.*", "data.train*", "stop", "stop.*")
# Keys of a reward that do not change its scores. Its files go by their checksums.
NOT_SCORING = ("*.name", "*.include", "*.engine", "*.api_key_env")
# For each key that names files, where their copies are among a job's inputs.
COPIES = {"data.train": "data/train.arrow", "data.eval": "data/eval.arrow", "model": "model/"}
CHECKSUM_LENGTH = 6


@dataclass(frozen=True)
class Entry:
    """One of the jobs that are compared."""

    state: JobState
    status: JobStatus
    job: Job
    # The checksum of each of its inputs, by path.
    files: dict[str, str]

    @classmethod
    def read(cls, lookup: Lookup, job_id: str) -> Self:
        with lookup.job(job_id, needs_redis=False) as found:
            job = found.job_store.read_job(found.state)
            return cls(found.state, found.status(), job, found.job_store.read_input_checksums())

    @functools.cached_property
    def settings(self) -> Flat:
        """The job's resolved settings, without those that it does not use."""
        unused = LABELS if self.state.steps else LABELS + TRAINING
        settings = {key: value for key, value in _flatten(self.job) if not _is_in(key, unused)}
        settings["rewards"] = ", ".join(self.job.reward_names)
        if not self.state.origin:
            settings["from"] = self.state.parent
        for key, value in settings.items():
            if key.endswith(".function"):
                settings[key] = PurePath(value).name  # Its file goes by its checksum.
        return settings

    def checksum(self, prefix: str) -> str | None:
        """Returns one checksum of the inputs whose paths start so, or None if there are none."""
        paths = [path for path in self.files if path.startswith(prefix)]
        # A pickle differs each time, and the digest beside it stands for it.
        pickles = {
            path.removesuffix(".digest") + ".pickle" for path in paths if path.endswith(".digest")
        }
        checksums = sorted(self.files[path] for path in paths if path not in pickles)
        if not checksums:
            return None
        return hashlib.sha256("".join(checksums).encode()).hexdigest()

    def yardstick(self, metric: str) -> dict[str, object]:
        """Describes all that a value of the metric depends on but the policy, by plain names."""
        job = self.job
        data = job.data
        columns = data.prompt_column, data.prompt_parts
        parts: dict[str, object] = {"metrics": metric}
        if metric.startswith("eval/"):
            assert job.eval
            rows = self.checksum(COPIES["data.eval"])
            parts["held-out prompts"] = rows, job.eval.prompts, columns
        else:
            rows = self.checksum(COPIES["data.train"])
            weights = [source.weight for source in named_sources(data.train)]
            parts["training prompts"] = rows, weights, data.skip_solved, columns
        parts["environments"] = _as_key(job.episodes.kwargs if job.episodes else {})
        if "reward" in metric:
            parts["rewards"] = self._scoring()
        else:
            # These are means over tokens.
            parts["tokenizers"] = self.checksum("model/tokenizer.json")
            parts["teachers"] = _as_key(job.algorithm.taught_by)
            parts["responses"] = getattr(job.algorithm, "response_column", None)
        return parts

    def evaluation_sampling(self) -> Flat:
        """Returns the settings with which the job's evaluation samples."""
        return self.job.for_evaluation().generate.model_dump(include=set(SAMPLING_KEYS))

    def _scoring(self) -> list[str]:
        """Describes each reward by what decides its scores: its settings, and its code or model."""
        described = []
        for index, reward in enumerate(self.job.rewards):
            prefix = f"rewards.{index}."
            fields = {
                key.removeprefix(prefix): value
                for key, value in self.settings.items()
                if key.startswith(prefix) and not _is_in(key, (*DERIVED, *NOT_SCORING))
            }
            if reward.type == "length":
                fields["max_tokens"] = reward.max_tokens or self.job.generate.max_new_tokens
            fields["answer_column"] = getattr(reward, "answer_column", None)
            folder = "environment/" if reward.type == "environment" else f"rewards/{index}/"
            described.append(_as_key([fields, self.checksum(folder)]))
        return sorted(described)


def differences(entries: Sequence[Entry]) -> list[Flat]:
    """Returns, for each job, its values of the settings that tell the jobs apart."""
    keys = dict.fromkeys(key for entry in entries for key in entry.settings)
    overridden = {text.partition("=")[0] for entry in entries for text in entry.state.overrides}
    differing = [key for key in keys if _differs(key, entries)]
    chosen = [key for key in differing if key in overridden or not _is_derived(key, entries)]
    rows = [{key: entry.settings.get(key) for key in chosen} for entry in entries]
    _add_edited_files(entries, rows)
    # A setting that is usually noise counts where jobs would else look the same.
    for key in differing:
        values = [entry.settings.get(key) for entry in entries]
        is_a_path = _has_same_content(key, entries)
        if key not in chosen and not is_a_path and _tells_more(values, rows):
            for row, value in zip(rows, values, strict=True):
                row[key] = value
    return rows


def _differs(key: str, entries: Sequence[Entry]) -> bool:
    """Says whether a setting differs among the jobs that have it."""
    values = [entry.settings[key] for entry in entries if key in entry.settings]
    if key.endswith(("dtype", ".engine", "micro_batch_tokens")):
        # These are resolved when a job starts.
        values = [value for value in values if value != "auto"]
    return len(set(map(_as_key, values))) > 1


def _is_derived(key: str, entries: Sequence[Entry]) -> bool:
    """Says whether a setting that differs was likely not chosen to differ."""
    if _is_in(key, DERIVED) or _has_same_content(key, entries):
        return True
    section, _, name = key.partition(".")
    if section != "algorithm" or name == "type":
        return False
    having = [entry for entry in entries if key in entry.settings]
    return all(entry.settings[key] == _presets(entry.job).get(key) for entry in having)


def _presets(job: Job) -> Flat:
    """Returns the settings that the job's `algorithm.type` brings with it."""
    with contextlib.suppress(ValidationError):
        plain = type(job.algorithm).model_validate({"type": job.algorithm.type})
        return dict(_flatten(plain, "algorithm"))
    return {}


def _has_same_content(key: str, entries: Sequence[Entry]) -> bool:
    """Says whether a key names data that is the same in all jobs, wherever it was read from."""
    of_rows = re.fullmatch(r"(?P<key>data\.(train|eval))(\.\d+(\.path)?)?", key)
    if of_rows is None:
        return False
    return len({entry.checksum(COPIES[of_rows["key"]]) for entry in entries}) == 1


def _add_edited_files(entries: Sequence[Entry], rows: list[Flat]) -> None:
    """Adds a checksum for each input that was edited between submits, under the same settings."""
    reward_count = max(len(entry.job.rewards) for entry in entries)
    copies = COPIES | {f"rewards.{index}": f"rewards/{index}/" for index in range(reward_count)}
    copies |= {"environment": "environment/", "algorithm": "algorithm/"}
    for key, prefix in copies.items():
        checksums = [entry.checksum(prefix) for entry in entries]
        having = [index for index, checksum in enumerate(checksums) if checksum]
        section = key.partition(".")[0]
        of_section = [
            {name: value for name, value in rows[index].items() if name.startswith(section)}
            for index in having
        ]
        if key == "data.train" and not all(entry.state.steps for entry in entries):
            continue
        if _tells_more([checksums[index] for index in having], of_section):
            for row, checksum in zip(rows, checksums, strict=True):
                row[f"{key}.checksum"] = checksum and checksum[:CHECKSUM_LENGTH]


def _tells_more(values: Sequence[object], rows: Sequence[Flat]) -> bool:
    """Says whether the values differ between any two jobs whose rows are equal."""
    with_values = {_as_key(pair) for pair in zip(values, rows, strict=True)}
    return len(with_values) > len(set(map(_as_key, rows)))


def _flatten(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each setting under its dotted key. An optional section is also true or false."""
    if key in ("lora", "eval", "environment"):
        yield key, node is not None
        if node is None:
            return
    if isinstance(node, Section):
        for name, child in node:
            yield from _flatten(child, f"{key}.{name}" if key else name)
    elif key in ("rewards", "data.train", "data.eval") and isinstance(node, list):
        for index, child in enumerate(node):
            yield from _flatten(child, f"{key}.{index}")
    else:
        yield key, json.loads(_as_key(node))


def _as_key(value: object) -> str:
    """Writes a value as JSON that is equal for equal values."""
    return json.dumps(value, sort_keys=True, default=_given_fields)


def _given_fields(section: Section) -> Flat:
    return section.model_dump(mode="json", exclude_defaults=True)


def _is_in(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
