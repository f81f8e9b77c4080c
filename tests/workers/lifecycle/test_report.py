"""What a job's report shows, read back from its HTML and compared with the stored rollouts."""

import json
import re
import shutil
import statistics
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from rollq.pipeline.metrics.histogram import histogram_of
from rollq.workers.lifecycle.export import export_job
from rollq.workers.lifecycle.report import examples
from rollq.workers.lifecycle.report.history import History
from rollq.workers.lifecycle.report.page import render_report
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from tests.drivers import Finished, drive, submit_inline, train
from tests.pipeline.episodes.rig import episode_job, make_caller
from tests.report_page import Page, on_axis, page_of, passages, rollouts_in, text
from tests.tiny import CHAT_TEMPLATE, PROMPTS, make_byte_model, make_model, python_reward, write_job
from tests.workers.lifecycle.restarts import branch

ROWS = [{"prompt": prompt, "answer": f"gold {prompt}"} for prompt in PROMPTS]
WITH_EVALUATION = {"data": {"eval": "train.jsonl"}, "eval": {"every": 2, "rollouts_per_prompt": 2}}
MARKUP = "</p></svg><script>alert(\"a\" + '{{ 1 }}')</script><img src=//x.test>&amp;"


@pytest.fixture(scope="module")
def finished(tmp_path_factory, model):
    """A job of three steps with evaluations, which no test changes."""
    folder = tmp_path_factory.mktemp("reported")
    checkpoint = {"keep_every": 2}
    return train(write_job(folder, model, ROWS, checkpoint=checkpoint, **WITH_EVALUATION))


def assert_counts_all(page, rollouts):
    assert page.bars("prompt_length") == Counter(len(row["prompt_ids"]) for row in rollouts)
    lengths = [sum(row.get("action_mask") or [1] * len(row["response_ids"])) for row in rollouts]
    assert page.bars("response_length") == Counter(lengths)


def assert_shows_in_full(group, rollouts):
    """Checks a group against the stored one that it names, and returns that."""
    number = int(re.search(r"group (\d+)", text(group.find("summary")))[1])
    stored = [row for row in rollouts if row["group"] == number]
    stored.sort(key=lambda row: -(row["reward"] or 0))
    for cells, row in zip(rollouts_in(group), stored, strict=True):
        assert passages(cells["response"])[0] == ("", row["response"])
        for name in {"reward", "advantage"} & set(cells):
            assert float(cells[name].text) == pytest.approx(row[name], rel=1e-3)
    return stored


def test_the_histograms_count_every_rollout_of_the_run_and_their_axes_say_so(finished):
    page = page_of(finished)
    rollouts = finished.rollouts()
    assert_counts_all(page, rollouts)
    assert page.bars("reward") == Counter(row["reward"] for row in rollouts)

    svg = page.part("response_length")
    boxes = [[float(bar.get(key)) for key in ("x", "width", "y")] for bar in svg.iter("rect")]
    left, width, top = np.array(boxes).T
    lengths, counts = zip(*sorted(page.bars("response_length").items()), strict=True)
    assert on_axis(svg, "across", left + width / 2) == pytest.approx(lengths, abs=0.02)
    assert on_axis(svg, "up", top) == pytest.approx(counts, abs=0.4)
    labels = [label.text for label in svg.findall("text[@class='label']")]
    assert labels == ["response length (tokens)", "rollouts"]


def test_the_picture_of_the_steps_is_darker_where_a_step_has_more_rollouts(finished):
    svg = page_of(finished).part("response_length_by_step")
    shades = {}
    for path in svg.findall("path[@class='cells']"):
        for box in re.findall(r"M([\d.]+) ([\d.]+)h([\d.]+)v([\d.]+)", path.get("d")):
            x, y, width, height = map(float, box)
            step = round(on_axis(svg, "across", x + width / 2))
            shades[step, round(on_axis(svg, "up", y + height / 2))] = path.get("fill-opacity")
    counts = Counter((row["step"], len(row["response_ids"])) for row in finished.rollouts())
    assert set(shades) == set(counts)
    by_count = [float(shades[cell]) for cell in sorted(counts, key=counts.get)]
    assert by_count == sorted(by_count)
    assert by_count[0] < by_count[-1]


def test_the_curves_and_the_times_are_the_jobs_metrics(finished):
    page = page_of(finished)
    steps, rewards = page.curve("reward/mean")
    assert steps == pytest.approx([1, 2, 3], abs=0.01)
    assert rewards == pytest.approx(finished.metric("reward/mean"), abs=2e-3)
    evaluations = finished.job_store.read_evaluations(finished.state)
    steps, rewards = page.curve("eval/reward_mean")
    assert steps == pytest.approx([0, 2, 3], abs=0.01)
    assert rewards == pytest.approx([e.metrics["eval/reward_mean"] for e in evaluations], abs=2e-3)
    seconds = re.search(r"generate ?([\d.]+) s", text(page.part("time")))[1]
    assert float(seconds) == pytest.approx(sum(finished.metric("generate/seconds")), 0.01, 0.006)


def test_the_best_and_worst_groups_are_whole_with_answers_and_advantages(finished):
    groups = page_of(finished).groups()
    rollouts = finished.rollouts(3)
    means = [
        statistics.fmean(row["reward"] for row in rollouts if row["group"] == n) for n in range(4)
    ]
    assert min(means) < max(means)
    for title, mean in (("Best", max(means)), ("Worst", min(means))):
        stored = assert_shows_in_full(groups[title], rollouts)
        assert statistics.fmean(row["reward"] for row in stored) == mean
        prompt = stored[0]["prompt"]
        assert passages(groups[title]) == [
            ("prompt", prompt),
            ("reference answer", f"gold {prompt}"),
        ]
        assert "advantage" in rollouts_in(groups[title])[0]


def test_an_export_has_the_report_as_of_its_step(finished, tmp_path):
    export_job(finished.job_store, finished.state, tmp_path, step=2)
    page = Page((tmp_path / "report.html").read_text())
    assert "step 2 of 3" in page.header
    assert_counts_all(page, [*finished.rollouts(1), *finished.rollouts(2)])
    assert page.curve("eval/reward_mean")[0] == pytest.approx([0, 2], abs=0.01)
    assert_shows_in_full(page.groups()["Best"], finished.rollouts(2))


def test_a_branch_shows_only_its_own_steps(finished):
    folder = finished.job_store._store.local_folder.parent
    child = drive(*branch(finished, folder, 2))
    page = page_of(child)
    assert_counts_all(page, child.rollouts(3))
    assert page.curve("reward/mean")[0] == pytest.approx([3], abs=0.01)
    assert f"{finished.state.id}@2" in text(page.part("job"))


def test_a_job_with_no_finished_step_says_so_and_why(tmp_path, model):
    ledger, store, job_id = submit_inline(write_job(tmp_path, model))
    state = ledger.read(job_id).model_copy(update={"state": "failed", "error": "It broke."})
    page = page_of(Finished(state, JobStore(store, job_id)))
    assert page.sections == ["warnings", "job"]
    assert "Error: It broke." in text(page.part("warnings"))
    assert "has finished no step." in text(page.root)


def test_a_job_that_only_evaluates_exports_the_evaluations_report(tmp_path, model):
    evaluated = train(write_job(tmp_path, model, ROWS, **WITH_EVALUATION), "train.steps=0")
    (record,) = evaluated.job_store.read_evaluations(evaluated.state)
    rollouts = evaluated.job_store.read_rollouts(record).to_pylist()
    export_job(evaluated.job_store, evaluated.state, tmp_path / "out")
    page = Page((tmp_path / "out/report.html").read_text())
    assert not (tmp_path / "out/model").exists()
    assert not {"curves", "time", "groups"} & set(page.sections)
    assert_counts_all(page, rollouts)
    mean = statistics.fmean(row["reward"] for row in rollouts)
    assert f"eval/reward_mean {mean:.4g}" in text(page.part("evaluation"))
    assert_shows_in_full(page.groups("evaluation-groups")["Worst"], rollouts)


@pytest.mark.parametrize(
    ("algorithm", "curve", "columns"),
    [
        ("sft", "eval/loss", ["response", None]),
        ("distill", "eval/teacher_kl", ["advantage", "response", None]),
    ],
)
def test_a_job_without_rewards_has_its_own_curve_and_no_reward(tmp_path, algorithm, curve, columns):
    model = make_model(tmp_path / "model", chat_template=CHAT_TEMPLATE)
    teacher = {"teacher": str(make_model(tmp_path / "teacher", "qwen2"))}
    rows = [{"prompt": prompt, "completion": prompt * 2} for prompt in PROMPTS]
    sections = {"generate": None} if algorithm == "sft" else {}
    sections |= {"algorithm": {"type": algorithm, **({} if sections else teacher)}, "rewards": None}
    job = write_job(tmp_path, model, rows, data={"eval": "train.jsonl"}, **sections)
    trained = train(job, "train.steps=1")
    page = page_of(trained)
    assert_counts_all(page, trained.rollouts())
    assert page.part("reward") is page.curve("reward/mean") is None
    assert len(page.curve(curve)[0]) == 2
    (group,) = page.groups().values()
    assert list(rollouts_in(group)[0]) == columns
    assert_shows_in_full(group, trained.rollouts())


def test_episodes_show_every_turn_and_count_only_what_the_policy_wrote(tmp_path):
    job = episode_job(tmp_path, make_caller(tmp_path / "model"), generate={"max_new_tokens": 80})
    trained = train(job)
    page = page_of(trained)
    rollouts = trained.rollouts()
    assert_counts_all(page, rollouts)
    lengths = [sum(row["action_mask"]) for row in rollouts]
    assert trained.metric("generate/response_len_p50") == [statistics.median(lengths)]
    assert statistics.median(lengths) < statistics.median(len(r["response_ids"]) for r in rollouts)

    shown = Counter(
        passage
        for group in page.groups().values()
        for cells in rollouts_in(group)
        for passage in passages(cells["response"])
    )
    messages = [message for row in rollouts for message in json.loads(row["messages"])]
    calls = [call["function"]["name"] for one in messages for call in one.get("tool_calls", [])]
    results = Counter(("tool", one["content"]) for one in messages if one["role"] == "tool")
    assert shown["assistant calls", 'add {"a": 1, "b": 2}'] == calls.count("add") > 0
    assert {passage: shown[passage] for passage in results} == results != {}


def test_a_job_of_an_earlier_release_gets_its_histograms_from_its_rollouts(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1", tmp_path / "store")
    (folder,) = (tmp_path / "store/jobs").iterdir()
    job_store = JobStore(Store(str(tmp_path / "store")), folder.name)
    old = Finished(job_store.read_state(), job_store)
    page = page_of(old)
    assert_counts_all(page, old.rollouts())
    # It is a job of PPO.
    assert "Each token has an advantage of its own." in text(page.part("groups"))
    assert_shows_in_full(page.groups()["Best"], old.rollouts(3))


def test_the_text_of_users_and_models_stays_text(tmp_path):
    code = f"""
    def marked(completions, **unused):
        return [{{"score": len(one), {MARKUP!r}: {MARKUP!r}}} for one in completions]
    """
    job = write_job(
        tmp_path,
        make_byte_model(tmp_path / "model"),
        [{"prompt": MARKUP, "answer": f"{MARKUP}\u202e\x00"}] * 4,
        code,
        name=MARKUP,
        rewards=[python_reward("marked", name=MARKUP[:40]), python_reward("marked")],
    )
    trained = train(job, "train.steps=1")
    trained.state.warnings["any"] = trained.state.error = MARKUP
    page = page_of(trained)
    assert not {"script", "img", "a", "link", "iframe"} & {one.tag for one in page.root.iter()}
    assert not any(name.endswith(("src", "href")) for e in page.root.iter() for name in e.attrib)
    assert page.header.startswith(MARKUP)
    assert text(page.part("warnings")).count(MARKUP) == 2
    best = page.groups()["Best"]
    assert passages(best) == [("prompt", MARKUP), ("reference answer", MARKUP + r"\u202e\x00")]
    assert (f"marked: {MARKUP}", MARKUP) in passages(rollouts_in(best)[0]["response"])


def test_a_group_that_is_too_large_loses_the_middle_of_its_longest_texts(
    tmp_path, model, monkeypatch
):
    monkeypatch.setattr(examples, "GROUP_BYTES", 5000)
    monkeypatch.setattr(examples, "EXTRAS_BYTES", 5000)
    rows = [{"prompt": prompt, "answer": f"start{'<' * 100_000}end"} for prompt in PROMPTS]
    trained = train(write_job(tmp_path, model, rows), "train.steps=1")
    html = render_report(trained.job_store, trained.state, 1)
    groups = Page(html).groups()
    assert list(groups) == ["Best", "Worst"]
    assert 6000 < html.count("&lt;") * len("&lt;") < 10_000
    assert_shows_in_full(groups["Best"], trained.rollouts())
    answer = dict(passages(groups["Best"]))["reference answer"]
    assert re.fullmatch(r"start<+\n\[[\d,]+ characters are left out here.*\n<+end", answer)


class LongJob(JobStore):
    """A job whose every step is a real one, with other histograms and another mean reward."""

    def __init__(self, finished, values_at):
        self.__dict__ |= vars(finished.job_store)
        self.state = finished.state.model_copy(update={"steps": 10_000, "evaluations": {}})
        self.fence = "first"
        self.reads = Counter()
        self._record = finished.records[0]
        self._values_at = values_at

    def read_record(self, state, step):
        self.reads["records"] += 1
        histograms = dict.fromkeys(["response_length", "reward"], self._histogram(step))
        metrics = self._record.metrics | {"reward/mean": step / 1000}
        own = {"step": step, "fence": self.fence, "histograms": histograms, "metrics": metrics}
        return self._record.model_copy(update=own)

    def open_rollouts(self, record, **options):
        self.reads["rollouts"] += 1
        return super().open_rollouts(record, **options)

    def _histogram(self, step):
        return histogram_of(self._values_at(step))


def test_a_long_jobs_report_stays_small_and_reads_only_what_is_new(finished):
    job = LongJob(finished, lambda step: range(step, 16_000, 250))
    history = History()
    render_report(job, job.state, 1099, history)
    job.reads.clear()
    html = render_report(job, job.state, 1100, history)
    assert job.reads == {"records": 2, "rollouts": 1}
    assert len(html) < 250_000
    page = Page(html)
    total = sum(len(range(step, 16_000, 250)) for step in range(1, 1101))
    words = [title.text for title in page.part("response_length").iter("title")]
    assert sum(int(re.search(r": (\S+)", one)[1].replace(",", "")) for one in words) == total
    steps, rewards = page.curve("reward/mean")
    assert len(steps) == 138
    assert rewards == pytest.approx(steps / 1000, abs=2e-3)
    assert "the mean of 8 steps" in text(page.part("curves"))


@pytest.mark.parametrize("last", [2, 4])
def test_steps_that_were_lost_and_done_again_count_once(finished, last):
    job = LongJob(finished, lambda step: [7 if job.fence == "first" else 9])
    history = History()
    render_report(job, job.state, 3, history)
    job.fence = "second"
    assert Page(render_report(job, job.state, last, history)).bars("reward") == {9: last}


@pytest.mark.parametrize(
    "values",
    [[0], [0.35] * 8, [3, 4, 4, 200], [-1.5, 0, 1e9], [0.3, 0.1 + 0.2], [-1e308, 1e308], [1e300]],
)
def test_any_rewards_lie_within_axes_that_can_be_read(finished, values):
    job = LongJob(finished, lambda step: values)
    svg = Page(render_report(job, job.state, 2)).part("reward")
    bars = list(svg.iter("rect"))
    assert sum(int(re.search(r": (\d+)", bar[0].text)[1]) for bar in bars) == 2 * len(values)
    for bar in bars:
        assert 58 <= float(bar.get("x")) < float(bar.get("x")) + float(bar.get("width")) <= 344
    labels = [tick.text for tick in svg.findall("text[@class='tick across']")]
    assert len(set(labels)) == len(labels) > 1
