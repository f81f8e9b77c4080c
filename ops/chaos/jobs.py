"""The jobs of a chaos run, which grow whenever they near their end."""

import contextlib
import sys
from pathlib import Path

from rollq.workers.faults import Outage
from rollq.workers.plan.state import JobState
from tests.processes.pool import Pool
from tests.processes.services import wait_until
from tests.tiny import make_model, write_job

ALGORITHMS = {"grpo": {"beta": 0.05}, "ppo": {"type": "ppo", "target_kl": 1.0, "kl_horizon": 500}}
# With one update a step, GRPO has the fused plan. PPO has the separate one.
MINIBATCHES = {"grpo": 1, "ppo": 2}
# A job is kept at least this far from its end, so that every fault meets it running.
SPARE_STEPS = 6
SECTIONS = {
    "generate": {"rollouts_per_prompt": 8, "max_new_tokens": 24, "prompts_per_batch": 3},
    "train": {"steps": SPARE_STEPS, "prompts_per_step": 8, "learning_rate": 1e-3},
    "data": {"eval": "train.jsonl"},
    "eval": {"every": 1 + SPARE_STEPS},
    "checkpoint": {"every": 5},
    # Kills come faster here than units finish.
    "unit": {"attempts": 50},
}


class Jobs:
    """A GRPO and a PPO job in a pool."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.model = make_model(pool.folder / "model")
        # By job id.
        self.files: dict[str, Path] = {}
        for name, algorithm in ALGORITHMS.items():
            folder = pool.folder / name
            sections = SECTIONS | {"train": SECTIONS["train"] | {"minibatches": MINIBATCHES[name]}}
            file = write_job(folder, self.model, name=name, algorithm=algorithm, **sections)
            self.files[pool.client.submit(file)] = file

    def states(self) -> list[JobState]:
        return [self._pool.ledger.read(job_id) for job_id in self.files]

    def keep_running(self) -> None:
        """Extends a job that nears its end, and exits if one has stopped for any other reason."""
        for state in self.states():
            if not state.is_active and state.state != "succeeded":
                sys.exit(f"{state.id} is {state.state}: {state.error}")
            if state.steps - state.step < SPARE_STEPS:
                with contextlib.suppress(Outage):  # The first command after Redis came back.
                    self._pool.client.resume(state.id, state.steps + 2 * SPARE_STEPS)

    def run_until(self, condition):
        """Keeps the jobs running until `condition` returns something true, and returns that."""
        return wait_until(lambda: self.keep_running() or condition(), 300)

    def advance(self) -> None:
        """Waits until each job has done another step."""
        before = {state.id: state.step for state in self.states()}
        self.run_until(lambda: all(state.step > before[state.id] for state in self.states()))
