"""Agents that call the policy through OpenAI's own client."""

import json

import pytest

from rollq.pipeline.models.tokens import distinct_inputs, tokens_of
from tests import oracle
from tests.drivers import Stages
from tests.pipeline.episodes.calls import check_against_calls, check_gradient, record_calls
from tests.pipeline.episodes.rig import ADD, Played, episode_job, in_turn, make_caller

HEAD = """
import json, openai

SCHEMAS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]

def connect(base_url, api_key):
    return openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions

def ask(chat, messages, **options):
    return chat.create(model="gpt-5", messages=messages, temperature=2, **options).choices[0]

def user(text):
    return {"role": "user", "content": text}

def result_of(call):
    total = sum(json.loads(call.function.arguments).values())
    return {"role": "tool", "tool_call_id": call.id, "content": str(total)}

def results_for(message):
    return [result_of(call) for call in message.tool_calls or []]
"""

LOOP = """
def solve(row, base_url, api_key):
    chat = connect(base_url, api_key)
    messages = [user(row["prompt"])]
    while True:
        message = ask(chat, messages, tools=SCHEMAS).message
        if not message.tool_calls:
            return len(messages)
        messages += [message, *results_for(message)]
"""

STREAMING = """
async def solve(row, base_url, api_key):
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
    model = (await client.models.list()).data[0].id
    messages = [user([{"type": "text", "text": row["prompt"]}])]
    while True:
        options = {"model": model, "tools": SCHEMAS, "stream_options": {"include_usage": True}}
        async with client.chat.completions.stream(messages=messages, **options) as stream:
            completion = await stream.get_final_completion()
        message = completion.choices[0].message
        if not message.tool_calls:
            return {"score": len(messages), "tokens": completion.usage.completion_tokens}
        messages += [message.model_dump(), *results_for(message)]
"""

# A retry, a continuation of the first try, and a summary in place of the history.
BRANCHING = """
def solve(row, base_url, api_key):
    chat = connect(base_url, api_key)
    start = [user(row["prompt"])]
    first = ask(chat, start).message
    ask(chat, start)
    longer = [*start, first, user("go on")]
    ask(chat, longer)
    ask(chat, [*longer[:2], user("or else")])
    return len(ask(chat, [user("In short: " + first.content)]).message.content)
"""

PROBING = """
def status_of(chat, messages=[user("Hi")], **options):
    try:
        return ask(chat, messages, **options).finish_reason
    except openai.APIStatusError as error:
        return error.status_code

def solve(row, base_url, api_key):
    chat = connect(base_url, api_key)
    image = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    again = {"extra_headers": {"x-stainless-retry-count": "1"}, "max_tokens": 2}
    return {
        "score": 0,
        "key": api_key,
        "host": base_url.split(":")[1],
        "refused": [
            status_of(connect(base_url, "other")),
            status_of(chat, n=2),
            status_of(chat, [user(image)]),
            status_of(chat, [{"content": "Hi"}]),
            status_of(chat, [user("Hi") | {"name": 7}]),
        ],
        "stopped": ask(chat, [user("Hi")], stop="ll", tool_choice="required").message.content,
        "cut": [status_of(chat, max_tokens=2), status_of(chat, **again)],
        "past": [status_of(chat) for _ in range(103)],
    }
"""


# What it does depends on its row.
MOODY = """
import contextlib

def solve(row, base_url, api_key):
    chat = connect(base_url, api_key)
    return globals()[row["prompt"]](lambda *said, **options: ask(chat, said, **options).message)

def bounded(say):
    for _ in range(30):
        say(user("Again"))
    return 0.5

def fragile(say):
    while True:
        say(user("Again")).content[0]

def stubborn(say):
    while True:
        with contextlib.suppress(Exception):
            say(user("Again"))

def answering(say):
    return say(user("Hi")).content

def stopping(say):
    messages = [user("Hi")]
    for _ in range(3):
        messages += [say(*messages, stop="llo"), user("More")]
    return 1

def reading(say):
    say(user("What shall I read?"))
    return len(say(user("x" * 300)).content)
"""

# No two of its calls have a prefix in common. Each group has another number of them.
SLIDING = """
def solve(row, base_url, api_key):
    chat = connect(base_url, api_key)
    calls = range(len(row["prompt"]))
    turns = [ask(chat, [user(f"{call} {'x' * 400}")], max_tokens=4) for call in calls]
    return sum(len(turn.message.content) for turn in turns)
"""
SLIDING_ROWS = [{"prompt": "a" * 5}, {"prompt": "b"}]


def agent_job(folder, model, code, rows=None, **settings):
    environment = {"agent": "rewards.py:solve"} | settings
    return episode_job(folder, model, HEAD + code, rows, environment, rewards=None)


def test_an_agents_episode_has_the_tokens_of_the_same_tools_run_by_rollq(tmp_path, caller):
    script = in_turn("So</think>" + ADD + ADD, "And " + ADD, "Done")
    own = Played(episode_job(tmp_path / "own", caller), script)
    plain = Played(agent_job(tmp_path / "plain", caller, LOOP), script)
    streamed = Played(agent_job(tmp_path / "streamed", caller, STREAMING), script)
    columns = ["prompt_ids", "response_ids", "action_mask", "later_segments", "turns", "response"]

    for played in (plain, streamed):
        assert played.batch.select(columns).equals(own.batch.select(columns))
        assert played.said("tool") == ["3"] * 3
        assert played.first["reward"] == 6
    assert json.loads(streamed.first["details_environment"]) == {"tokens": 5}


def test_each_call_of_an_agent_that_branches_is_trained_once(tmp_path, caller):
    stages = Stages(agent_job(tmp_path, caller, BRANCHING, max_turns=5), "train.prompts_per_step=1")
    calls = record_calls(stages)
    with stages.job_stages:
        batch = stages.logprob(stages.reward(stages.generate()))
    check_against_calls(batch, calls, oracle.load(caller), tolerance=1e-4)
    assert batch["turns"].to_pylist() == [5] * 4
    for (prompt, response), _, *continuations, _ in calls.values():
        assert all(
            later[: len(prompt + response)] == prompt + response for later, _ in continuations
        )


def test_the_server_refuses_what_it_cannot_do_and_ends_the_episode_at_its_limit(tmp_path, caller):
    played = Played(agent_job(tmp_path, caller, PROBING), in_turn("Hello"))
    first, second = (json.loads(one["details_environment"]) for one in played.rollouts)

    assert first["key"] != second["key"]
    assert first["host"] == "//127.0.0.1"
    assert json.loads(first["refused"]) == [401, 400, 400, 400, 400]
    assert first["stopped"] == "He"
    assert json.loads(first["cut"]) == ["length", "length"]
    # The retry was given the turn before it, which leaves two of the four.
    assert json.loads(first["past"]) == ["stop", "stop", *["length"] * 100, 400]
    assert played.first["episode"]["ending"] == "max_turns"
    assert "`tool_choice`, which has no effect" in played.report.warnings["agent_tool_choice"]


def test_an_agent_that_crashes_or_never_calls_is_unscored(tmp_path, caller):
    code = """
def solve(row, base_url, api_key):
    if row["prompt"] == "idle":
        return 1.0
    ask(connect(base_url, api_key), [user("Hi")])
    return 1 / 0
"""
    rows = [{"prompt": "idle"}, {"prompt": "busy"}]
    job = episode_job(
        tmp_path, caller, HEAD + code, rows, {"agent": "rewards.py:solve"}, data={"shuffle": False}
    )
    played = Played(job, in_turn("Hello"), "train.prompts_per_step=2")
    idle, _, busy, _ = (rollout["episode"]["error"] for rollout in played.rollouts)
    assert played.batch["reward"].null_count == 4
    assert "Have the agent call base_url" in idle
    assert busy.startswith("ZeroDivisionError: division by zero (rewards.py, line")


def test_ordinary_agents_finish_at_a_limit_stop_early_and_start_afresh(tmp_path, caller):
    moods = ["bounded", "fragile", "stubborn", "answering", "stopping", "reading"]
    job = agent_job(tmp_path, caller, MOODY, [{"prompt": mood} for mood in moods])
    played = Played(job, in_turn("Hello"), "train.prompts_per_step=6", "data.shuffle=false")
    firsts = played.rollouts[::2]
    stopping = firsts[4]
    turns = [one["content"] for one in stopping["messages"] if one["role"] == "assistant"]

    assert [one["reward"] for one in firsts] == [0.5, None, None, None, 1, len("Hello")]
    assert [one["episode"]["ending"] for one in firsts] == ["max_turns"] * 3 + ["answered"] * 3
    assert "when it reached environment.max_turns" in played.report.warnings["agent_unfinished"]
    assert "returns a str" in played.report.warnings["agent_returned"]
    assert turns == ["He"] * 3
    last_prompt = played.tokenizer.text_of(stopping["later_segments"][-1]["prompt_ids"])
    assert (last_prompt.count("assistant:He<|end|>"), last_prompt.count("llo")) == (2, 0)


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_an_episode_of_unrelated_calls_runs_in_parts(tmp_path, caller, model_type):
    folder = caller if model_type == "llama" else make_caller(tmp_path / "model", model_type)
    stages = Stages(agent_job(tmp_path, folder, SLIDING, SLIDING_ROWS, max_turns=5))
    calls = record_calls(stages)
    with stages.job_stages:
        batch = stages.reward(stages.generate())
    policy = stages.job_stages.training().passes.policy
    score_at_once = policy.score_at_once
    at_once = []

    def count_and_score(part, *arguments):
        at_once.append(distinct_inputs(part))
        return score_at_once(part, *arguments)

    policy.score_at_once = count_and_score
    model = oracle.load(folder)
    check_against_calls(check_gradient(stages, batch, calls, model), calls, model, tolerance=1e-4)
    assert max(at_once) <= 1024 < max(distinct_inputs([one]) for one in tokens_of(batch)) / 2
