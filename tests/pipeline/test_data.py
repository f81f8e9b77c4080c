import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollq.pipeline.data.dataset import row_of_group
from rollq.pipeline.data.jsonl import read_rows
from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.schemas.errors import InputError
from rollq.schemas.job_file import load_job
from tests.drivers import gather, train
from tests.tiny import BOS, CHAT_TEMPLATE, END, EOS, THINK, ids, make_model, write_job

ROWS = [{"prompt": "caf\u00e9\u2028\x85", "answer": "007"}, {"prompt": "b", "answer": 4}]
TEXT = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
USER, ASSISTANT = {"role": "user", "content": "c"}, {"role": "assistant", "content": "h"}


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("chat"), chat_template=CHAT_TEMPLATE)


def tokenizer_for(tmp_path, model, **data):
    return Tokenizer(load_job(write_job(tmp_path, model, data=data)), model)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.strip().encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n \r\n").encode("utf-16"),
        TEXT.replace("\n", "\r").encode(),
    ],
)
def test_a_file_gives_the_same_rows_however_it_was_saved(tmp_path, content):
    (tmp_path / "rows").write_bytes(content)
    assert [row for _, row in read_rows(tmp_path / "rows")] == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no rows"),
        (b'{"prompt": "a"}\n\n{"prompt": ', "line 3, column"),
        (b'{"prompt": "caf\xe9"}', "line 1: this is not UTF-8"),
        (b'{"prompt": "\\ud800"}', "line 1: this is not UTF-8"),
        (b'[{"prompt": "a"}]', "line 1: this is not an object"),
        (b"prompt,answer\na,1", "must be JSON Lines"),
        (b'{"prompt": "a", "prompt": "b"}', "'prompt' appears twice"),
        (
            b'{"prompt": "a"}\n{"Prompt": "a"}',
            "line 2 has no column 'prompt'. Did you mean 'Prompt'",
        ),
        (b'{"prompt": " "}', "'prompt' is empty"),
        (b'{"prompt": 4}', "Write a string, or a list of messages"),
        (b'{"prompt": [{"role": "assistant", "content": "a"}]}', "no message to answer"),
    ],
)
def test_broken_data_is_refused_with_its_line(tmp_path, model, content, message):
    job = write_job(tmp_path, model)
    (tmp_path / "train.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=message):
        gather(job)


@pytest.fixture(scope="module")
def job(tmp_path_factory, model):
    return load_job(write_job(tmp_path_factory.mktemp("job"), model))


@given(rows=st.integers(1, 9), per_step=st.integers(1, 5))
def test_every_epoch_takes_every_row_once(job, rows, per_step):
    job = job.replace(train={"prompts_per_step": per_step})
    order = [row_of_group(job, rows, s, g) for s in range(1, 19) for g in range(per_step)]
    assert sorted(order[:rows]) == sorted(order[rows : 2 * rows]) == list(range(rows))


def test_the_order_is_the_files_or_new_in_each_epoch(job):
    def order(job):
        return [row_of_group(job, 8, step, group) for step in (1, 2, 3, 4) for group in range(4)]

    assert order(job.replace(data={"shuffle": False})) == [*range(8), *range(8)]
    assert list(range(8)) != order(job)[:8] != order(job)[8:]


def test_a_chat_prompt_has_exactly_one_bos(tmp_path, chat_model):
    expected = [BOS, *ids("1", ":", "c"), EOS, *ids("2", ":")]
    tokenizer = tokenizer_for(tmp_path, chat_model)
    assert tokenizer.encode("c") == tokenizer.encode([USER]) == (expected, False)


def test_a_plain_prompt_is_continued_as_it_is(tmp_path, model, chat_model):
    assert tokenizer_for(tmp_path, model).encode("c")[0] == [BOS, *ids("c")]
    assert tokenizer_for(tmp_path, chat_model, prompt_format="plain").encode("c")[0] == [
        BOS,
        *ids("c"),
    ]


def test_a_system_prompt_goes_before_prompts_that_have_none(tmp_path, chat_model):
    tokenizer = tokenizer_for(tmp_path, chat_model, system_prompt="e")
    assert tokenizer.encode("c")[0][1:4] == ids("0", ":", "e")
    assert tokenizer.encode([{"role": "system", "content": "f"}, USER])[0][1:4] == ids(
        "0", ":", "f"
    )


def test_messages_without_a_chat_template_are_refused(tmp_path, model):
    with pytest.raises(InputError, match="This model has none"):
        gather(write_job(tmp_path, model, [{"prompt": [USER]}]))


def test_a_closing_assistant_turn_never_reaches_the_prompt(tmp_path, chat_model):
    code = "def share_of_a(prompts, **unused): return [len(prompt) for prompt in prompts]"
    job = write_job(tmp_path, chat_model, [{"prompt": [USER, ASSISTANT]}], code)
    row = train(job, "train.steps=1").rollouts()[0]
    assert row["prompt_ids"] == [BOS, *ids("1", ":", "c"), EOS, *ids("2", ":")]
    assert (row["prompt"], row["reward"]) == ("user: c", 1)


def test_a_long_prompt_loses_its_start_once_and_is_counted(tmp_path, model):
    rows = [{"prompt": "cdefgh"}, {"prompt": "cde"}]
    finished = train(
        write_job(tmp_path, model, rows, data={"max_prompt_tokens": 4}), "train.steps=1"
    )
    prompts = {row["prompt"]: row["prompt_ids"] for row in finished.rollouts()}
    assert prompts == {"cdefgh": [BOS, *ids(*"fgh")], "cde": [BOS, *ids(*"cde")]}
    assert finished.metric("generate/prompt_truncated_fraction") == [0.5]
    assert "Row 0" in finished.state.warnings["prompt_truncated"]


def test_by_default_a_prompt_leaves_room_for_the_response(tmp_path, model):
    prompt_ids, truncated = tokenizer_for(tmp_path, model).encode("c" * 200)
    assert (len(prompt_ids), truncated) == (128 - 8, True)


def test_rewards_see_special_tokens_but_not_the_eos(tmp_path, model):
    response = [THINK, *ids("a", " ", ":"), END, EOS]
    assert tokenizer_for(tmp_path, model).decode(response) == "<think>a :<end>"
