"""How turns are read, how they are joined, and what `rollq check` says of a chat template."""

import json

import pytest
from typer.testing import CliRunner

from rollq.cli import app
from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.episodes.history import Renderer
from rollq.pipeline.episodes.parsing import TurnParser
from rollq.schemas.errors import InputError
from rollq.schemas.job import Job
from tests.drivers import gather
from tests.pipeline.episodes.rig import END, KEEPING, REWRITING, call, episode_job

PARAMETERS = {"a": {"type": "integer"}, "word": {"type": "string"}, "on": {"type": "boolean"}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": PARAMETERS}}}]
TYPED = {"a": 7, "word": "7", "on": True}
AS_XML = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in TYPED.items())
AS_KEYS = "".join(f"<arg_key>{key}</arg_key><arg_value>{TYPED[key]}</arg_value>" for key in TYPED)
IN_BRACKETS = {
    "defaults": {"role": "assistant"},
    "start_anchor": "assistant:",
    "fields": {
        "tool_calls": {
            "open": "[[",
            "close": "]]",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": END, "content": "text"},
    },
}
WRITING_BRACKETS = KEEPING.replace("<tool_call>", "[[").replace("</tool_call>", "]]")


@pytest.fixture(scope="module")
def job():
    fields = {"data": {"train": "none"}, "environment": {"agent": "none:solve"}}
    return Job.model_validate({"model": {"path": "none"}} | fields)


@pytest.fixture
def tokenizer(job, caller):
    return Tokenizer(job, caller)


def read(parser, tokenizer, text, prompt="assistant:", is_cut_off=False):
    ids = tokenizer.ids_of(text + END)
    message, has_invalid_call = parser.parse(prompt, ids, TOOLS, is_cut_off=is_cut_off)
    calls = [one["function"]["arguments"] for one in message.get("tool_calls", [])]
    return message["content"], calls, has_invalid_call


def test_the_common_formats_are_read_and_only_valid_calls_count(job, tokenizer):
    parser = TurnParser(job.environment, tokenizer)
    valid = call("f", **TYPED)
    for text in (
        valid,
        f"<tool_call>\n<function=f>\n{AS_XML}</function>\n</tool_call>",
        f"<tool_call>f\n{AS_KEYS}</tool_call>",
        json.dumps({"name": "f", "parameters": TYPED}),
        f"<tool_call>{json.dumps({'name': 'f', 'arguments': json.dumps(TYPED)})}</tool_call>",
        f"{call('f', a=1)} is one way.</think>{valid}",
    ):
        assert read(parser, tokenizer, text) == ("", [TYPED], False)
    for text in (
        valid.removesuffix("</tool_call>"),
        '<tool_call>{"name": "f", "arguments": [7]}</tool_call>',
        '<tool_call>{"arguments": {}}</tool_call>',
        '<tool_call>{"name": "f", </tool_call>',
    ):
        assert read(parser, tokenizer, text) == (text, [], True)
    assert read(parser, tokenizer, f"<tool_call>oh{valid}") == ("<tool_call>oh", [TYPED], True)
    assert read(parser, tokenizer, '{"name": "Ada"}') == ('{"name": "Ada"}', [], False)
    assert read(parser, tokenizer, valid, is_cut_off=True) == (valid, [], False)
    assert read(parser, tokenizer, valid, prompt="<think>\n") == (valid, [], False)


def test_a_tokenizers_response_template_is_used_and_its_calls_are_checked(job, tokenizer):
    tokenizer._tokenizer.response_template = IN_BRACKETS
    parser = TurnParser(job.environment, tokenizer)
    valid = '[[{"name": "f", "arguments": {"a": 7}}]]'
    assert read(parser, tokenizer, f"So{valid}{valid}") == ("So", [{"a": 7}] * 2, False)
    assert read(parser, tokenizer, call("f")) == (call("f"), [], False)
    for text in (valid[:-2], valid + valid[:-2], "[[7]]", '[[{"name": 1}]]', "[[{]]"):
        assert read(parser, tokenizer, text) == (text, [], True)


@pytest.mark.parametrize(
    ("earlier", "later", "last", "added"),
    [
        # As Qwen's, with a line break after the end of a turn.
        (f"Hi{END}\n", f"Hi{END}\nmore", END, "\nmore"),
        # As GLM's, in which the token that ends a turn opens the next.
        ("Hi", f"Hi{END}more", END, "more"),
        # The turn ended on a stop string.
        (f"Hi{END}\n", f"Hi{END}\nmore", "i", f"{END}\nmore"),
        # As gpt-oss's, which ends an earlier turn with another token.
        (f"Hi{END}", "Hi<|start|>more", END, None),
        (f"So</think>Hi{END}", f"Hi{END}more", END, None),
    ],
)
def test_what_follows_a_turn_is_joined_to_its_last_token(tokenizer, earlier, later, last, added):
    ids = Renderer(tokenizer).continuation(earlier, later, *tokenizer.ids_of(last))
    assert (ids and tokenizer.text_of(ids)) == added


def test_check_shows_an_episode_and_what_the_template_does_to_it(tmp_path, caller):
    code = """
        class Level:
            def reset(self, prompt):
                assert prompt != "bad", "no such level"
                return " Go."

            def step(self, text):
                return "", 1, True
    """
    template = REWRITING.replace("if tools", "if false")
    environment = {"tools": ["rewards.py:add"], "class": "rewards.py:Level"}
    job = episode_job(tmp_path, caller, code, None, environment, data={"chat_template": template})
    shown = CliRunner().invoke(app, ["check", str(job)])
    assert shown.exit_code == 0
    assert "| <|start|>user:bcd Go.<|end|>" in shown.stdout
    assert '+ I will think first.</think><tool_call>{"name": "add"' in shown.stdout
    assert "| <|start|>tool:(the tool's result)<|end|>" in shown.stdout
    assert "the chat template drops the tools" in shown.stdout
    assert "rewrites earlier turns after a tool's result" in shown.stdout
    assert "rewrites earlier turns after a user's turn" in shown.stdout

    job = episode_job(tmp_path, caller, code, [{"prompt": "bad"}], environment)
    shown = CliRunner().invoke(app, ["check", str(job)])
    assert shown.exit_code != 0
    assert "AssertionError: no such level" in shown.stdout
    assert "chat template" not in shown.stdout


def test_a_template_with_which_tools_cannot_work_is_refused(tmp_path, caller):
    def job_with(template, **settings):
        environment = {"tools": ["rewards.py:add"]} | settings
        return episode_job(
            tmp_path, caller, "", None, environment, data={"chat_template": template}
        )

    with pytest.raises(InputError, match="leaves out the results of tools"):
        gather(job_with(KEEPING.replace("in messages", "in messages if message.role != 'tool'")))
    with pytest.raises(InputError, match=r"environment\.response_template: .* cannot be read"):
        gather(job_with(WRITING_BRACKETS))
    inputs = gather(job_with(WRITING_BRACKETS, response_template=IN_BRACKETS))
    assert not inputs.read_findings().notes
