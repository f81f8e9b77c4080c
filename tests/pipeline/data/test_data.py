"""The order of a job's rows, and how a prompt becomes token ids."""

import pytest

from rollq.pipeline.data.conversation import Conversation
from rollq.pipeline.data.dataset import Dataset, write_dataset
from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.schemas.errors import InputError
from rollq.schemas.job_file import load_job
from tests.drivers import Stages, gather, train
from tests.tiny import BOS, CHAT_TEMPLATE, END, EOS, THINK, ids, make_model, write_job

USER = {"role": "user", "content": "c"}
ASSISTANT = {"role": "assistant", "content": "h"}


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("chat"), chat_template=CHAT_TEMPLATE)


def job_without_code(tmp_path, model, rows=None, **data):
    """Writes a job with a built-in reward, so that checking it starts no child process."""
    return write_job(tmp_path, model, rows, rewards=[{"type": "length"}], data=data)


def tokenizer_for(tmp_path, model, **data):
    return Tokenizer(load_job(write_job(tmp_path, model, data=data)), model)


def test_a_chat_prompt_has_exactly_one_bos(tmp_path, chat_model):
    expected = [BOS, *ids("1", ":", "c"), EOS, *ids("2", ":")]
    tokenizer = tokenizer_for(tmp_path, chat_model)
    assert (
        tokenizer.encode(Conversation("c"))
        == tokenizer.encode(Conversation([USER]))
        == (expected, False)
    )


def test_a_plain_prompt_is_continued_as_it_is(tmp_path, model, chat_model):
    assert tokenizer_for(tmp_path, model).encode(Conversation("c"))[0] == [BOS, *ids("c")]
    assert tokenizer_for(tmp_path, chat_model, prompt_format="plain").encode(Conversation("c"))[
        0
    ] == [
        BOS,
        *ids("c"),
    ]


def test_a_system_prompt_goes_before_prompts_that_have_none(tmp_path, chat_model):
    tokenizer = tokenizer_for(tmp_path, chat_model, system_prompt="e")
    assert tokenizer.encode(Conversation("c"))[0][1:4] == ids("0", ":", "e")
    assert tokenizer.encode(Conversation([{"role": "system", "content": "f"}, USER]))[0][
        1:4
    ] == ids("0", ":", "f")


def test_messages_without_a_chat_template_are_refused(tmp_path, model):
    with pytest.raises(InputError, match="This model has none"):
        gather(job_without_code(tmp_path, model, [{"prompt": [USER]}]))


def test_a_closing_assistant_turn_never_reaches_the_prompt(tmp_path, chat_model):
    code = "def share_of_a(prompts, **unused): return [len(prompt) for prompt in prompts]"
    job = write_job(tmp_path, chat_model, [{"prompt": [USER, ASSISTANT]}], code)
    row = train(job, "train.steps=1").rollouts()[0]
    assert row["prompt_ids"] == [BOS, *ids("1", ":", "c"), EOS, *ids("2", ":")]
    assert (row["prompt"], row["reward"]) == ("user: c", 1)


def test_a_long_prompt_loses_its_start_once_and_is_counted(tmp_path, model):
    rows = [{"prompt": "cdefgh"}, {"prompt": "cde"}]
    finished = train(job_without_code(tmp_path, model, rows, max_prompt_tokens=4), "train.steps=1")
    prompts = {row["prompt"]: row["prompt_ids"] for row in finished.rollouts()}
    assert prompts == {"cdefgh": [BOS, *ids(*"fgh")], "cde": [BOS, *ids(*"cde")]}
    assert finished.metric("generate/prompt_truncated_fraction") == [0.5]
    assert "train.jsonl, line 1: the prompt was cut" in finished.state.warnings["prompt_truncated"]


def test_by_default_a_prompt_leaves_room_for_the_response(tmp_path, model):
    prompt_ids, truncated = tokenizer_for(tmp_path, model).encode(Conversation("c" * 200))
    assert (len(prompt_ids), truncated) == (128 - 8, True)


def test_rewards_see_special_tokens_but_not_the_eos(tmp_path, model):
    response = [THINK, *ids("a", " ", ":"), END, EOS]
    assert tokenizer_for(tmp_path, model).decode(response) == "<think>a :<end>"


def test_a_long_prompt_may_lose_its_middle_instead(tmp_path, model):
    tokenizer = tokenizer_for(tmp_path, model, max_prompt_tokens=4, overlong_prompts="cut_middle")
    assert tokenizer.encode(Conversation("cdefgh")) == ([BOS, *ids(*"cgh")], True)


def test_long_prompts_are_dropped_or_refused_by_their_tokens_and_not_their_bytes(tmp_path, model):
    rows = [{"prompt": prompt} for prompt in ("cd", "cdef", "ababab", "cdefg")]
    job = job_without_code(tmp_path, model, rows, max_prompt_tokens=4)
    finished = train(job, "train.steps=1", "data.overlong_prompts=drop")
    assert {(row["row"], row["prompt"]) for row in finished.rollouts()} == {
        (0, "cd"),
        (2, "ababab"),
    }
    assert finished.state.warnings["dropped_train"] == (
        "data.train: 2 of 4 prompts are over 4 tokens and were dropped, the first at "
        "train.jsonl, line 2."
    )
    with pytest.raises(InputError, match="line 2: the prompt is over 4 tokens"):
        gather(job, "data.overlong_prompts=refuse")


def test_a_chat_template_of_ones_own_gets_its_variables_and_never_runs_the_data(tmp_path, model):
    template = "{{ messages[0].content }}{{ '3' if loud else '0' }}"
    (tmp_path / "own.jinja").write_text(template)
    data = {"chat_template": "own.jinja", "chat_template_kwargs": {"loud": True}}
    inputs = gather(job_without_code(tmp_path, model, **data))
    assert inputs.job.data.chat_template == template
    assert Tokenizer(inputs.job, model).render(Conversation("{{ 1 + 1 }}")) == "{{ 1 + 1 }}3"


def test_a_chat_template_cannot_leave_its_sandbox(tmp_path, model):
    data = {"chat_template": "{{ messages.__class__.__mro__ }}"}
    with pytest.raises(InputError, match=r"the chat template refuses a prompt: .* unsafe"):
        gather(job_without_code(tmp_path, model, **data))


def test_a_late_row_that_the_chat_template_refuses_is_found_at_submit(tmp_path, model):
    template = "{% if messages | length > 1 %}{{ raise_exception('one turn') }}{% endif %}a"
    rows = [{"prompt": [USER]}] * 5 + [{"prompt": [USER, ASSISTANT, USER]}]
    with pytest.raises(InputError, match=r"one turn.*line 6"):
        gather(job_without_code(tmp_path, model, rows, chat_template=template))


def test_the_policy_and_the_rewards_get_the_templated_prompt(tmp_path, model):
    code = "def share_of_a(prompts): return [len(prompt) for prompt in prompts]"
    data = {"prompt_template": "{q.text}: {n}"}
    stages = Stages(write_job(tmp_path, model, [{"q": {"text": "cd"}, "n": 3}], code, data=data))
    row = stages.reward(stages.generate()).to_pylist()[0]
    assert (row["prompt_ids"], row["reward"]) == ([BOS, *ids(*"cd: 3")], 5)


def test_rows_are_picked_from_every_part_of_a_stored_file(tmp_path, monkeypatch):
    monkeypatch.setattr("rollq.pipeline.data.dataset.BYTES_PER_WRITE", 40)
    write_dataset([(b'{"n": %d}' % n, "here") for n in range(30)], tmp_path / "rows.arrow")
    picked = Dataset(tmp_path / "rows.arrow").rows_at([29, 0, 3, 4, 17])
    assert picked == {n: {"n": n} for n in (0, 3, 4, 17, 29)}
