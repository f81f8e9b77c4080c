"""A job that a test can hold up at a known point, in the reward stage of step 3."""

from tests.tiny import REWARDS, python_reward, write_job

GATE = """
import pathlib, time
def gate(completions, trainer_state):
    while trainer_state.global_step == 2 and pathlib.Path("{}").exists():
        time.sleep(0.05)
    return [0] * len(completions)
"""


def write_gated_job(folder, model, **sections):
    """Writes a job that waits for as long as there is a file `gate` beside it."""
    rewards = [python_reward("share_of_a"), python_reward("gate")]
    code = REWARDS + GATE.format(folder / "gate")
    return write_job(folder, model, code=code, rewards=rewards, **sections)


def close_gate(job_file):
    job_file.with_name("gate").touch()


def open_gate(job_file):
    job_file.with_name("gate").unlink()
