"""A prefix of an id stands for the one job that has it."""

import pytest

from rollq import InputError
from tests.processes.forking import forked_rollq


def test_every_method_takes_a_prefix(queue, tmp_path):
    client = queue.client
    job_id = queue.add_copy("waiting-0123abcd", state="queued")
    assert client.set_priority("w", 5).priority == 5
    assert client.pause("wait").state == "paused"
    assert client.resume("waiting-", steps=9).steps == 9
    assert client.cancel("waiting-01").state == "cancelled"
    assert client.wait("w").id == job_id
    assert client.logs("w") == client.logs(job_id)
    assert client.rollouts("w") == client.rollouts(job_id)
    assert client.size("w") == client.size(job_id)
    assert client.export("w", tmp_path / "out") == 3
    branch = client.submit(overrides=["train.steps=4"], branch_from="w@3", trials=False)
    assert client.status(branch).parent == f"{job_id}@3"
    chained = client.submit(queue.job_file, ["model=job:w@3"], trials=False)
    assert client.status(chained).source_job == job_id


def test_an_exact_id_wins_and_an_ambiguous_prefix_lists_its_matches(queue):
    for job_id in ("ab", "ab-1", "ab-2"):
        queue.add_copy(job_id)
    assert queue.client.status("ab").id == "ab"
    with pytest.raises(InputError, match=r"'ab-' could be ab-1, ab-2\. Write more"):
        queue.client.status("ab-")
    for nothing in ("", "b", "../jobs"):
        with pytest.raises(InputError, match="there is no job"):
            queue.client.status(nothing)
    with pytest.raises(InputError, match=r"but got JobStatus.* Pass its `id`"):
        queue.client.status(queue.client.status("ab"))


def test_removing_a_job_twice_never_removes_another(queue):
    first = queue.add_copy("run-0123abcd")
    others = {queue.add_copy(job_id) for job_id in ("run-0123abcd-89abcdef", "gone-for-good")}
    assert queue.client.remove(first) == first
    with pytest.raises(InputError, match="there is no job"):
        queue.client.remove(first)
    for too_short in ("run", "run-0123abcd-89a", "gone-for-goo"):
        with pytest.raises(InputError, match="too short to delete"):
            queue.client.remove(too_short)
    assert queue.stored_ids() == {queue.id, *others}
    assert "Removed run-0123abcd-89abcdef." in forked_rollq("rm", "run-0123abcd-89ab").stderr
