"""The README's first job, after an install from git on a machine without Redis."""

import pytest

from tests.deploy.new_user import assert_trained_for_two_steps, has_used_workers, new_user


@pytest.mark.deploy
@pytest.mark.timeout(1800)
def test_the_example_trains_beside_files_that_are_named_like_ours(tmp_path):
    with new_user(tmp_path, from_wheel=False, with_redis=False) as run:
        run("rollq", "run", "example:arithmetic", "train.steps=2", "--out", "out")
        run("rollq", "init", "notebook", "copy")
    assert (tmp_path / "copy/sums.ipynb").exists()
    assert_trained_for_two_steps(tmp_path / "out")
    assert not has_used_workers(tmp_path)
