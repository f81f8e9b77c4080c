"""Agents that call the policy through OpenAI's own client."""

import json

from tests import oracle
from tests.drivers import Stages
from tests.pipeline.episodes.calls import check_against_calls, record_calls
from tests.pipeline.episodes.rig import ADD, Played, episode_job, in_turn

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
        ],
        "stopped": ask(chat, [user("Hi")], stop="ll", tool_choice="required").message.content,
        "cut": [status_of(chat, max_tokens=2), status_of(chat, **again)],
        "past": [status_of(chat) for _ in range(4)],
    }
"""


def agent_job(folder, model, code, **settings):
    environment = {"agent": "rewards.py:solve"} | settings
    return episode_job(folder, model, HEAD + code, environment=environment, rewards=None)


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
    assert json.loads(first["refused"]) == [401, 400, 400, 400]
    assert first["stopped"] == "He"
    assert json.loads(first["cut"]) == ["length", "length"]
    # The retry was given the turn before it, which leaves two of the four.
    assert json.loads(first["past"]) == ["stop", "stop", "length", 400]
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
