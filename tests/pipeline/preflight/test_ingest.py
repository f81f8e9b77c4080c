"""What submitting checks of a job's rows against its settings, and which rows it holds out."""

import pytest

from rollq.pipeline.data.dataset import Dataset
from rollq.schemas.errors import InputError
from tests.pipeline.data.reading import JSONL, Read, table


@pytest.mark.parametrize("split", [0.25, 5])
def test_a_split_holds_out_rows_that_keep_their_numbers(tmp_path, split):
    inputs = Read(tmp_path, {"a.csv": table([(n, n) for n in range(20)])}, eval_split=split).inputs
    train, held_out = (
        {data.row_number(index): int(data[index]["prompt"]) for index in range(len(data))}
        for data in map(Dataset, (inputs.train_file, inputs.eval_file))
    )
    assert (len(held_out), len(train), train | held_out) == (5, 15, {n: n for n in range(20)})
    assert list(held_out) not in (list(range(5)), list(range(15, 20)))


def test_what_would_show_the_policy_its_answers_is_noted(tmp_path):
    files, template = {"a.jsonl": JSONL, "b.jsonl": JSONL}, r"{prompt} \boxed{Answer}"
    read = Read(
        tmp_path, files, train=["a.jsonl", "*.jsonl"], eval="b.jsonl", prompt_template=template
    )
    assert set(read.notes) == {"repeated_file", "eval_in_train", "gold_in_prompt"}


@pytest.mark.parametrize(
    ("whens", "message"),
    [
        ([{"task": "sums"}], 'line 2: no reward\'s `when` fits this row, which has {"task": "7"}'),
        ([{"task": 7}, {"task": "sums"}, {"task": "sum"}], "rewards.2.when: .*mean 'sums'"),
        ([{}, {"tsak": 7}], "rewards.1.when: no row fits it. Did you mean 'task'"),
    ],
)
def test_routing_must_leave_no_row_and_no_reward_out(tmp_path, whens, message):
    files = {"a.jsonl": '{"prompt": "a", "task": "sums"}\n{"prompt": "a", "task": "7"}'}
    with pytest.raises(InputError, match=message):
        Read(tmp_path, files, [{"type": "length", "when": when} for when in whens])
