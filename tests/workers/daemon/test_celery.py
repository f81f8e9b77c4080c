"""Jobs on real worker processes, through a real Redis, logged to a real MLflow server."""

import json
import shutil
import signal

import pytest
import redis

from rollq.schemas.job import STAGES
from rollq.workers.daemon.celery_app import create_app, task_name
from rollq.workers.plan.units import Unit
from tests.drivers import train, undisturbed
from tests.gate import close_gate, open_gate, write_gated_job
from tests.processes.forking import forked_rollq
from tests.processes.ports import free_port
from tests.processes.services import mlflow_server, wait_until
from tests.tiny import write_job

SEPARATE = "train.recompute=separate"
ONE_UPDATE = ("train.passes=1", "train.minibatches=1")


def start_a_worker_for_each_stage(pool):
    pool.workers = {stage: pool.start(stage) for stage in STAGES}
    pool.wait_for_workers()
    return pool


@pytest.fixture(scope="module")
def tracking_uri(tmp_path_factory, empty_mlflow_database):
    """An MLflow server, to which each test only adds runs of its own."""
    folder = tmp_path_factory.mktemp("mlflow")
    port = free_port()
    shutil.copy(empty_mlflow_database, folder)
    with mlflow_server(folder, port):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def pool(empty_pool, tracking_uri):
    empty_pool.environment["MLFLOW_TRACKING_URI"] = tracking_uri
    return start_a_worker_for_each_stage(empty_pool)


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        ONE_UPDATE,
        (*ONE_UPDATE, "algorithm.type=dapo", "lora.rank=2", "model.dtype=bfloat16"),
        ("train.staleness=1", "model.dtype=bfloat16"),
        ("algorithm.type=dapo", "generate.rollouts_per_prompt=2", "data.eval=train.jsonl"),
        ("algorithm.type=distill", "algorithm.teacher={model}", "data.eval=train.jsonl"),
        (*ONE_UPDATE, "algorithm={{type: sft, response_column: prompt}}", "data.eval=train.jsonl"),
        ("algorithm.type=ppo", "lora.rank=2", "model.dtype=bfloat16", "train.staleness=1"),
    ],
)
def test_separate_workers_give_the_weights_of_an_inline_run_bit_for_bit(
    pool, tmp_path, model, overrides
):
    sections = {
        "algorithm": {"beta": 0.05},
        "generate": {"prompts_per_batch": 2, "temperature": 0.7, "top_k": 5},
        "train": {"prompts_per_step": 5, "passes": 2, "minibatches": 2, "steps": 4},
    }
    job = write_job(tmp_path, model, **sections)
    overrides = tuple(override.format(model=model) for override in overrides)
    on_workers, inline = pool.finish(pool.client.submit(job, overrides)), train(job, *overrides)
    assert on_workers.state.state == "succeeded", on_workers.state.error
    assert (on_workers.state.plan == "fused") == (overrides[:2] == ONE_UPDATE)
    assert min(inline.metric("update/grad_norm")) > 0
    assert on_workers.checksum == inline.checksum
    assert on_workers.rollouts() == inline.rollouts()
    assert pool.logged_steps(on_workers) == [1, 2, 3, 4]
    evaluated = [0, 4] if "data.eval=train.jsonl" in overrides else []
    assert pool.logged_steps(on_workers, "eval/pass_at_1") == evaluated
    assert pool.mlflow.get_run(on_workers.state.tracking.run_id).info.status == "FINISHED"
    assert not redis.from_url(pool.redis_url).keys("rollq:job:*:batch:*")


def test_every_worker_is_in_the_timeline_and_the_system_metrics(pool, tmp_path, model):
    job = write_gated_job(tmp_path, model, generate={"prompts_per_batch": 1})
    close_gate(job)
    job_id = pool.client.submit(job, ["train.prompts_per_step=8", SEPARATE])
    run_id = wait_until(lambda: pool.ledger.read(job_id).tracking.run_id)
    wanted = {f"system/{w.id}/memory_usage_megabytes" for w in pool.client.workers()}
    wait_until(lambda: wanted <= set(pool.mlflow.get_run(run_id).data.metrics))
    assert len(wanted) == 4
    wait_until(lambda: pool.ledger.read(job_id).tracking.step == 2)
    wait_until(lambda: pool.mlflow.list_artifacts(run_id, "samples"))
    assert pool.client.status(job_id).limiting_stage in STAGES
    open_gate(job)
    spans = pool.finish(job_id).job_store.read_archived(2).spans
    ends = {
        stage: [s.end for s in spans if (s.unit.stage, s.unit.step) == (stage, 2)]
        for stage in STAGES
    }
    assert [len(ends[stage]) for stage in STAGES] == [8, 8, 8, 1]
    assert len({span.worker for span in spans}) == 4
    assert "timeline.png" in [file.path for file in pool.mlflow.list_artifacts(run_id)]


def test_submit_status_and_export_as_commands(pool, tmp_path, model, monkeypatch):
    for name, value in pool.environment.items():
        monkeypatch.setenv(name, value)
    submitted = forked_rollq("submit", write_job(tmp_path, model), "train.steps=2", "--wait")
    (job_id,) = submitted.stdout.split()
    assert submitted.returncode == 0
    assert "step 2/2" in submitted.stderr
    run_id = pool.finish(job_id).state.tracking.run_id
    status = json.loads(forked_rollq("status", job_id, "--json").stdout)
    expected = {"id": job_id, "state": "succeeded", "step": 2, "steps": 2, "error": None}
    assert status.items() >= (expected | {"mlflow_run_id": run_id}).items()
    assert forked_rollq("export", job_id, tmp_path / "out").returncode == 0
    assert len((tmp_path / "out/metrics.jsonl").read_text().splitlines()) == 2


def test_a_stage_that_raises_fails_its_job_and_the_next_job_runs(pool, tmp_path, model):
    code = "import rollq\nclass Bad(rollq.Grpo):\n"
    code += "    def loss(self, batch): raise ValueError('no [b]luck')"
    (tmp_path / "bad.py").write_text(code)
    failing = pool.client.submit(write_job(tmp_path, model), ["algorithm=bad.py:Bad"])
    following = pool.client.submit(write_job(tmp_path / "good", model))
    run = pool.mlflow.get_run(pool.finish(failing).state.tracking.run_id)
    status = pool.client.status(failing)
    assert (status.state, run.info.status) == ("failed", "FAILED")
    assert "ValueError: no [b]luck" in status.error
    assert run.data.tags["rollq.error"] == status.error
    assert pool.client.wait(following, timeout=120).state == "succeeded"


def test_repeated_and_lost_messages_change_nothing(pool, gated_job):
    close_gate(gated_job)
    job_id = pool.client.submit(gated_job, [SEPARATE])
    app = create_app(pool.redis_url, None)
    wait_until(lambda: pool.ledger.read(job_id).step == 2)
    holder = pool.ledger.read(job_id).holder.worker
    for stage in STAGES:
        queue = f"rollq.update.{holder}" if stage == "update" else f"rollq.{stage}"
        # Release 0.1.0's messages name a step and a batch.
        for arguments in ([job_id], [job_id], [job_id, 2, 0], ["unknown"]):
            app.send_task(task_name(stage), arguments, queue=queue)
    # A worker that is asleep on a queue pops the first message and loses it when it is killed.
    wait_until(lambda: pool.ledger.board.count_messages(["rollq.logprob"]) == [0])
    pool.workers["logprob"].send_signal(signal.SIGSTOP)
    open_gate(gated_job)
    wait_until(lambda: Unit("logprob", 3) in pool.ledger.read(job_id).units)
    pool.workers["logprob"].kill()
    redis.from_url(pool.redis_url).delete("rollq.logprob")
    pool.workers["logprob"] = pool.start("logprob")
    finished = pool.finish(job_id)
    assert finished.checksum == undisturbed(gated_job, SEPARATE).checksum
    assert pool.logged_steps(finished) == [1, 2, 3, 4]


def test_a_job_outlasts_its_updater_and_is_logged_once_mlflow_answers(
    pool_with_mlflow_server, gated_job
):
    pool = start_a_worker_for_each_stage(pool_with_mlflow_server)
    close_gate(gated_job)
    job_id = pool.client.submit(gated_job)
    wait_until(lambda: pool.ledger.read(job_id).step == 2)
    pool.workers["update"].kill()
    open_gate(gated_job)
    pool.start("update")
    assert pool.client.wait(job_id, timeout=120).state == "succeeded"
    wait_until(lambda: "MLflow is behind" in "".join(pool.client.status(job_id).warnings[-1:]))
    pool.start_mlflow()
    finished = pool.finish(job_id)
    assert finished.checksum == undisturbed(gated_job).checksum
    assert pool.logged_steps(finished) == [1, 2, 3, 4]


def test_status_names_a_stage_that_no_worker_serves(pool, tmp_path, model):
    pool.workers["reward"].terminate()
    assert pool.workers["reward"].wait(60) == 0
    job_id = pool.client.submit(write_job(tmp_path, model), ["train.steps=1"])
    pool.wait_for_reason(job_id, "no worker serves reward:")
    pool.start("reward")
    assert pool.finish(job_id).state.state == "succeeded"


def test_a_fused_job_needs_no_logprob_worker_and_its_holder_adds_batches_in_order(
    empty_pool, tmp_path, model
):
    pool = empty_pool
    workers = {stage: pool.start(stage) for stage in ("generate", "reward", "update")}
    job = write_gated_job(tmp_path, model, generate={"prompts_per_batch": 1})
    finished = pool.finish(pool.client.submit(job, ["train.prompts_per_step=16", "train.steps=2"]))
    assert finished.state.state == "succeeded", finished.state.error
    names = {advert.pid: advert.worker for advert in pool.ledger.live_workers()}
    spans = finished.job_store.read_archived(2).spans
    added = [span for span in spans if span.unit.stage == "logprob"]
    assert [span.unit.batch for span in added] == list(range(16))
    assert {span.worker for span in added} == {names[workers["update"].pid]}
