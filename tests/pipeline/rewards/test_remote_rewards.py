"""The `http` and `judge` rewards against scripted servers. tests/vllm has a real one."""

import email.utils
import json
import threading
import time
from types import SimpleNamespace

import pytest

from rollq.pipeline.rewards import endpoint, pace
from rollq.pipeline.rewards.chat_api import ChatApi
from rollq.pipeline.rewards.process import check_keys
from rollq.pipeline.rewards.remote import load_judge, read_verdict
from rollq.schemas.errors import InputError, RewardFailing, ServiceAway
from rollq.schemas.job_file import load_job
from rollq.schemas.sections.data import DataConfig
from rollq.schemas.sections.remote_rewards import JudgeReward
from tests.drivers import train
from tests.pipeline.rewards.scoring import score
from tests.processes.ports import free_port
from tests.processes.scripted_server import completion, scripted_server
from tests.tiny import write_job

KEY = "sk-not-a-real-key"
GOOD = completion("Fine. Score: 8")


def reward(url="http://127.0.0.1", **options):
    return JudgeReward(type="judge", base_url=f"{url}/v1/", model="m", **options)


def judge(url, responses=("a",), **options):
    loaded = load_judge(reward(url, **options), DataConfig(train="t", prompt_column="prompt"))
    data = {"prompt": "Why {response}?", "answer": "007", "rubric": {"tone": "kind"}}
    return loaded.function([{"data": data, "response": response} for response in responses])


@pytest.fixture
def waits(monkeypatch):
    """Lists the endpoint's waits, each of which moves its clock on at once."""
    slept = []

    def sleep(seconds):
        if seconds > 0:
            slept.append(seconds)

    clock = SimpleNamespace(sleep=sleep, monotonic=lambda: sum(slept), time=lambda: 1e9)
    monkeypatch.setattr(endpoint, "time", clock)
    monkeypatch.setattr(pace, "time", clock)
    return slept


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("It says 'Score: 10', but no.\n**Score:** 2.5/10", {}, 0.25),
        ('{"score": 7}', {}, 0.7),
        ("Rating: [[2]]", {"score_pattern": r"\[\[(\d)\]\]", "scale": [1, 5]}, 0.25),
        ("Yes and no. Nothing. So: YES", {"choices": {"yes": 1, "no": -1}}, 1),
        ("B, a fair one", {"choices": {"A": 1, "B": 0}}, 0),
        ("Score: 11", {}, "outside its scale"),
        ("Score: 4/5", {}, "outside its scale"),
        ("Score: 7,5", {}, "is no number"),
        ("Score: 7, I think", {}, 0.7),
        ("<think>Score: 9, or", {}, "no verdict"),
        ("<think>Score: 9</think>Hm.", {}, "no verdict"),
        (None, {}, "no verdict"),
        ("[[x]]", {"score_pattern": r"\[\[(.)\]\]"}, "is no number"),
    ],
)
def test_the_last_verdict_counts_and_the_lack_of_one_is_no_zero(text, options, expected):
    outcome = read_verdict(reward(**options), completion(text))
    assert outcome.details == {"rationale": text or ""}
    if isinstance(expected, str):
        assert outcome.score is None
        assert expected in outcome.error
    else:
        assert (outcome.score, outcome.error) == (expected, None)


@pytest.mark.parametrize(("text", "expected"), [("There is no error so f", None), (" no", 0)])
def test_a_reply_that_was_cut_off_counts_only_if_it_is_just_the_verdict(text, expected):
    reply = {"choices": [{"message": {"content": text}, "finish_reason": "length"}]}
    assert read_verdict(reward(choices={"yes": 1, "no": 0}), reply).score == expected


def test_the_request_has_the_key_and_the_texts_as_they_are(monkeypatch):
    monkeypatch.setenv("JUDGE", KEY)
    options = {"template": "{prompt}|{response}|{answer}|{rubric.tone}", "answer_column": "answer"}
    options |= {"api_key_env": "JUDGE", "system_prompt": "s", "request": {"temperature": None}}
    with scripted_server(lambda body: GOOD) as server:
        assert judge(server.url, ["{answer} {{ 1 }}"], **options)[0].score == 0.8
    (request,) = server.requests
    assert (request.path, request.headers["Authorization"]) == (
        "/v1/chat/completions",
        f"Bearer {KEY}",
    )
    assert request.body == {
        "model": "m",
        "max_tokens": 1024,
        "messages": [
            {"role": "system", "content": "s"},
            {"role": "user", "content": "Why {response}?|{answer} {{ 1 }}|007|kind"},
        ],
    }


def test_as_many_requests_are_open_as_allowed_and_no_more():
    three, room = threading.Barrier(3, timeout=30), threading.Semaphore(3)

    def answer(body):
        if not room.acquire(blocking=False):
            return 400, {}, {}
        three.wait()
        time.sleep(0.05)
        room.release()
        return completion(body["messages"][0]["content"])

    with scripted_server(answer) as server:
        responses = [f"Score: {n}" for n in range(9)]
        outcomes = judge(server.url, responses, concurrency=3, template="{response}")
    assert [outcome.score for outcome in outcomes] == [n / 10 for n in range(9)]


@pytest.mark.parametrize(
    ("replies", "expected_waits", "error"),
    [
        ([(429, {}, {"Retry-After": 7}), GOOD], [7], None),
        (
            [(503, {}, {"Retry-After": email.utils.formatdate(1e9 + 40, usegmt=True)}), GOOD],
            [40],
            None,
        ),
        ([(500, {}, {}), (502, {}, {"Retry-After": "soon"}), GOOD], [0.5, 1], None),
        ([{"error": {"message": "Overloaded", "code": 502}}, GOOD], [0.5], None),
        ([{"choices": [{"finish_reason": "error", "message": {}}]}, GOOD], [0.5], None),
        ([{"error": "no"}] * 3, [0.5, 1], '{"error": "no"}'),
        ([{"error": {"code": 429}}, (429, {}, {}), (429, {}, {}), GOOD], [0.1, 0.2, 0.4], None),
        ([(429, b"Request too large", {})], [], "HTTP 429: Request too large"),
        ([(400, b"max_tokens is too large", {})], [], "HTTP 400: max_tokens is too"),
        ([completion("Score: 8", "content_filter")], [], "content filter"),
        ([completion([{"type": "text", "text": "Score: 8"}, {"type": "thinking"}])], [], None),
        ([(500, b"boom", {})] * 3, [0.5, 1], "HTTP 500: boom"),
        ([(429, {}, {"Retry-After": 9000})], [], "left alone for 9000 s"),
        ([(401, f"bad key {KEY}".encode(), {})], [], "HTTP 401: bad key ***"),
        ([(307, {}, {"Location": "/elsewhere"})], [], "HTTP 307"),
        ([(200, b"<html>", {})], [], "the reply is not JSON"),
        ([{"choices": []}], [], "no chat completion"),
        ([completion("Well", "length")], [], "raise request.max_tokens"),
    ],
)
def test_a_request_is_retried_only_when_and_as_soon_as_that_may_help(
    waits, monkeypatch, replies, expected_waits, error
):
    monkeypatch.setenv("JUDGE", KEY)
    with scripted_server(lambda body: replies[len(server.requests) - 1]) as server:
        (outcome,) = judge(server.url, retries=2, api_key_env="JUDGE")
    assert (waits, len(server.requests)) == (pytest.approx(expected_waits), len(replies))
    if error:
        assert outcome.score is None
        assert error in outcome.error
    else:
        assert outcome.score == 0.8


def test_the_waits_double_up_to_30_seconds_and_a_retry_after_takes_the_place_of_one(waits):
    replies = [(500, {}, {})] * 9
    replies[1] = (503, {}, {"Retry-After": 3})
    with scripted_server(lambda body: replies[len(server.requests) - 1]) as server:
        judge(server.url, retries=8)
    assert waits == [0.5, 3, 2, 4, 8, 16, 30, 30]


def test_a_server_that_ends_on_a_retry_after_is_not_taken_for_down(waits):
    with scripted_server(lambda body: (500, {}, {"Retry-After": 2})) as server:
        judge(server.url, "ab", retries=1, concurrency=1)
    assert waits == [2, 2, 2]
    assert len(server.requests) == 4


def per_minute(now, accepted):
    return sum(at // 60 == now // 60 for at in accepted) < 150


def in_the_last_minute(now, accepted):
    return sum(at > now - 60 for at in accepted) < 150


def evenly(now, accepted):
    return not accepted or now - accepted[-1] >= 0.4


# A limit that allows no burst at all costs about one refusal for each request.
@pytest.mark.parametrize(
    ("has_room", "most_tries"), [(per_minute, 1.5), (in_the_last_minute, 1.5), (evenly, 2.5)]
)
def test_a_judge_slows_to_150_requests_a_minute_and_scores_all(waits, has_room, most_tries):
    accepted = []

    def answer(body):
        waits.append(0.01)  # The time of a reply.
        if not has_room(sum(waits), accepted):
            return 429, {}, {}
        accepted.append(sum(waits))
        return GOOD

    with scripted_server(answer) as server:
        outcomes = judge(server.url, "a" * 320, concurrency=1, retries=0)
    assert [outcome.score for outcome in outcomes] == [0.8] * 320
    # By the made-up clock, on which 320 requests at that rate take 128 s.
    assert sum(waits) < 1.3 * 128
    assert len(server.requests) < most_tries * 320


def test_threads_that_are_refused_together_all_get_their_turn():
    def answer(body):
        return (429, {}, {}) if len(server.requests) <= 4 else GOOD

    with scripted_server(answer) as server:
        outcomes = judge(server.url, "a" * 16, retries=0)
    assert [outcome.score for outcome in outcomes] == [0.8] * 16


def test_a_request_that_alone_is_always_refused_fails_alone(monkeypatch):
    monkeypatch.setattr(endpoint, "MAX_REFUSED_SECONDS", 0.5)
    refused = threading.Event()
    others_were_taken = threading.Event()

    def answer(body):
        if "heavy" in str(body):
            if refused.is_set():
                others_were_taken.wait(60)
            refused.set()
            return 429, {}, {}
        if "third" in str(body):
            others_were_taken.set()
        return refused.wait(60) and GOOD

    with scripted_server(answer) as server:
        outcomes = judge(server.url, ["heavy", "first", "second", "third"], concurrency=2)
    assert [outcome.score for outcome in outcomes] == [None, 0.8, 0.8, 0.8]


def test_a_judge_whose_quota_is_used_up_is_waited_for_and_costs_no_rollout(waits):
    with (
        scripted_server(lambda body: (429, b"insufficient_quota", {})) as server,
        pytest.raises(ServiceAway, match=r"refused every request.*insufficient_quota"),
    ):
        judge(server.url)


@pytest.mark.parametrize(
    "path", ["/d?api-version=1", "/d/?api-version=1", "/d/chat/completions?api-version=1"]
)
def test_a_query_in_the_address_stays_at_its_end(path):
    with scripted_server(lambda body: GOOD) as server:
        ChatApi(JudgeReward(type="judge", base_url=server.url + path, model="m")).complete([])
    assert server.requests[0].path == "/d/chat/completions?api-version=1"


def test_a_model_that_refuses_a_default_is_asked_without_it_from_then_on():
    def answer(body):
        if "max_tokens" in body:
            return 400, b"Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'.", {}
        if "temperature" in body:
            return 400, b"Unsupported value: 'temperature' does not support 0.", {}
        return GOOD

    with scripted_server(answer) as server:
        assert [outcome.score for outcome in judge(server.url, "ab", concurrency=1)] == [0.8] * 2
        assert [request.body.get("max_completion_tokens") for request in server.requests] == [
            None,
            *[1024] * 3,
        ]
        assert [outcome.score for outcome in judge(server.url, "a" * 20)] == [0.8] * 20
        assert "temperature" in judge(server.url, request={"temperature": 0.5})[0].error


def test_a_judge_that_only_times_out_pauses_the_job(tmp_path, model):
    over = threading.Event()
    with scripted_server(lambda body: over.wait(60)) as server:
        keys = {"base_url": server.url, "model": "m", "timeout_seconds": 0.1, "retries": 0}
        with pytest.raises(RewardFailing, match="never answered: ReadTimeout"):
            score(tmp_path, model, "", [{"type": "judge", **keys}], ["a"] * 64)
        over.set()
    assert len(server.requests) <= 16


def test_a_server_that_is_down_is_waited_for_only_once(waits):
    url = f"http://127.0.0.1:{free_port()}"
    outcomes = judge(url, "abc", retries=2, concurrency=1, max_failed_fraction=1)
    assert waits == [0.5, 1]
    assert all(outcome.error.startswith("ConnectError") for outcome in outcomes)


@pytest.mark.parametrize("kind", ["judge", "http"])
def test_a_server_that_is_not_there_is_waited_for_and_costs_no_rollout(tmp_path, model, kind):
    host = f"127.0.0.1:{free_port()}"
    keys = {"url": f"http://{host}"}
    if kind == "judge":
        keys = {"base_url": f"http://{host}", "model": "m"}
    with pytest.raises(ServiceAway, match=rf"'{kind}': its server at {host} is away \(ConnectE"):
        score(tmp_path, model, "", [{"type": kind, "retries": 0, **keys}], ["a", "b"])


def test_a_server_that_is_still_starting_is_waited_for(waits):
    with (
        scripted_server(lambda body: (503, b"Loading model", {})) as server,
        pytest.raises(ServiceAway, match="HTTP 503: Loading model"),
    ):
        judge(server.url, retries=1)
    assert len(server.requests) == 2


def test_a_request_that_hangs_costs_only_its_rollout():
    over = threading.Event()

    def answer(body):
        return GOOD if "hang" not in str(body) or over.wait(60) else {}

    with scripted_server(answer) as server:
        outcomes = judge(server.url, ["hang", "b"], timeout_seconds=1, retries=0)
        over.set()
    assert [(o.score, (o.error or "")[:11]) for o in outcomes] == [(None, "ReadTimeout"), (0.8, "")]


def test_a_job_keeps_the_judges_rationale_and_not_its_key(tmp_path, model, monkeypatch):
    with scripted_server(lambda body: GOOD) as server:
        rewards = [{"type": "judge", "base_url": server.url, "model": ".", "api_key_env": "JUDGE"}]
        job = write_job(tmp_path, model, rewards=rewards, train={"steps": 1})
        with pytest.raises(InputError, match="api_key_env: JUDGE is not set"):
            check_keys(load_job(job))
        monkeypatch.setenv("JUDGE", KEY)
        row = train(job).rollouts()[0]
    assert (row["reward"], json.loads(row["details_judge"])) == (
        0.8,
        {"rationale": "Fine. Score: 8"},
    )
    assert server.requests[0].body["model"] == "."
    assert not [f for f in tmp_path.rglob("*") if f.is_file() and KEY.encode() in f.read_bytes()]


def test_an_endpoint_scores_a_micro_batch_and_its_error_costs_one_rollout(tmp_path, model):
    def answer(body):
        if "bad" in body["completions"]:
            return 422, {"error": "no"}, {}
        pairs = zip(body["completions"], body["data"], strict=True)
        return {"scores": [len(text) * row["n"] if text else None for text, row in pairs]}

    with scripted_server(answer) as server:
        rewards, rows = [{"type": "http", "url": server.url}], [{"prompt": "a", "n": 3}]
        columns, report = score(tmp_path, model, "", rewards, ["ab", "bad", ""], rows)
    assert (columns["reward"], server.requests[0].body["prompts"]) == ([6, None, None], ["a"] * 3)
    failures = report.reward_failures["http"]
    assert failures.count == 1
    assert "HTTP 422" in failures.first_cause
