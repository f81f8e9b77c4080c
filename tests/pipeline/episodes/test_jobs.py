"""Whole jobs with episodes: on a pool, on ranks, after a warm start, and as users see them."""

import contextlib
import json
import signal

import psutil
import pytest
from typer.testing import CliRunner

import rollq
from rollq.cli import app
from rollq.pipeline.training.trainer import LocalTrainer
from rollq.schemas.errors import InputError
from rollq.schemas.report import Report
from rollq.workers.settings import Settings
from rollq.workers.tracking.mlflow_run import MlflowRun
from rollq.workers.tracking.traces import log_traces
from tests.drivers import Stages, train
from tests.pipeline.episodes.rig import REWRITING, episode_job, make_caller
from tests.pipeline.episodes.test_agents import SLIDING, SLIDING_ROWS, agent_job
from tests.pipeline.training.trainers import ranks_for, rollouts_of
from tests.processes.services import wait_until
from tests.tiny import python_reward
from tests.workers.tracking.test_mlflow import Logged

# Its results are the same in every run, and its timing is not. It waits at its row's gate.
UNSTEADY = '''
import contextlib, os, pathlib, random, time

class Adder:
    def reset(self, gate, **row):
        self.gate = pathlib.Path(gate)
        self.offset = random.randrange(100)
        self.calls = 0

    def add(self, a: int, b: int) -> int:
        """Adds.

        Args:
            a: One number.
            b: Another.
        """
        self.calls += 1
        time.sleep(os.urandom(1)[0] / 5000)
        with contextlib.suppress(FileNotFoundError):
            (self.gate / str(os.getpid())).touch()
        while self.gate.exists():
            time.sleep(0.02)
        return a + b + self.offset

    def get_reward(self):
        return self.calls
'''


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.faults
def test_weights_are_the_same_on_a_pool_whose_processes_die_in_mid_episode(
    empty_pool, tmp_path, caller
):
    pool = empty_pool
    # One for each step.
    gates = [tmp_path / f"gate-{step}" for step in (1, 2, 3)]
    job = episode_job(
        tmp_path,
        caller,
        UNSTEADY,
        [{"prompt": prompt, "gate": str(gate)} for gate in gates for prompt in "cdef"],
        {"class": "rewards.py:Adder"},
        rewards=[{"type": "regex", "pattern": "a"}],
        data={"chat_template": REWRITING, "shuffle": False},
        generate={"prompts_per_batch": 2},
        train={"steps": 3, "prompts_per_step": 4},
    )
    for gate in gates:
        gate.mkdir()

    @contextlib.contextmanager
    def episode_at(gate):
        yield psutil.Process(int(wait_until(lambda: next(gate.iterdir(), None)).name))
        gate.rename(gate.with_suffix(".open"))

    job_id = pool.client.submit(job, trials=False)
    pool.start("reward,logprob,update")
    samplers = [pool.start("generate"), pool.start("generate")]
    with episode_at(gates[0]) as episode:
        episode.kill()
    with episode_at(gates[1]) as episode:
        episode.parent().kill()
    with episode_at(gates[2]) as episode:
        for sampler in samplers:
            sampler.send_signal(signal.SIGKILL)
        wait_until(lambda: has_ended(episode))
    pool.start("generate")
    disturbed, inline = pool.finish(job_id), train(job)

    assert sum(disturbed.metric("generate/retries")) > 0
    assert max(disturbed.metric("episode/segments_mean")) > 1
    assert disturbed.metric("episode/ended_failed_fraction") == [0] * 3
    assert disturbed.checksum == inline.checksum


@pytest.mark.faults
@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_two_ranks_train_on_segments_and_parts_like_one(tmp_path, model_type):
    # Every rank must run as many parts as any other, and on the plain path as many segments.
    model = make_caller(tmp_path / "model", model_type)
    job = agent_job(tmp_path, model, SLIDING, SLIDING_ROWS, max_turns=5)
    stages = Stages(job, "algorithm=ppo", "generate.rollouts_per_prompt=3")
    alone, spread = Report(), Report()
    with stages.job_stages, ranks_for(stages) as two:
        step = rollouts_of(stages)
        LocalTrainer(stages.job_stages).update(step, alone, 1)
        two.update(step, spread, 1)
    assert any(step["later_segments"].to_pylist())
    assert alone.metrics["update/grad_norm"] > 0.01
    assert spread.metrics == pytest.approx(alone.metrics, abs=1e-5)


@pytest.mark.usefixtures("own_home")
def test_one_run_makes_a_supervised_start_and_shows_its_episodes(tmp_path, caller):
    calls = [{"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}]
    chat = [
        {"role": "user", "content": "Add."},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "a"},
    ]
    start = episode_job(
        tmp_path / "start", caller, rows=[{"messages": chat}] * 2, algorithm="sft", rewards=None
    )
    job = episode_job(
        tmp_path,
        "job:start/tiny.json",
        "def messages(completions): return [len(one) for one in completions]",
        rewards=[python_reward("messages", completion_format="messages")],
        data={"eval": "train.jsonl"},
    )
    logged = Logged(job, "eval.prompts=2")
    finished = logged.finished
    first, _ = rollq.Client().jobs()
    rollouts = finished.rollouts()

    assert finished.job_store.read_job(finished.state).model.path == f"job:{first.id}"
    assert "tools: add" in CliRunner().invoke(app, ["check", str(start)]).stdout
    assert logged.history("eval/turns_mean")[0][1] >= 1
    assert logged.history("episode/tool_add/seconds")[0][1] > 0
    shown = CliRunner().invoke(app, ["rollouts", logged.status.id, "--step", "1"]).stdout
    assert 'calls \'add\' with {"a": 1, "b": 2}\n    tool\n  │ 3\n    assistant\n' in shown
    assert "turns, ended: answered" in shown

    run = MlflowRun.find(Settings.from_environment(), finished.state)
    log_traces(run, finished.job_store, finished.records[0])
    traces = logged.client.search_traces(locations=[run.experiment_id], run_id=run.run_id)
    rewards = [rollout["reward"] for rollout in rollouts]
    by_reward = {float(trace.info.tags["reward"]): trace for trace in traces}
    assert (len(traces), set(by_reward)) == (2, {min(rewards), max(rewards)})
    for trace in traces:
        root, *spans = trace.data.spans
        (rollout,) = (
            one
            for one in rollouts
            if root.name.endswith("{group}, rollout {rollout}".format(**one))
        )
        results = [
            one["content"] for one in json.loads(rollout["messages"]) if one["role"] == "tool"
        ]
        assert [span.outputs for span in spans if span.span_type == "TOOL"] == results
        assert [span.span_type for span in spans].count("CHAT_MODEL") == rollout["turns"]
    assert any(span.span_type == "TOOL" for trace in traces for span in trace.data.spans)


def test_submit_queues_a_start_and_the_job_that_waits_for_it(empty_pool, tmp_path, caller):
    episode_job(tmp_path / "start", caller)
    job_id = empty_pool.client.submit(episode_job(tmp_path, "job:start/tiny.json"), trials=False)
    start, job = empty_pool.client.jobs()
    assert job.id == job_id
    assert start.id in job.waiting
    with pytest.raises(InputError, match="starts from itself"):
        empty_pool.client.submit(episode_job(tmp_path, "job:tiny.json"))
