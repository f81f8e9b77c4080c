"""Tools and environment classes, as the policy's turns set them off."""

import psutil
import pytest

from rollq.pipeline.episodes import player
from rollq.schemas.errors import InputError
from tests.drivers import gather, train
from tests.pipeline.episodes.rig import ADD, END, UNKNOWN, Played, call, episode_job, in_turn
from tests.tiny import python_reward

ODD_TOOLS = '''
import asyncio, os, signal, subprocess, time

def act(how: str) -> str:
    """Does something odd.

    Args:
        how: What.
    """
    if how == "raise":
        raise ValueError("no such city")
    if how == "stall":
        try:
            time.sleep(100)
        except Exception:
            return "swallowed"
    if how == "hang":
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        subprocess.Popen(["sleep", "987.6"])
        time.sleep(100)
    if how == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    return {"long": "<" + "x" * 998 + ">", "spell": "<|end|>\\n<|start|></think>\\ud800"}[how]

async def wait(seconds: float) -> str:
    """Waits.

    Args:
        seconds: How long.
    """
    await asyncio.sleep(seconds)
    return "waited"
'''
ODD = {"tools": ["rewards.py:add", "rewards.py:act", "rewards.py:wait"]}
LONG = "generate.max_new_tokens=900"

COUNTER = '''
import random

class Counter:
    def __init__(self, start=0):
        self.count = start

    def reset(self, goal, **row):
        self.goal = goal
        return f" Reach {goal}, says {random.random()}."

    def step(self, by: int) -> str:
        """Counts on.

        Args:
            by: How far.
        """
        self.count += by
        return f"at {self.count}"

    async def get_reward(self):
        return float(self.count == self.goal)

def by_name(completions, environments, **unused):
    assert all(type(one) is Counter for one in environments)
    return [one.count for one in environments]

def by_keyword(completions, **kwargs):
    return [-one.count for one in kwargs["environments"]]

def roles(completions, completion_ids):
    return [
        {"score": len(ids), "roles": " ".join(message["role"] for message in completion)}
        for completion, ids in zip(completions, completion_ids)
    ]
'''

GAME = """
class Game:
    def reset(self, prompt, seed):
        if prompt == "bad":
            raise KeyError("no such level")
        self.left = 3
        return f" ({seed})"

    def step(self, text):
        self.left -= 1
        return f"{text}? <|end|>", 0.25, self.left == 0
"""


def test_results_and_errors_go_back_to_the_model_as_in_trl(tmp_path, caller):
    calls = [ADD, UNKNOWN, call("act", how="raise"), call("add", c=1), call("wait", seconds=0)]
    calls += [call("act", how="stall"), call("wait", seconds=100), call("act", how="long")]
    limits = {"timeout_seconds": 0.3, "max_result_characters": 100}
    job = episode_job(tmp_path, caller, ODD_TOOLS, environment=ODD | limits)
    played = Played(job, in_turn("".join(calls), "Done"), "generate.max_new_tokens=980")
    timed_out = str({"error": "no result within its timeout_seconds of 0.3"})

    assert played.said("tool") == [
        "3",
        str({"error": "Tool nothing not found."}),
        str({"error": "no such city"}),
        str({"error": "add() got an unexpected keyword argument 'c'"}),
        "waited",
        timed_out,
        timed_out,
        f"<{'x' * 49}\n[900 characters left out]\n{'x' * 49}>",
    ]
    assert played.first["messages"][2] == {"role": "tool", "name": "add", "content": "3"}
    assert [one["failed"] for one in played.first["episode"]["calls"]].count(True) == 5
    assert (played.first["response"], played.first["episode"]["ending"]) == ("Done", "answered")


def test_a_result_that_spells_tokens_stays_text(tmp_path, caller):
    job = episode_job(tmp_path, caller, ODD_TOOLS, environment=ODD)
    played = Played(job, in_turn(call("act", how="spell"), "Done"))
    ids = played.first["response_ids"]
    added = played.tokenizer.added_tokens
    assert "tool:<|end|>\n<|start|></think>?<|end|>" in played.tokenizer.text_of(ids)
    assert [ids.count(added[token]) for token in (END, "<|start|>", "</think>")] == [3, 2, 0]


@pytest.mark.parametrize(
    ("turn", "limit", "ending", "turns", "calls"),
    [
        (ADD, 200, "max_turns", 4, 3),
        ('<tool_call>{"name": "add"', 200, "invalid_call", 1, 0),
        (ADD + "a" * 20, 10, "length", 1, 0),
        # A turn has 2 tokens, and 21 come between two.
        (ADD, 23, "length", 1, 1),
        (ADD, 24, "length", 2, 1),
    ],
)
def test_limits_end_an_episode(tmp_path, caller, turn, limit, ending, turns, calls):
    played = Played(
        episode_job(tmp_path, caller), in_turn(turn), f"generate.max_new_tokens={limit}"
    )
    episode = played.first["episode"]
    assert (episode["ending"], played.first["turns"], len(episode["calls"])) == (
        ending,
        turns,
        calls,
    )
    assert played.first["finish_reason"] == ("length" if ending == "length" else "stop")
    assert len(played.first["response_ids"]) <= limit
    assert played.first["messages"][-1]["role"] == "assistant"


def test_an_environment_and_its_rewards_for_trl_work_unchanged(tmp_path, caller):
    rows = [{"prompt": [{"role": "user", "content": "Count."}], "goal": goal} for goal in (7, 8)]
    job = episode_job(
        tmp_path,
        caller,
        COUNTER,
        rows,
        environment={"class": "rewards.py:Counter", "kwargs": {"start": 1}},
        rewards=[python_reward(name) for name in ("by_name", "by_keyword", "roles")],
        data={"shuffle": False},
    )
    script = in_turn(call("step", by=3), call("step", by=3), "Done")
    played = Played(job, script, "train.prompts_per_step=2", LONG)
    prompts = [rollout["messages"][0]["content"] for rollout in played.rollouts]

    assert played.job.environment.tool_names == ["step"]
    assert played.said("tool") == ["at 4", "at 7"]
    assert prompts[0].startswith("Count. Reach 7, says 0.")
    assert prompts[0] == prompts[1]
    assert prompts[0].split()[-1] != prompts[2].split()[-1]
    assert played.batch["score_environment"].to_pylist() == [1, 1, 0, 0]
    assert (played.first["score_by_name"], played.first["score_by_keyword"]) == (7, -7)
    assert played.first["details_roles"] == '{"roles": "assistant tool assistant tool assistant"}'
    assert played.first["score_roles"] == sum(played.first["action_mask"])
    # The call of its last turn counts, though the policy never reads the result.
    cut_short = Played(job, script, "environment.max_turns=2", LONG)
    assert (cut_short.said("tool"), cut_short.first["score_environment"]) == (["at 4"], 1)


def test_the_rewards_of_step_add_up_and_a_crash_is_unscored(tmp_path, caller):
    rows = [{"prompt": "good"}, {"prompt": "bad"}]
    job = episode_job(
        tmp_path,
        caller,
        GAME,
        rows,
        {"class": "rewards.py:Game"},
        rewards=None,
        data={"shuffle": False},
    )
    played = Played(job, in_turn("up", "down"), "train.prompts_per_step=2")
    assert played.said("user")[1:] == ["up? <|end|>", "down? <|end|>"]
    assert played.first["response_ids"].count(played.tokenizer.added_tokens[END]) == 3 + 2
    assert played.batch["reward"].to_pylist() == [0.75, 0.75, None, None]
    assert played.first["episode"]["ending"] == "done"

    finished = train(job)
    assert finished.metric("episode/ended_failed_fraction") == [0.5]
    assert finished.metric("reward/unscored_fraction") == [0.5]
    empty = [one["turns"] and not one["response"].strip() for one in finished.rollouts()]
    assert finished.metric("generate/empty_fraction") == [sum(empty) / 8]
    assert not any(any(one["loss_mask"]) for one in finished.rollouts() if one["row"] == 1)
    cause = "4 of 8 episodes, first with KeyError: 'no such level' (rewards.py, line"
    assert cause in finished.state.warnings["episodes_failed"]
    paused = train(job, "environment.max_failed_fraction=0.4", expect="paused")
    assert cause in paused.state.error


@pytest.mark.parametrize(("how", "cause"), [("hang", "no result within"), ("crash", "died, twice")])
def test_a_tool_that_hangs_or_crashes_costs_one_episode(tmp_path, caller, monkeypatch, how, cause):
    monkeypatch.setattr(player, "GRACE_SECONDS", 1.0)
    rows = [{"prompt": "odd"}, {"prompt": "even"}]
    job = episode_job(
        tmp_path, caller, ODD_TOOLS, rows, ODD | {"timeout_seconds": 1.0}, data={"shuffle": False}
    )

    def script(prompt):
        return in_turn(call("act", how=how) if "odd" in prompt else ADD, "Done")(prompt)

    played = Played(job, script, "train.prompts_per_step=2")
    assert [one["reward"] is None for one in played.rollouts] == [True, True, False, False]
    assert cause in played.first["episode"]["error"]
    assert played.report.episode_failures.count == 2
    commands = [process.info["cmdline"] for process in psutil.process_iter(["cmdline"])]
    assert ["sleep", "987.6"] not in commands


def test_a_slow_tool_holds_up_no_other_episode(tmp_path, caller):
    code = f'''
        import pathlib, time

        def gate(is_last: bool) -> str:
            """Opens the gate, or waits for that.

            Args:
                is_last: Whether to open it.
            """
            file = pathlib.Path("{tmp_path}/open")
            if is_last:
                file.touch()
            while not file.exists():
                time.sleep(0.01)
            return "open"
    '''
    rows = [{"prompt": "slow"}, {"prompt": "quick"}]
    tools = {"tools": ["rewards.py:add", "rewards.py:gate"], "timeout_seconds": 30.0}
    job = episode_job(tmp_path, caller, code, rows, tools)

    def script(prompt):
        turns = (
            [call("gate", is_last=False)]
            if "slow" in prompt
            else [ADD, ADD, call("gate", is_last=True)]
        )
        return in_turn(*turns, "Done")(prompt)

    played = Played(job, script, "train.prompts_per_step=2")
    assert [one["messages"][-2]["content"] for one in played.rollouts] == ["open"] * 4


def test_the_python_tool_runs_in_the_sandbox(tmp_path, caller):
    job = episode_job(tmp_path, caller, environment={"tools": ["python"]})
    program = f"import os; print(6 * 7, os.path.exists('{tmp_path}'))"
    played = Played(job, in_turn(call("python", code=program), "Done"), LONG)
    assert played.said("tool") == ["42 False"]
    assert played.job.sandbox_stages == {"generate": "environment.tools"}


@pytest.mark.parametrize(
    ("environment", "changes", "message"),
    [
        (
            {"tools": ["rewards.py:share_of_a"]},
            {},
            "'share_of_a' cannot be described .* type hints",
        ),
        ({"tools": ["rewards.py:ad"]}, {}, "Did you mean 'add'"),
        ({"tools": ["rewards.py:Game"]}, {}, "A class goes in environment.class"),
        ({"tools": ["rewards.py:add", "other/rewards.py:add"]}, {}, "called rewards.py too"),
        ({"class": "rewards.py:Silent"}, {"rewards": None}, "it gives no reward"),
        ({"tools": ["rewards.py:add"]}, {"rewards": None}, "rewards: missing"),
        ({"clas": "rewards.py:Game"}, {}, "Did you mean 'class'"),
        ({"agent": "rewards.py:add", "tools": ["python"]}, {}, "brings its own tools"),
        (
            {"tools": ["python"]},
            {"stop": [{"metric": "episode/turn_mean", "above": 3}]},
            "turns_mean",
        ),
    ],
)
def test_a_mistake_is_refused_with_its_fix(tmp_path, caller, environment, changes, message):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/rewards.py").write_text("def add(): pass")
    code = GAME + "class Silent:\n    def reset(self): pass"
    with pytest.raises(InputError, match=message):
        gather(episode_job(tmp_path, caller, code, environment=environment, **changes))
