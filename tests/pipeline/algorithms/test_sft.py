"""Supervised fine-tuning against transformers' own loss, and the rows that it takes."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from rollq.pipeline.data.segments import segments_of
from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.stages.update import UpdateStage
from rollq.schemas.errors import InputError
from rollq.schemas.job_file import load_job
from rollq.schemas.report import Report
from tests import oracle
from tests.devices import on_cpu, relative_error
from tests.drivers import Stages, gather, train
from tests.tiny import make_byte_model, make_model, write_job

# transformers finds the assistant's tokens by its `generation` tags, which rollq does not read.
TEMPLATE = (
    "{% if tools %}T{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<{{ call.function.name }}{{ call.function.arguments | tojson }}>{% endfor %}</s>"
    "{% endgeneration %}{% else %}{{ m.content }}</s>{% endif %}~{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
# As Qwen3's, it keeps the reasoning of the last turn alone.
FORGETFUL = (
    "{% for m in messages %}[{{ m.role }}]"
    "{{ m.content if loop.last else m.content.split('|')[-1] }}</s>~{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
# As DeepSeek-R1's, it drops all reasoning, and opens a new turn's.
OPENING = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content.split('|')[-1] }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]Hm:{% endif %}"
)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(arguments):
    return [{"type": "function", "function": {"name": "add", "arguments": arguments}}]


RESULT = {"role": "tool", "content": "3"}
CHATS = [
    {"messages": [user("Hi"), assistant("Hello é")]},
    {"messages": [{"role": "system", "content": "S"}, user("A"), assistant("B")]},
    {"messages": [user("A"), assistant("B"), user("C"), assistant("DDD"), assistant("E")]},
    {
        "messages": [user("1+2"), assistant("", tool_calls=call({"a": 1})), RESULT, assistant("3")],
        "tools": [{"name": "add"}],
    },
]


@pytest.fixture(scope="module")
def byte_model(tmp_path_factory):
    return make_byte_model(tmp_path_factory.mktemp("bytes"))


def supervised(tmp_path, model, rows=CHATS, template=TEMPLATE, data=None, **sections):
    data = {"chat_template": template} | (data or {})
    sections = {"algorithm": {"type": "sft"}, "rewards": None, "generate": None} | sections
    return write_job(tmp_path, model, rows, data=data, **sections)


def transformers_loss(own, folder, rows):
    """Returns transformers' own loss of a padded batch, on the tokens that its mask picks."""
    tokenizer = AutoTokenizer.from_pretrained(folder, chat_template=TEMPLATE)
    options = {"return_assistant_tokens_mask": True, "return_tensors": "pt", "return_dict": True}
    encoded = [
        tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"), **options)
        for row in rows
    ]
    ids, masks = (
        torch.nn.utils.rnn.pad_sequence([one[key][0] for one in encoded], batch_first=True)
        for key in ("input_ids", "assistant_masks")
    )
    return own(input_ids=ids, labels=ids.masked_fill(masks == 0, -100)).loss


@pytest.mark.parametrize("recompute", ["auto", "separate"])
def test_loss_and_gradient_are_transformers_own(
    tmp_path, byte_model, device, recompute, monkeypatch
):
    settings = {"recompute": recompute, "micro_batch_tokens": 60, "max_grad_norm": 0}
    job = supervised(tmp_path, byte_model, train=settings, generate={"max_new_tokens": 60})
    stages = Stages(job, f"model.dtype={device.dtype_name}")
    batch = stages.reward(stages.job_stages.demonstrations(1, 0, 0, Report()))
    update: UpdateStage = stages.job_stages.training()
    gradient = {}

    def note_gradient(factor, divisor):
        gradient.update({name: on_cpu(p.grad) / divisor for name, p in update.parameters().items()})
        return 1.0

    monkeypatch.setattr(update.optimiser, "step", note_gradient)
    report = Report()
    update(
        update.fused(batch, None, report) if recompute == "auto" else stages.logprob(batch), report
    )

    own = oracle.load(byte_model)
    loss = transformers_loss(own, byte_model, CHATS)
    loss.backward()
    assert report.metrics["update/loss"] == pytest.approx(
        loss.item(), abs=device.within(1e-5, 0.02)
    )
    expected = dict(own.named_parameters())
    error = relative_error(
        [gradient[name] for name in expected], [p.grad for p in expected.values()]
    )
    assert error < device.within(1e-5, 0.04)


@pytest.mark.parametrize("overrides", [(), ("train.minibatches=2", "lora.rank=8")])
def test_a_job_learns_its_rows_and_is_evaluated_by_its_loss(tmp_path, byte_model, overrides):
    sections = {"eval": {"every": 4}, "train": {"steps": 12}}
    job = supervised(tmp_path, byte_model, data={"eval": "train.jsonl"}, **sections)
    run = train(job, *overrides)
    evaluations = run.job_store.read_evaluations(run.state)
    losses = [record.metrics["eval/loss"] for record in evaluations]
    at_start = transformers_loss(oracle.load(byte_model), byte_model, CHATS).item()
    assert losses[0] == pytest.approx(at_start, abs=1e-5)
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < 0.7 * losses[0]
    assert (run.state.best_step, run.state.warnings) == (12, {})
    assert all(row["loss_mask"] == row["action_mask"] for row in run.rollouts())
    assert set(run.metric("generate/load_bytes")) == {0}
    if not overrides:
        # Every step has all four rows, so its loss is the evaluation's before it.
        assert run.metric("update/loss")[::4] == pytest.approx(losses[:-1], abs=1e-5)
        assert run.checksum == train(job, "data.eval=null", "eval=null").checksum


def marked(tmp_path, model, row, template=TEMPLATE, **sections):
    """Returns each segment of a row as text, with what is trained on between « and »."""
    inputs = gather(supervised(tmp_path, model, [row], template, **sections))
    tokenizer = Tokenizer(inputs.job, inputs.model_folder)
    texts = []
    for segment in segments_of(inputs.job, row, "here", tokenizer):
        pairs = zip(segment.response_ids, segment.action_mask, strict=True)
        pieces = [
            ("«{}»" if mask else "{}").format(tokenizer.text_of([id_])) for id_, mask in pairs
        ]
        texts.append(tokenizer.text_of(segment.prompt_ids) + "".join(pieces).replace("»«", ""))
    return texts


ONE_TURN = "[user]Q</s>~[assistant]«A</s>»"
AFTER_CONTEXT = "[user]P</s>~[assistant]O</s>~" + ONE_TURN
EARLIER = [user("P"), assistant("O"), user("Q")]
WITH_CALL = '[user]Q</s>~[assistant]«<add{"a": 1}></s>»~[tool]3</s>~[assistant]«A</s>»'


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Q", "completion": "A"}, ONE_TURN),
        ({"question": "Q", "answer": "A"}, ONE_TURN),
        ({"question": "Q", "answer": 0}, ONE_TURN.replace("A", "0")),
        ({"instruction": "Q", "input": "", "output": "A"}, ONE_TURN),
        ({"prompt": [user("Q")], "completion": [assistant("A")]}, ONE_TURN),
        ({"prompt": "Q", "completion": json.dumps([assistant("A")])}, ONE_TURN),
        ({"prompt": "Q", "completion": '[{"a": 1}]'}, ONE_TURN.replace("A", '[{"a": 1}]')),
        ({"prompt": [user("Q"), assistant("A")]}, ONE_TURN),
        ({"messages": [user("Q"), assistant("A")], "answer": "unused"}, ONE_TURN),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            ONE_TURN,
        ),
        ({"prompt": "Q", "answer": "7", "messages": [user("Q"), assistant("A")]}, ONE_TURN),
        ({"prompt": "Q", "response": [user("Q"), assistant("A")]}, ONE_TURN),
        (
            {
                "conversations": [
                    {"from": "human", "value": "Q"},
                    {"from": "gpt", "value": None, "tool_calls": call({"a": 1})},
                    {"from": "observation", "value": "3"},
                    {"from": "gpt", "value": "A"},
                ]
            },
            WITH_CALL,
        ),
        ({"prompt": EARLIER, "completion": "A"}, AFTER_CONTEXT),
        ({"query": "Q", "history": [["P", "O"]], "response": "A"}, AFTER_CONTEXT),
        (
            {"messages": [user("P"), assistant("O", weight=0), user("Q"), assistant("A")]},
            AFTER_CONTEXT,
        ),
        ({"messages": [*EARLIER, assistant("A")]}, AFTER_CONTEXT.replace("O</s>", "«O</s>»")),
        (
            {
                "messages": [
                    user("Q"),
                    assistant(None, tool_calls=call('{"a": 1}')),
                    RESULT,
                    assistant("A"),
                ]
            },
            WITH_CALL,
        ),
    ],
)
def test_each_layout_trains_on_its_responses_alone(tmp_path, byte_model, row, expected):
    assert marked(tmp_path, byte_model, row) == [expected]


def test_a_named_column_counts_before_a_chats_own_answer(tmp_path, byte_model):
    row = {"messages": [user("Q"), assistant("worse")], "better": "A"}
    algorithm = {"type": "sft", "response_column": "better"}
    assert marked(tmp_path, byte_model, row, algorithm=algorithm) == [ONE_TURN]


def test_each_turn_is_trained_once_after_the_text_that_it_would_follow(tmp_path, byte_model):
    row = {"messages": [user("P"), assistant("Hm:x|O"), user("Q"), assistant("Hm:y|A")]}
    assert marked(tmp_path, byte_model, row, FORGETFUL) == [
        "[user]P</s>~[assistant]«Hm:x|O</s>»",
        "[user]P</s>~[assistant]O</s>~[user]Q</s>~[assistant]«Hm:y|A</s>»",
    ]
    assert marked(tmp_path, byte_model, row, OPENING) == [
        "[user]P</s>[assistant]Hm:«x|O</s>»",
        "[user]P</s>[assistant]O</s>[user]Q</s>[assistant]Hm:«y|A</s>»",
    ]
    run = train(supervised(tmp_path, byte_model, [row, CHATS[0]], FORGETFUL), "train.steps=1")
    assert sorted(rollout["rollout"] for rollout in run.rollouts()) == [0, 0, 0, 0, 1, 1]


def test_an_answer_without_reasoning_is_not_put_into_the_reasoning(tmp_path, byte_model):
    row = {"prompt": "Q", "completion": "A"}
    assert marked(tmp_path, byte_model, row, OPENING) == ["[user]Q</s>[assistant]«A</s>»"]


def test_a_turn_that_starts_like_the_templates_opening_keeps_its_first_token(tmp_path):
    model = make_model(tmp_path / "model")
    template = (
        "{% for m in messages %}:{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}:<think>{% endif %}"
    )
    row = {"prompt": "c", "completion": "<end>d"}
    assert marked(tmp_path, model, row, template) == [":c</s>:«<end>d</s>»"]


def test_a_sources_own_response_column_counts_before_all_else(tmp_path, byte_model):
    row = {"messages": [user("Q"), assistant("worse")], "completion": "other", "better": "A"}
    data = {"train": [{"path": "train.jsonl", "response_column": "better"}]}
    run = train(supervised(tmp_path, byte_model, [row], data=data), "train.steps=1")
    assert {rollout["response"] for rollout in run.rollouts()} == {"A"}


@pytest.mark.parametrize(
    ("row", "column", "note"),
    [
        (
            {"prompt": [user("Q"), assistant("It is")], "completion": "4"},
            None,
            "'completion' is not",
        ),
        ({"prompt": [user("Q"), assistant("It is")], "c": "4"}, "c", "turn is replaced by 'c'"),
        ({"messages": [user("Q"), assistant("A", reasoning_content="So")]}, None, "'reasoning_con"),
    ],
)
def test_a_part_of_a_response_that_is_not_trained_on_is_named(
    tmp_path, byte_model, row, column, note
):
    algorithm = {"type": "sft", "response_column": column}
    inputs = gather(supervised(tmp_path, byte_model, [row], algorithm=algorithm))
    (found,) = inputs.read_findings().notes.values()
    assert note in found


def test_only_a_row_that_does_not_fit_the_context_is_cut(tmp_path, model):
    lengths = [(100, 5), (5, 100), (200, 5), (5, 200), (200, 200)]
    rows = [{"prompt": "c" * prompt, "completion": "d" * response} for prompt, response in lengths]
    job = supervised(tmp_path, model, rows, template=None, data={"shuffle": False})
    rollouts = train(job, "train.steps=1", "train.prompts_per_step=5").rollouts()
    found = [(len(row["prompt_ids"]), len(row["response_ids"])) for row in rollouts]
    assert found == [(101, 6), (6, 101), (122, 6), (6, 122), (64, 64)]
    assert [row["prompt_truncated"] for row in rollouts] == [False, False, True, False, True]
    assert [row["finish_reason"] for row in rollouts] == ["stop"] * 3 + ["length"] * 2


def test_a_turn_ends_with_the_token_that_opens_the_next_if_the_template_has_no_other(tmp_path):
    model = make_byte_model(tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 2, 3]}))
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<end>", "<think>"], special_tokens=True)
    tokenizer.save_pretrained(model)
    # As GLM's. Like Qwen3.5's, it also fails on arguments that are text.
    template = (
        "{% for m in messages %}"
        "{{ {'user': '<end>', 'tool': '<think>', 'assistant': ':'}[m.role] }}"
        "{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function.name }}"
        "{{ call.function.arguments.keys() | join }}{% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}:{% endif %}"
    )
    turns = [user("Q"), assistant(None, tool_calls=call('{"x": 1}')), RESULT, assistant("A")]
    found = marked(tmp_path, model, {"messages": turns}, template)
    assert found == ["<end>Q:«addx<think>»3:«A<end>»"]


def test_a_plain_prompt_keeps_the_ids_that_it_has_when_it_is_sampled_from(tmp_path, model):
    # Together, the prompt's last letter and the response's first would be the one token "ab".
    row = {"prompt": "ca", "completion": "bab"}
    assert marked(tmp_path, model, row, template=None) == ["<s>ca«bab</s>»"]


def test_the_limit_fits_the_longest_response_unless_the_job_sets_one(tmp_path):
    model = make_model(tmp_path / "model")
    rows = [{"prompt": "c", "completion": "d" * (70 if n == 333 else 3)} for n in range(500)]
    job = supervised(tmp_path, model, rows, template=None, data={"shuffle": False, "offset": 332})
    whole = train(job, "train.steps=1")
    assert (whole.metric("generate/response_len_max"), whole.state.warnings) == ([71], {})
    cut = train(job, "train.steps=1", "generate.max_new_tokens=8", "algorithm.overlong_filter=true")
    assert "line 334: the response is cut to 8 tokens" in cut.state.warnings["response_truncated"]
    assert [any(row["loss_mask"]) for row in cut.rollouts()] == [True, False, True, True]


def test_what_is_about_sampling_or_follows_the_last_response_is_named(tmp_path, byte_model):
    rows = [{"messages": [user("Q"), assistant("A"), {"role": "helper", "content": "B"}]}]
    generate = {"temperature": 0.5, "rollouts_per_prompt": 4}
    inputs = gather(supervised(tmp_path, byte_model, rows, generate=generate))
    notes = inputs.read_findings().notes
    assert notes["not_sampled"].startswith("generate.rollouts_per_prompt, generate.temperature: ")
    assert "what follows the last assistant turn is not used" in notes["after_last_response"]
    assert "the turn of 'helper' is not trained on" in notes["untrained_role"]
    assert (inputs.job.generate.temperature, inputs.job.generate.rollouts_per_prompt) == (1, 1)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q"}, "line 2 has no assistant turn, and it has no column 'completion'"),
        ({"prompt": "Q", "completion": " "}, "line 2 has nothing in 'completion'. Fill it in"),
        ({"prompt": "Q", "completion": None}, "line 2 has nothing in 'completion'"),
        ({"prompt": "Q", "completion": [1]}, "line 2 has neither text nor messages"),
        ({"prompt": "Q", "answer": "A", "solution": "B"}, "has both 'answer' and 'solution'"),
        ({"prompt": [user("Q"), assistant("")]}, "line 2 has no assistant turn with text"),
        ({"prompt": [user("Q"), assistant("", tool_calls=call({}))]}, "leaves out tool calls"),
    ],
)
def test_a_row_without_a_response_is_refused_at_submit(tmp_path, byte_model, row, message):
    job = supervised(tmp_path, byte_model, [{"prompt": "Q", "completion": "A"}, row], FORGETFUL)
    with pytest.raises(InputError, match=message):
        gather(job)


def test_keys_that_need_sampling_are_refused(tmp_path, model):
    with pytest.raises(InputError, match=r"data\.skip_solved: sft samples no responses"):
        load_job(supervised(tmp_path, model), ["data.skip_solved=0.9"])
