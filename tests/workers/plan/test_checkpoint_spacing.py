"""When checkpoints fall due, on a made-up clock."""

import pytest

from rollq.schemas.report import Report
from rollq.schemas.sections.recovery import CheckpointConfig
from rollq.workers.plan import claiming, control
from rollq.workers.plan.planner import ready_units
from tests.workers.plan.states import commit, started

# As the first release stored a job that left the section out.
STORED = '{"every": null, "minutes": 10.0, "keep_every": null}'


def checkpointed_steps(config, writing_minutes, catching_up_minutes=0):
    """Runs 100 steps of a minute each, and returns those before the last that got a checkpoint."""
    state = started(steps=100, checkpoint=config)
    now = 0
    steps = []
    while state.step < 100:
        unit = ready_units(state)[0]
        report = Report(seconds=60 if (unit.stage, unit.kind) == ("update", "train") else 0)
        if unit.kind == "checkpoint":
            steps.append(unit.step)
            minutes = writing_minutes + catching_up_minutes
            report = Report(seconds=60 * minutes, load_seconds=60 * catching_up_minutes)
        assert control.keep_optimiser(state, now, "w")
        assert claiming.claim(state, now, unit, "w", unit.key)
        now += report.seconds
        assert commit(state, now, unit, unit.key, report)
    return steps


@pytest.mark.parametrize(
    ("config", "writing_minutes", "expected"),
    [
        pytest.param(CheckpointConfig(), 0.1, range(10, 100, 10), id="cheap"),
        # 2 minutes in every 40.
        pytest.param(CheckpointConfig(), 2, [10, 48, 86], id="costly"),
        pytest.param(CheckpointConfig(keep_every=30), 2, [10, 30, 60, 90], id="kept"),
        pytest.param(CheckpointConfig(minutes=5), 2, range(5, 100, 5), id="minutes"),
        pytest.param(CheckpointConfig(every=20), 2, range(20, 100, 20), id="every"),
        pytest.param(
            CheckpointConfig.model_validate_json(STORED), 2, range(10, 100, 10), id="stored"
        ),
    ],
)
def test_checkpoints_take_a_twentieth_of_the_time_unless_the_job_says_when(
    config, writing_minutes, expected
):
    assert checkpointed_steps(config, writing_minutes) == list(expected)


def test_a_replay_before_a_checkpoint_does_not_put_the_next_one_off():
    assert checkpointed_steps(CheckpointConfig(), 2, catching_up_minutes=60) == [10, 48, 86]
