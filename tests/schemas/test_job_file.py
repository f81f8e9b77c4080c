"""Loading job files, overrides, and the messages for mistakes in either."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollq.schemas.errors import InputError
from rollq.schemas.job_file import apply_override, dump_job, load_job

MINIMAL = """
model: some/model
data: {train: train.jsonl}
rewards:
  - {type: math}
  - {type: python, function: "rewards.py:brevity"}
"""
ALIAS_BOMB = "k0: &k0 a\n" + "".join(
    f"k{n + 1}: &k{n + 1} [{f'*k{n}, ' * 10}]\n" for n in range(12)
)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/sums.yaml").write_text(MINIMAL)
    return tmp_path / "jobs/sums.yaml"


def test_three_keys_make_a_job_with_paths_relative_to_the_file(file):
    job = load_job(file)
    assert (job.name, job.model.path) == ("sums", "some/model")
    assert job.data.train == str(file.parent / "train.jsonl")
    assert job.rewards[1].function == f"{file.parent}/rewards.py:brevity"


def test_overrides_reach_lists_short_forms_and_absent_sections(file):
    overrides = ["rewards.1.weight=0.5", "model.dtype=bfloat16", "train.learning_rate=1e-5"]
    job = load_job(file, [*overrides, "algorithm=grpo", "algorithm.beta=1"])
    assert (job.rewards[1].weight, job.train.learning_rate, job.algorithm.beta) == (0.5, 1e-5, 1)
    assert (job.model.path, job.model.dtype) == ("some/model", "bfloat16")


def test_a_path_typed_in_the_shell_is_relative_to_the_shell(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train.jsonl", "jobs/train.jsonl", "jobs/beside.jsonl"):
        (tmp_path / name).touch()
    assert load_job(file).data.train == str(tmp_path / "jobs/train.jsonl")
    assert load_job(file, ["data.train=train.jsonl"]).data.train == str(tmp_path / "train.jsonl")
    assert load_job(file, ["data.train=beside.jsonl"]).data.train.endswith("jobs/beside.jsonl")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=3", "train.step: unknown key. Did you mean 'steps'?"),
        ("trian.steps=3", "trian: unknown key. Did you mean 'train'?"),
        ("train.temperature=1", "train.temperature: unknown key. It belongs under 'generate'."),
        ("rewards.0.wieght=1", "rewards.0.wieght: unknown key. Did you mean 'weight'?"),
        ("train.steps=many", "train.steps: expected a whole number, but got 'many'."),
        ("train.steps=true", "train.steps: expected a whole number"),
        ("train.steps=0", "has no data.eval. Set it to 1 or more"),
        ("train.steps=-1", "train.steps: must be greater than or equal to 0"),
        ("train.learning_rate=.nan", "train.learning_rate: must be a finite number"),
        ("train.schedule=cosin", "train.schedule: must be 'constant', 'linear' or 'cosine'"),
        ("rewards.0.type=maths", "rewards.0.type: 'maths' is unknown. Did you mean 'math'?"),
        ("rewards.0={weight: 1}", "rewards.0.type: missing. Choose from: math, python"),
        ("rewards.0.type=python", "rewards.0.function: missing."),
        ("rewards.1.function=f.py", "rewards.1.function: write it as file.py:name"),
        ("rewards.2.weight=1", "rewards is a list of 2"),
        ("data.train.x=1", "data.train has no keys of its own"),
        ("generate.rollouts_per_prompt=1", "Set it to 2 or more"),
        ("train.minibatches=9", "at most train.prompts_per_step (8)"),
        ("algorithm=pppo", "algorithm.type: 'pppo' is unknown. Did you mean 'ppo'?"),
        (
            "algorithm.gamma=1",
            "algorithm.gamma: unknown key. It belongs under 'algorithm' (type ppo)",
        ),
        ("algorithm={type: dapo, betta: 1}", "algorithm.betta: unknown key. Did you mean 'beta'?"),
        ("algorithm={type: online_dpo, beta: 0}", "algorithm.beta: must be greater than 0"),
        ("eval.every=5", "Name their file in data.eval"),
        ("eval.pass_at=[4]", "pass@4 needs that many responses"),
        ("generate.tensor_parallel_size=2", "it needs generate.engine=vllm"),
        ("lora.rank=0", "lora.rank: must be greater than or equal to 1"),
        ("data.train=3", "data.train: must be a file, a list of files or {dataset: ID}"),
        ("data.train=[a, 3]", "data.train.1: must be a file, {path: FILE} or"),
        (
            "data.train={dataset: a, spilt: b}",
            "data.train.spilt: unknown key. Did you mean 'split'",
        ),
        ("data.eval_split=1.5", "a share below 1, or a whole number"),
        ("data.encoding=zip", "data.encoding: 'zip' is unknown"),
        ("data.prompt_template='{{ q }}'", "prompt_template has no field"),
        ("rewards.0={type: regex, pattern: (}", "rewards.0.pattern: not a valid regular"),
        ("rewards.0={type: http, url: 'http://a:b@c'}", "a job file holds no secret"),
        ("rewards.0={type: http, url: 'http://c', api_key_env: sk-1}", "not the key"),
        ("rewards.0={type: length, free_tokens: 256}", "rewards.0.free_tokens: set it below"),
        ("stop=[{metric: reward/maen, above: 1}]", "Did you mean 'reward/mean'?"),
        ("stop=[{metric: eval/reward_mean, above: 1}]", "this job logs no 'eval/reward_mean'"),
        ("stop=[{metric: reward/mean}]", "stop.0: give either above or below"),
        ("mute=[truncate]", "mute.0: must be 'equal_rewards', 'constant_reward'"),
        ("train.steps", "Write key=value"),
        ("name=[", "name, line 1: not valid YAML"),
    ],
)
def test_a_mistake_is_named_with_its_fix(file, override, message):
    with pytest.raises(InputError) as error:
        load_job(file, [override])
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("key", "value", "requirement"),
    [
        ("checkpoint.minutes", 0, "must be greater than 0"),
        ("train.micro_batch_tokens", 0, "must be greater than or equal to 1"),
        ("train.micro_batch_tokens", "many", "expected a whole number"),
        ("train.activation_checkpointing", "maybe", "expected true or false"),
        ("generate.gpu_memory_utilization", 2, "must be less than or equal to 1"),
    ],
)
def test_a_bad_value_for_a_key_that_may_be_auto_takes_one_line(file, key, value, requirement):
    with pytest.raises(InputError) as error:
        load_job(file, [f"{key}={value}"])
    (line,) = str(error.value).splitlines()
    assert line.endswith(f"{key}: {requirement}, or 'auto', but got {value!r}.")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "needs the keys model, data and rewards"),
        (b"model: a\nmodel: b", 'line 2: not valid YAML: found duplicate key "model"'),
        (b"model: a\n\tdata: b", "line 2: not valid YAML"),
        (b"model: caf\xe9", "UTF-8"),
        (b"model: !!python/object/apply:os.getcwd []", "not valid YAML"),
        pytest.param(b"#" * 2**21, "is over 1 MiB", id="large"),
        pytest.param(b"a: " + b"[" * 10**5, "64 levels deep", id="deep"),
        pytest.param(ALIAS_BOMB.encode(), "line 6: a job has at most 100,000 values", id="bomb"),
        (b"a: &a [*a]", "at most 100,000 values"),
        (b"lora:", "lora: it is empty"),
        (b"model: a", "data: missing"),
    ],
)
def test_a_broken_file_is_refused(file, text, message):
    file.write_bytes(text)
    with pytest.raises(InputError, match=message):
        load_job(file)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same_job(file, encoding):
    expected = load_job(file)
    file.write_bytes(MINIMAL.replace("\n", "\r\n").encode(encoding))
    assert load_job(file) == expected


def test_a_dumped_job_loads_as_itself(file):
    job = load_job(file, ['data.system_prompt="no: 1e-6\\n  two  lines"', 'name="007"'])
    file.write_text(dump_job(job))
    assert load_job(file) == job


def test_reward_names_are_valid_and_distinct(file):
    names = ["pass@1", "same", "same", "same_2", "../a b"]
    rewards = json.dumps([{"type": "math", "name": name} for name in names])
    job = load_job(file, [f"rewards={rewards}"])
    assert job.reward_names == ["pass_at_1", "same", "same_2", "same_2_2", "_a_b"]


@given(st.text("ab01.=[]{}:, -'", max_size=12))
def test_any_override_is_applied_or_refused(override):
    fields = {"a": [{"b": 1}], "b": "text"}
    try:
        key = apply_override(fields, override)
    except InputError:
        return
    assert override.startswith(f"{key}=")
    assert key.split(".")[0] in fields


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("ab=.: #'\"\\\n{é", max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=5,
)


@given(path=st.sampled_from(["a.0.b", "a.0.c", "b", "c.d.e"]), value=json_values)
def test_an_override_sets_its_key_to_its_value_and_changes_nothing_else(path, value):
    fields = {"a": [{"b": 1}, 2], "b": "text"}
    apply_override(fields, f"{path}={json.dumps(value)}")
    changed = {
        "a.0.b": {"a": [{"b": value}, 2]},
        "a.0.c": {"a": [{"b": 1, "c": value}, 2]},
        "b": {"b": value},
        "c.d.e": {"c": {"d": {"e": value}}},
    }
    assert fields == {"a": [{"b": 1}, 2], "b": "text"} | changed[path]
