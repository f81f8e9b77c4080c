from rollq.workers.plan.adverts import Advert
from rollq.workers.plan.leases import Lease
from rollq.workers.plan.listings import listing_of
from rollq.workers.plan.scheduling import choices, default_engine_of, must_yield, startable
from rollq.workers.plan.state import JobState
from tests.workers.plan.states import started

STAGES = ["generate", "reward", "logprob", "update"]


def job(name, priority=0, age=0, holder=None, has_lapsed=False, **fields):
    fields |= {"steps": 1, "batches_per_step": 1, "staleness": 0, "submitted_at": -age}
    if holder:
        fields |= {
            "holder": Lease(worker=holder, expires=1, has_lapsed=has_lapsed),
            "state": "running",
        }
    return listing_of(JobState(id=name, name=name, priority=priority, **fields))


def workers(names, **fields):
    return [Advert(worker=name, **{"stages": STAGES} | fields) for name in names]


def yielding(jobs, names):
    found = {name: must_yield(name, jobs, workers(names)) for name in names}
    return {name: other.id for name, other in found.items() if other}


def test_jobs_start_by_priority_then_age_and_one_that_cannot_run_is_passed_over():
    jobs = [job("new"), job("old", age=9), job("urgent", 1), job("held", 5, holder="a")]
    jobs += [job("vllm", 9, requires={"generate": ["vllm"]}), job("paused", 9, state="paused")]
    assert [j.id for j in startable(jobs, workers("a"))] == ["urgent", "old", "new"]
    jobs[3] = job("held", 5, holder="a", has_lapsed=True)
    later = startable(jobs, workers("a", offers=["vllm"]))
    assert [j.id for j in later] == ["vllm", "held", "urgent", "old", "new"]


def test_only_as_many_jobs_yield_as_must_and_the_lowest_first():
    running = [job("low", 0, holder="a"), job("middle", 1, holder="b")]
    assert yielding([*running, job("equal", 0, age=9)], "ab") == {}
    assert yielding([*running, job("x", 2)], "ab") == {"a": "x"}
    assert yielding([*running, job("x", 2)], "abc") == {}
    assert yielding([*running, job("x", 2), job("y", 3)], "ab") == {"a": "y", "b": "x"}
    running[0].yielding = True
    assert yielding([*running, job("x", 2)], "ab") == {}


def test_an_updater_that_stands_aside_is_no_spare():
    jobs = [job("low", 0, holder="a"), job("urgent", 2)]
    assert must_yield("a", jobs, [*workers("a"), *workers("b", aside=["update"])]).id == "urgent"


def test_a_worker_takes_the_units_of_the_highest_priority_first():
    priorities = {"low": -1, "urgent": 5, "usual": 0}
    jobs = [listing_of(started(id=name, priority=number)) for name, number in priorities.items()]
    (sampler,) = workers("a", stages=["generate"])
    order = [choice.job_id for choice in choices(sampler, jobs, lambda job_id, stage: True)]
    assert order == ["urgent", "usual", "low"]


def test_auto_is_vllm_if_a_worker_that_samples_prefers_it():
    updater = workers("a", stages=["update"], default_engine="vllm")
    assert default_engine_of([*updater, *workers("b")]) == "transformers"
    assert default_engine_of([*workers("b"), *workers("c", default_engine="vllm")]) == "vllm"
