"""Named sources and epochs, from the job file to the metrics."""

import json
from statistics import fmean

import pytest

from rollq.pipeline.data.dataset import Dataset
from rollq.schemas.errors import InputError
from rollq.schemas.job_file import dump_job, load_job
from tests.drivers import gather, train
from tests.tiny import PROMPTS, write_job

FILES = {
    "one.jsonl": [{"question": prompt, "answer": "a"} for prompt in PROMPTS],
    "two.jsonl": [{"problem": f"{n} {n}", "solution": "b"} for n in "0123"],
    "odd.jsonl": [{"text": "hh", "wanted": "c"}],
    "alpaca.jsonl": [{"instruction": "gg", "input": "ff", "answer": "d"}],
    "empty.jsonl": [],
}
ONE = {"name": "first", "path": "one.jsonl", "weight": 3}
TWO = {"path": "two.jsonl"}
CODE = """
def has_answer(solution_str, ground_truth, data_source, extra_info=None):
    return float(ground_truth in solution_str)
"""
REWARDS = [{"type": "python", "function": "rewards.py:has_answer", "concurrency": 1}]
RULE = [{"type": "exact"}]


def mixed(tmp_path, model, rewards=RULE, sections=None, **data):
    data = {"train": [ONE, TWO]} | data
    job = write_job(tmp_path, model, code=CODE, rewards=rewards, data=data, **sections or {})
    for name, rows in FILES.items():
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return job


def test_each_source_has_its_own_columns_and_metrics(tmp_path, model, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    (tmp_path / "set/train.jsonl").write_text('{"prompt": "ee", "label": "e"}\n')
    odd = {"path": "odd.jsonl", "prompt_column": "text", "answer_column": "wanted"}
    sources = [ONE, TWO, odd, "alpaca.jsonl", {"name": "hub", "dataset": str(tmp_path / "set")}]
    run = train(mixed(tmp_path, model, REWARDS, train=sources), "train.prompts_per_step=7")
    answers = {"first": "a", "two": "b", "odd": "c", "alpaca": "d", "hub": "e"}
    prompts = {row["source"]: row["prompt"] for row in run.rollouts()}
    assert [prompts[name] for name in ("odd", "alpaca", "hub")] == ["hh", "gg\nff", "ee"]
    for record in run.records:
        for name, answer in answers.items():
            own = [row for row in run.rollouts(record.step) if row["source"] == name]
            assert {json.loads(row["data"])["data_source"] for row in own} == {name}
            passed = fmean(answer in row["response"] for row in own)
            expected = {
                "prompts": 3 if name == "first" else 1,
                "reward_mean": passed,
                "pass_rate": passed,
                "response_len_mean": fmean(len(row["response_ids"]) for row in own),
            }
            found = {key: record.metrics[f"source_{name}/{key}"] for key in expected}
            assert found == pytest.approx(expected)
    assert 0 < fmean(run.metric("reward/mean")) < 1
    assert not [kind for kind in run.state.warnings if kind.startswith("unused_")]


def test_named_sets_are_evaluated_apart_each_by_its_own_reward(tmp_path, model):
    rewards = [
        {"type": "regex", "pattern": letter, "name": letter, "when": {"data_source": name}}
        for letter, name in (("a", "first"), ("b", "two"))
    ]
    held_out = [{"name": "first", "path": "one.jsonl"}, TWO]
    sections = {
        "eval": {"prompts": 10, "rollouts_per_prompt": 4},
        "stop": [{"metric": "eval_two/pass_at_1", "above": 2}],
    }
    run = train(mixed(tmp_path, model, rewards, sections, eval=held_out), "train.steps=1")
    record = run.state.evaluations[1]
    rollouts = run.job_store.read_rollouts(record).to_pylist()
    assert sorted({row["row"] for row in rollouts}) == [*range(6), *range(8, 12)]
    passes = {
        name: [letter in row["response"] for row in rollouts if row["source"] == name]
        for letter, name in (("a", "first"), ("b", "two"))
    }
    for name, own in passes.items():
        assert 0 < fmean(own) < 1
        assert record.metrics[f"eval_{name}/reward_mean"] == pytest.approx(fmean(own))
        assert record.metrics[f"eval_{name}/pass_at_1"] == pytest.approx(fmean(own))
    assert record.metrics["eval/pass_at_1"] == pytest.approx(fmean(passes["first"] + passes["two"]))


def test_each_source_gives_its_part_of_a_split_and_keeps_its_share_without_it(tmp_path, model):
    run = train(mixed(tmp_path, model, eval_split=0.25), "train.steps=6")
    held_out = run.job_store.read_rollouts(run.state.evaluations[6]).to_pylist()
    assert [row["source"] for row in held_out] == ["first", "first", "two"]
    trained = {(row["row"], row["source"]) for row in run.rollouts()}
    left = set(range(12)) - {row["row"] for row in held_out}
    assert trained == {(row, "first" if row < 8 else "two") for row in left}
    assert run.metric("source_two/prompts") == [1] * 6


def test_tables_have_headers_of_their_own_and_errors_name_those(tmp_path, model):
    sources = [ONE, "usual.csv", {"path": "own.csv", "prompt_column": "Text"}]
    job = mixed(tmp_path, model, train=sources, prompt_column="question")
    (tmp_path / "own.csv").write_text("Text,Label\nhh,c\n")
    (tmp_path / "usual.csv").write_text("Problem,Solution\ngg,b\n")
    rows = list(Dataset(gather(job).train_file))[-2:]
    assert [(row["question"], row["answer"]) for row in rows] == [("gg", "b"), ("hh", "c")]
    for line, column in ((" ,b", "problem"), ("gg, ", "solution")):
        (tmp_path / "usual.csv").write_text(f"Problem,Solution\n{line}\n")
        with pytest.raises(InputError, match=rf"line 2 \(usual\): .*'{column}' is empty"):
            gather(job)


def test_no_column_of_a_source_is_overwritten(tmp_path, model):
    rewards = [{"type": "exact"}, {"type": "exact", "answer_column": "unit"}]
    ways = [
        {"name": asked, "path": "pairs.jsonl", "prompt_column": asked, "answer_column": answered}
        for asked, answered in (("en", "de"), ("de", "en"))
    ]
    job = mixed(tmp_path, model, rewards, train=ways)
    pair = {"en": "d", "de": "h", "unit": "g"}
    (tmp_path / "pairs.jsonl").write_text(json.dumps(pair))
    (tmp_path / "again.yaml").write_text(dump_job(gather(job).job))
    for inputs in (gather(job), gather(tmp_path / "again.yaml")):
        columns = [inputs.job.data.prompt_column, *(r.answer_column for r in inputs.job.rewards)]
        rows = list(Dataset(inputs.train_file))
        assert [[row[name] for name in columns] for row in rows] == [[*"dhg"], [*"hdg"]]
        assert all(row.items() >= pair.items() for row in rows)
    with pytest.raises(InputError, match=r"train\.1\.prompt_column: .* also has 'en', which data"):
        gather(job, "data.prompt_column=en")

    job = mixed(tmp_path, model, train=[TWO, "both.jsonl"])
    both = {"problem": "c", "solution": "d", "answer": "e"}
    (tmp_path / "both.jsonl").write_text(json.dumps(both))
    assert list(Dataset(gather(job).train_file))[-1] == both | {"data_source": "both"}


def test_an_exported_job_file_is_the_same_job(tmp_path, model):
    job = gather(mixed(tmp_path, model, eval=TWO), "train.epochs=2").job
    (tmp_path / "again.yaml").write_text(dump_job(job))
    assert gather(tmp_path / "again.yaml").job.model_dump() == job.model_dump()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train": [ONE | {"weight": 0}]}, r"data.train.0.weight: set it above 0. To train with"),
        ({"train": [TWO, ONE | {"weight": -1}]}, r"data.train.1.weight: set it above 0"),
        ({"train": [ONE | {"wieght": 1}]}, r"data.train.0.wieght: unknown key. Did you mean"),
        ({"train": [{"name": "a"}]}, r"data.train.0.path: missing"),
        ({"train": [ONE, 3]}, r"data.train.1: must be a file, \{path: FILE\} or"),
        ({"train": [ONE | {"name": "a/b"}]}, r"data.train.0.name: it goes into the names of"),
        ({"train": [TWO, ONE | {"name": "two"}]}, r"train.0 and train.1 both have the name 'two'"),
        ({"eval": [TWO, "two.jsonl"]}, r"eval.0 and eval.1 both have the name 'two'"),
        ({"eval": [ONE]}, r"Remove `weight` from eval"),
        ({"train": [ONE, "empty.jsonl"]}, r"data.train.1: empty.jsonl has no rows"),
        ({"train": [ONE, "odd.jsonl"]}, r"train.1.prompt_column: odd.jsonl, line 1 \(odd\) has"),
        ({"train": [TWO | {"prompt_column": "a"}]}, r"data.train.0.prompt_column: two.jsonl, line"),
        ({"max_prompt_tokens": 3, "overlong_prompts": "drop"}, r"every row of 'two' was held out"),
        ({"skip_solved": 1}, r"data.skip_solved: must be less than 1"),
    ],
)
def test_a_bad_mix_is_refused_at_submit(tmp_path, model, data, message):
    with pytest.raises(InputError, match=message):
        gather(mixed(tmp_path, model, **data))


@pytest.mark.parametrize(
    ("overrides", "steps", "warmup_steps"),
    [
        (["train.epochs=1"], 3, 0),
        (["train.epochs=1", "data.eval_split=4"], 2, 0),
        (["train.epochs=0.1", "train.warmup_fraction=0.5"], 1, 1),
        (["train.epochs=2.5", "train.prompts_per_step=5"], 6, 0),
        (["train.steps=100", "train.warmup_fraction=0.07"], 100, 7),
    ],
)
def test_epochs_and_the_warm_up_become_steps(tmp_path, model, overrides, steps, warmup_steps):
    settled = gather(mixed(tmp_path, model), *overrides).job.train
    assert (settled.steps, settled.warmup_steps) == (steps, warmup_steps)


def test_an_override_replaces_the_other_way_to_give_a_length(tmp_path, model):
    both = mixed(tmp_path, model, sections={"train": {"epochs": 2}})
    with pytest.raises(InputError, match=r"train\.steps, train\.epochs: give only one"):
        load_job(both)
    assert gather(both, "train.steps=1").job.train.steps == 1
