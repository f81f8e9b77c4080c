"""The jobs of a sweep are those that single submits give, and share their inputs safely."""

import json
import os
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from rollq import Client, InputError, RollqError
from rollq.api.exporter import StoreCollector
from rollq.api.job_source import reading_if_any
from rollq.api.lookup import Lookup
from rollq.api.pruning import find_waste
from rollq.api.submitting import submit_sweep
from rollq.pipeline.preflight import check_model, gather
from rollq.pipeline.preflight.tuning import TUNING_KEYS, untuned
from rollq.schemas.job import Job
from rollq.schemas.job_file import load_job
from rollq.schemas.sections.algorithms.base import AlgorithmBase
from rollq.schemas.sections.reward_base import RewardBase
from rollq.workers.faults import Corrupt, Outage
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.plan.chaining import Outlook, follow
from rollq.workers.plan.records import Stored
from rollq.workers.settings import Settings
from rollq.workers.store import shared_inputs
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from tests.drivers import drive, train
from tests.processes.forking import Forked, forked, forked_rollq
from tests.processes.services import wait_until
from tests.tiny import CHAT_TEMPLATE, make_model, write_job
from tests.workers.store.killed import sweep_until_copied

ROWS = [{"prompt": "bcd" * (1 + n), "answer": "ab"[n % 2]} for n in range(8)]
CODE = """
def share_of_a(completions, **unused):
    return [completion.count("a") / 8 for completion in completions]

def fussy(completions, trainer_state, **unused):
    raise ValueError(f"{len(completions)} of {trainer_state.max_steps}")

class Game:
    def reset(self, seed, **row):
        raise ValueError(f"seed {seed}")

    def get_reward(self):
        return 1.0
"""
RULE = "rewards=[{type: exact}]"


@dataclass
class Site:
    """A queue without workers, and a job file."""

    job: Path
    client: Client
    lookup: Lookup

    def sweep(self, sweep, *overrides, branch_from=None, with_file=True, trials=True):
        with reading_if_any(self.job if with_file else None) as load:
            options = {"priority": 3, "branch_from": branch_from, "trials": trials}
            return submit_sweep(self.lookup, load, sweep, overrides, **options)

    def as_stored(self, job_id):
        """Returns all that decides what a job does, without what any two submits differ in."""
        job_store = JobStore(self.lookup.store, job_id)
        state = self.lookup.ledger.read(job_id)
        with job_store.inputs(state, weights=not state.lacks_model) as inputs:
            job, findings = inputs.job, inputs.read_findings()
        own = {"id", "submitted_at", "sweep", "events"}
        return job, findings, job_store.read_input_checksums(), state.model_dump(exclude=own)

    def check_against_single_submits(self, job_ids, *, with_file=True, **options):
        for job_id in job_ids:
            overrides = self.lookup.ledger.read(job_id).overrides
            job = self.job if with_file else None
            alone = self.client.submit(job, overrides, priority=3, **options)
            assert self.as_stored(job_id) == self.as_stored(alone)

    def train(self, job_id):
        return drive(self.lookup.ledger, self.lookup.store, job_id)

    def remove(self, job_id):
        if self.client.status(job_id).is_active:
            self.client.cancel(job_id)
        self.client.remove(job_id, force=True)

    def stored_bytes(self):
        return sum(map(self.lookup.store.size, ("jobs", "sweeps", "submitting")))

    def is_empty(self):
        return self.stored_bytes() == 0 and self.client.jobs() == []

    def prune(self):
        wastes = [waste for waste in find_waste(self.lookup) if "cache" not in waste.kind]
        for waste in wastes:
            waste.delete()
        return sum(waste.size for waste in wastes)


@pytest.fixture
def site(request, tmp_path, monkeypatch, redis_url, model):
    is_remote = getattr(request, "param", "folder") == "bucket"
    monkeypatch.setenv("ROLLQ_STORE", f"{'memory://' if is_remote else ''}{tmp_path}/store")
    monkeypatch.setenv("ROLLQ_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("ROLLQ_REDIS_URL", redis_url)
    job = write_job(tmp_path, model, ROWS, CODE, train={"steps": 2})
    return Site(job, Client(), Lookup(Settings.from_environment()))


on_both_stores = pytest.mark.parametrize("site", ["folder", "bucket"], indirect=True)


@pytest.mark.parametrize(
    ("sweep", "overrides"),
    [
        ({"train.learning_rate": ["1e-6", "0.5"], "seed": ["1", "2"]}, ["data.eval_split=2", RULE]),
        ({"algorithm": ["grpo", "dapo", "ppo"]}, ["algorithm.beta=0.1", RULE]),
        ({"rewards.0.weight": ["0", "2"], "generate.temperature": ["0.1"]}, [RULE]),
        ({"train.prompts_per_step": ["1", "3"]}, ["train.epochs=30", RULE]),
        ({"lora.rank": ["2", "1024"], "lora.target_modules": ["[q_proj]", "[v_proj]"]}, [RULE]),
        ({"generate.max_new_tokens": ["8", "115"]}, ["data.overlong_prompts=drop", RULE]),
        ({"data.eval_split": ["1", "3"], "train.steps": ["0", "2"]}, [RULE]),
        ({"rewards": ["[{type: exact}]", '[{type: python, function: "rewards.py:fussy"}]']}, []),
        ({"generate.temperature": ["1.0", "0.5"]}, ["algorithm=sft", "rewards=[]"]),
        # Its reward is shown a group size that the default algorithm refuses.
        ({"seed": ["1", "2"]}, ["algorithm=reinforce_pp", "generate.rollouts_per_prompt=1"]),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_each_job_is_what_submitting_it_alone_gives(site, sweep, overrides):
    site.check_against_single_submits(site.sweep(sweep, *overrides))


def test_swept_models_and_data_are_each_jobs_own_and_are_stored_once(site, model, tmp_path):
    other = make_model(tmp_path / "other", "qwen2", CHAT_TEMPLATE)
    (tmp_path / "few.jsonl").write_text(json.dumps(ROWS[0]))
    sweep = {"model": [str(model), str(other)], "data.train": ["train.jsonl", "few.jsonl"]}
    ids = site.sweep(sweep, RULE)
    sweep_id = site.lookup.ledger.read(ids[0]).sweep
    files = (tmp_path / "store/sweeps" / sweep_id).iterdir()
    contents = [file.read_bytes() for file in files]
    assert len(set(contents)) == len(contents)
    site.check_against_single_submits(ids)

    weights = (other / "model.safetensors").stat().st_size
    site.remove(ids[2])
    before = site.stored_bytes()
    site.remove(ids[3])
    assert before - site.stored_bytes() > weights
    site.as_stored(ids[0])


def test_a_users_code_is_tried_with_the_keys_that_it_can_tell(site):
    sweep = {"generate.rollouts_per_prompt": ["2", "3"], "train.steps": ["4", "5"]}
    ids = site.sweep(sweep, "rewards.0.function=rewards.py:fussy")
    for job_id, seen in zip(ids, ["2 of 4", "2 of 5", "3 of 4", "3 of 5"], strict=True):
        assert seen in " ".join(site.client.status(job_id).warnings)

    game = ["environment.class=rewards.py:Game", f"data.chat_template={json.dumps(CHAT_TEMPLATE)}"]
    ids = site.sweep({"seed": ["1", "2"]}, *game, "rewards=[]")
    first, second = (site.client.status(job_id).warnings for job_id in ids)
    assert first != second


def test_stop_rules_are_checked_against_each_jobs_own_metrics(site):
    game = ["environment.class=rewards.py:Game", f"data.chat_template={json.dumps(CHAT_TEMPLATE)}"]
    rule = "stop=[{metric: logprob/kl, above: 1}]"
    with pytest.raises(InputError, match=r"with algorithm\.beta=0: stop\.0\.metric"):
        site.sweep({"algorithm.beta": ["0.1", "0"]}, *game, rule, trials=False)


def test_the_usual_sweeps_read_the_data_and_check_the_model_once(site, monkeypatch):
    calls = []

    def count(module, name):
        real = getattr(module, name)

        def counted(*arguments, **options):
            calls.append(name)
            return real(*arguments, **options)

        monkeypatch.setattr(module, name, counted)

    count(gather, "ingest")
    count(check_model, "_check_rows")
    count(check_model, "_check_policy")
    keys = {"train.learning_rate": ["1e-5", "2e-5"], "algorithm.type": ["grpo", "dapo"]}
    for key in ("seed", "lora.rank", "rewards.0.weight", "generate.temperature"):
        keys[key] = ["1", "2"]
    assert len(set(site.sweep(keys | {"generate.rollouts_per_prompt": ["2"]}))) == 64
    assert calls == ["ingest", "_check_rows", "_check_policy"]


def test_tuning_keys_exist_and_no_other_key_is_hidden(site):
    def subclasses(base):
        return [base, *(found for each in base.__subclasses__() for found in subclasses(each))]

    job = load_job(site.job, ["lora.rank=2", "data.system_prompt=a", "generate.stop=[b]"])
    classes = {"": [Job], "algorithm": subclasses(AlgorithmBase), "rewards": [RewardBase]}
    for section, keys in TUNING_KEYS.items():
        kinds = classes.get(section) or [type(getattr(job, section))]
        assert set(keys) <= {key for kind in kinds for key in kind.model_fields}
    shown = untuned(job, but=["train.steps"])
    assert (shown.lora.rank, shown.train.steps) == (None, 2)
    assert (shown.data, shown.model, shown.generate.stop) == (job.data, job.model, ["b"])
    assert untuned(load_job(site.job, ["data.eval_split=2", "train.steps=0"])).only_evaluates


@on_both_stores
def test_jobs_train_as_alone_and_outlive_each_other(site, tmp_path, monkeypatch):
    monkeypatch.setattr(shared_inputs, "LINKED_BYTES", 10_000)  # So that the weights are links.
    first, second, third = site.sweep({"seed": ["1", "2", "3"]}, "lora.rank=2")
    site.remove(first)
    alone = train(site.job, "lora.rank=2", "seed=2", store_url=str(tmp_path / "alone"))
    trained = site.train(second)
    assert trained.checksum == alone.checksum
    assert trained.rollouts() == alone.rollouts()
    assert site.prune() == 0

    site.remove(third)
    site.client.resume(second, 3)
    site.train(second)
    site.client.export(second, tmp_path / "export")
    assert (tmp_path / "export/model/model.safetensors").stat().st_size > 10_000
    assert not any(file.is_symlink() for file in (tmp_path / "export").rglob("*"))
    branch = site.client.submit(None, ["train.steps=4"], branch_from=f"{second}@3")
    site.remove(second)
    assert site.lookup.store.size("sweeps") == 0
    site.train(branch)


@on_both_stores
def test_sizes_add_up_to_the_store_and_twenty_jobs_take_little_more_than_one(site, tmp_path):
    big = f"model={make_model(tmp_path / 'big', intermediate_size=512)}"
    alone = site.client.submit(site.job, [big, RULE], trials=False)
    one = site.client.size(alone)
    site.remove(alone)
    ids = site.sweep({"seed": list(map(str, range(20)))}, big, RULE, trials=False)
    total = site.stored_bytes()
    assert total < 2 * one
    index = total - sum(map(site.client.size, ids))
    assert 0 < index < 0.02 * total
    collector = StoreCollector(site.lookup.store)
    collector.walk()
    gauges = {gauge.name: gauge.samples[0].value for gauge in collector.collect()}
    assert gauges["rollq_store_bytes"] == total


@pytest.mark.parametrize("with_file", [True, False])
def test_a_sweep_of_branches(site, with_file):
    parent = site.client.submit(site.job, [RULE, "data.skip_solved=0.9"])
    site.train(parent)
    files = site.as_stored(parent)[2]
    options = {"branch_from": f"{parent}@2", "with_file": with_file}
    overrides = ["train.steps=3", *([RULE, "data.skip_solved=0.9"] if with_file else [])]
    ids = site.sweep({"train.learning_rate": ["1e-6", "0.5"]}, *overrides, **options)
    site.check_against_single_submits(ids, **options)
    assert site.as_stored(parent)[2] == files  # Which verifies them.
    site.remove(parent)
    site.train(ids[0])


def test_a_start_is_submitted_once_and_only_with_its_sweep(site, model, tmp_path):
    write_job(tmp_path / "start", model, ROWS, rewards=[{"type": "exact"}])
    overrides = ["model=job:start/tiny.json", RULE]
    with pytest.raises(InputError, match=r"with generate\.max_new_tokens=999: "):
        site.sweep({"generate.max_new_tokens": ["8", "999"]}, *overrides)
    assert site.is_empty()

    ids = site.sweep({"seed": ["1", "2"]}, *overrides)
    (start,) = {status.id for status in site.client.jobs()} - set(ids)
    assert site.lookup.ledger.read(start).sweep is None
    by_id = site.sweep({"seed": ["1", "2"]}, f"model=job:{start}", RULE)
    site.check_against_single_submits(by_id)
    assert site.as_stored(ids[1])[:3] == site.as_stored(by_id[1])[:3]
    site.train(start)
    site.lookup.ledger.change(ids[0], follow, Outlook(step=3))
    site.train(ids[0])


@pytest.mark.parametrize(
    ("sweep", "overrides", "message"),
    [
        ({"seed": ["1", "x"]}, [], "with seed=x: seed"),
        ({"data.prompt_column": ["prompt", "none"]}, [], "with data.prompt_column=none: "),
        ({"train.learning_rate": ["1e-5", "0.00001"]}, [], "has the value 0.00001 twice"),
        ({"seed": ["1", ""]}, [], "one of its values is empty"),
        ({"seed": "12"}, [], "a list of its values"),
        ({}, [], "needs a key"),
        ({"seed": ["1"]}, ["seed=2"], "both swept and overridden"),
        ({"algorithm": ["grpo", "dapo"]}, ["algorithm.type=rloo"], "give the same job"),
        (dict.fromkeys("abcdefghij", ("1", "2")), [], "make 1,024 jobs"),
    ],
)
def test_a_bad_sweep_is_refused_and_leaves_nothing(site, sweep, overrides, message):
    with pytest.raises(InputError, match=message):
        site.sweep(sweep, RULE, *overrides, trials=False)
    assert site.is_empty()


@on_both_stores
@pytest.mark.parametrize(
    ("owner", "method", "error"),
    [
        (Store, "put", KeyboardInterrupt),
        (JobStore, "write_state", KeyboardInterrupt),
        (RedisLedger, "create", Outage),
    ],
)
def test_a_sweep_that_is_cut_short_leaves_nothing(site, monkeypatch, owner, method, error):
    real, calls = getattr(owner, method), []

    def fail_after_the_second(*arguments):
        real(*arguments)
        calls.append(arguments)
        if len(calls) >= 2:
            raise error

    monkeypatch.setattr(owner, method, fail_after_the_second)
    with pytest.raises(error):
        site.sweep({"seed": ["1", "2", "3"]}, RULE, trials=False)
    assert site.is_empty()


def test_prune_frees_a_sweep_once_its_submit_is_dead(site):
    arguments = (site.job, RULE, "--no-trials", "--sweep", "seed=1,2")
    submit = Forked(dict(os.environ), sweep_until_copied, signal.SIGSTOP, *arguments)
    try:
        wait_until(lambda: psutil.Process(submit.pid).status() == psutil.STATUS_STOPPED)
        assert site.prune() == 0
    finally:
        submit.kill()
        submit.wait()
    left = site.lookup.store.size("sweeps")
    assert site.prune() == left > 0
    assert site.is_empty()


def test_prune_frees_what_a_release_without_sweeps_leaves_of_one(site, tmp_path):
    ids = site.sweep({"seed": ["1", "2"]}, RULE, trials=False)
    with pytest.raises(RollqError, match=r"has format 2\. Upgrade rollq"):
        Stored.parse((tmp_path / "store/jobs" / ids[0] / "job.json").read_bytes(), "job.json")
    for job_id in ids:
        assert site.prune() == 0
        site.lookup.ledger.delete(job_id)
        shutil.rmtree(tmp_path / "store/jobs" / job_id)
    assert site.prune() > 0
    assert site.is_empty()
    alone = site.client.submit(site.job, [RULE], trials=False)
    Stored.parse((tmp_path / "store/jobs" / alone / "job.json").read_bytes(), "job.json")


def test_a_damaged_shared_file_is_named(site, tmp_path):
    (job_id,) = site.sweep({"seed": ["1"]}, RULE, trials=False)
    checksum = site.as_stored(job_id)[2]["data/train.arrow"]
    next((tmp_path / "store/sweeps").glob(f"*/{checksum}")).write_bytes(b"other")
    with pytest.raises(Corrupt, match=rf"sweeps/tiny-\w+/{checksum} \(data/train.arrow of"):
        site.as_stored(job_id)


def test_the_command_prints_ids_and_each_warning_once_and_waits_for_all(site, tmp_path):
    rates = "train.learning_rate=1e-6,0.5"
    words = ["submit", site.job, RULE, "--sweep", rates, "generate.top_k=1", "--no-trials"]
    done = forked_rollq(*words, "--sweep=lora.target_modules=[q_proj,v_proj]", "--priority=7")
    gentle, harsh = done.stdout.split()
    states = [site.lookup.ledger.read(job_id) for job_id in (gentle, harsh)]
    assert [state.overrides[2:] for state in states] == [
        [f"train.learning_rate={rate}", "lora.target_modules=[q_proj,v_proj]"]
        for rate in ("1e-6", "0.5")
    ]
    assert {(state.sweep, state.priority) for state in states} == {(states[0].sweep, 7)}
    assert done.stderr.count("warning: generate.top_k") == 1
    assert f"1e-4. ({harsh})" in " ".join(done.stderr.split())

    with forked([*words, "--wait"], tmp_path / "log") as waiting:
        wait_until(lambda: len(site.client.jobs()) == 4 and not site.lookup.submissions.job_ids())
        cancelled, trained = (status.id for status in site.client.jobs()[2:])
        site.client.cancel(cancelled)
        site.train(trained)
        assert waiting.wait(120) == 1
    assert f"{trained} succeeded" in (tmp_path / "log").read_text()
