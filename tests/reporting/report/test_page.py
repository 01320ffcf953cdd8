"""The page, in a real browser."""

import json

import numpy as np
import pytest

from rlhf.config import dump_recipe, load_recipe
from rlhf.runs.rollout_log import encode_rows
from rlhf.types import Prompt, Sample
from tests.support.report import MARKUP, cells, drawn, evaluation, figure, readout, rewards
from tests.support.runs import write_rows
from tests.support.samples import sequence

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("browser")]

TITLES = {
    "reward/mean": "Reward",
    "accuracy": "Training accuracy",
    "response_len/Correct/mean": "Length of Correct responses",
    "response_len/Incorrect/mean": "Length of Incorrect responses",
    "kl": "KL to the reference",
    "entropy": "Entropy",
    "grad_norm": "Gradient norm",
    "clip_fraction": "Clipping",
    "time/step": "Time per step",
}


def test_each_chart_draws_its_metric(make_run, open_report):
    rows = [{"step": step} | {name: 10 * index + step for index, name in enumerate(TITLES)} for step in (1, 3)]
    rows.insert(1, {"step": 2, "kl": float("nan"), "entropy": None, "loss": "text"})
    page = open_report(make_run(metrics=rows, evaluations=[evaluation(0, 0.25), evaluation(3, 0.5)]))
    for index, title in enumerate(TITLES.values()):
        assert drawn(page, title) == [[[1, 10 * index + 1], [3, 10 * index + 3]]]
    held_out = [[[0, 0.25], [3, 0.5]], [[0, 0.125], [3, 0.375]], [[0, 0.5], [3, 0.75]]]
    assert drawn(page, "Held-out accuracy, greedy") == held_out
    assert cells(page, "summary") == [
        ["run", "25% → 50% | 95% CI 37.5% to 75%", "1 → 3", "3 of 16, unfinished", "2.73 min"]
    ]


@pytest.mark.parametrize(
    ("values", "ticks"),
    [
        ((0.13, 0.92), [0, 0.2, 0.4, 0.6, 0.8, 1]),
        ((-130, 40), [-150, -100, -50, 0, 50]),
        ((1e-6, 3e-6), [1e-6, 1.5e-6, 2e-6, 2.5e-6, 3e-6]),
        ((0, 0), [0, 0.002, 0.004, 0.006, 0.008, 0.01]),
        ((7, 7), [6.6, 6.8, 7, 7.2, 7.4]),
    ],
)
def test_a_line_is_painted_where_its_axes_say_at_any_width(make_run, open_report, values, ticks):
    page = open_report(make_run(metrics=rewards(*values)))
    canvas = figure(page, "Reward").locator("canvas")
    assert canvas.evaluate("canvas => canvas.chart.ticks") == ticks
    is_blue_halfway = """(canvas, height) => {
        const {left, right, top, bottom} = canvas.chart.area;
        const [x, y] = [left + 0.75 * (right - left), bottom - height * (bottom - top)];
        const copy = new OffscreenCanvas(3, 3).getContext("2d");  // Chromium warns if one canvas is read twice
        copy.drawImage(canvas, 1 - Math.floor(x), 1 - Math.floor(y));
        const {data} = copy.getImageData(0, 0, 3, 3);
        return data.some((red, at) => at % 4 === 0 && data[at + 2] > red + 60 && data[at + 3] > 150);
    }"""
    height = (sum(values) / 2 - ticks[0]) / (ticks[-1] - ticks[0])
    for width in (1400, 500):
        page.set_viewport_size({"width": width, "height": 700})
        page.wait_for_function("canvas => canvas.width === canvas.clientWidth", arg=canvas.element_handle())
        assert canvas.evaluate(is_blue_halfway, height) and not canvas.evaluate(is_blue_halfway, height + 0.1)


def test_the_phases_add_up_to_the_step(make_run, open_report):
    times = {"time/step": 10, "time/generate": 4, "time/reward": 1, "time/train": 2}
    page = open_report(make_run(metrics=[{"step": 1, **times, "time/sync": 1}, {"step": 2, **times}]))
    assert page.locator(".phase").all_text_contents() == ["generate4", "reward1", "train2", "sync0.5", "other2.5"]


def test_any_metric_can_be_added_smoothed_and_removed(make_run, open_report):
    page = open_report(make_run(metrics=[{"step": step, "lr": lr} for step, lr in ((1, 3), (2, 9), (3, 0), (7, 5))]))
    page.get_by_label("Add a metric").select_option("lr")
    raw = [[1, 3], [2, 9], [3, 0], [7, 5]]
    assert drawn(page, "lr") == [raw]
    page.get_by_label("Smoothing").select_option("3")
    assert drawn(page, "lr") == [[[1, 6], [2, 4], [3, 4.5], [7, 5]], raw]
    page.get_by_label("Remove lr").click()
    assert figure(page, "lr").count() == 0


def test_seeds_are_averaged_when_families_are_compared(make_run, open_report):
    curves = {("grpo", 0): (1, 2), ("grpo", 1): (2, 6), ("grpo", 2): (6,), ("dr_grpo", 0): (0,), ("dr_grpo", 1): (1,)}
    runs = [
        make_run(
            f"{name}-{seed}",
            [f"algorithm.name={name}", f"seed={seed}"],
            rewards(*values),
            evaluations=[evaluation(step, value / 10) for step, value in enumerate(values)],
        )
        for (name, seed), values in curves.items()
    ]
    page = open_report(*runs)
    assert page.locator("#legend button").all_text_contents() == ["grpo", "dr_grpo"]
    assert drawn(page, "Reward")[:4] == [[[1, 3], [2, 4]], [[1, 1], [2, 2]], [[1, 6], [2, 6]], [[1, 0.5]]]
    assert cells(page, "summary")[0][1] == "30% at step 0 | seeds 10% to 60% | no later step in common"
    differences = cells(page, "differences")
    assert differences[:2] == [["seed", "0, 1, 2", "0, 1"], ["algorithm.name", "grpo", "dr_grpo"]]
    assert all(key.startswith("algorithm.") for key, *_ in differences[1:])

    canvas = figure(page, "Reward").locator("canvas")
    canvas.hover(position={"x": canvas.bounding_box()["width"] - 20, "y": 60})
    assert readout(page) == ["Step 2", ["grpo", "4", "seeds 2 to 6 · 2 of 3 runs"]]

    page.get_by_label("Average over seeds").uncheck()
    page.get_by_role("button", name="grpo-0", exact=True).click()
    assert drawn(page, "Reward") == [[[1, 2], [2, 6]], [[1, 6]], [[1, 0]], [[1, 1]]]

    page = open_report(*runs[:3])
    assert page.locator("#legend button").all_text_contents() == ["grpo-0", "grpo-1", "grpo-2"]


@pytest.mark.parametrize(
    ("kept", "note"),
    [
        ("all", "Every group of the run: 1 group in 1 step."),
        ("text", "Every group that the run logged: 1 group in 1 step. It has log.rollouts=text."),
    ],
)
def test_the_trainers_rows_show_reward_reason_and_turns(make_run, open_report, kept, note):
    prompt = Prompt(content=[{"role": "user", "content": "2+2?"}], token_ids=np.int32([1]), reference=0)
    shared = {"group": 7, "prompt": prompt, "sequences": [sequence([1], [1, 2, 3])]}
    with_tool = shared | {"sequences": [sequence([1], [1, 2, 3], action_mask=[True, False, True])]}
    turns = [{"role": "assistant", "content": "add(2, 2)"}, {"role": "tool", "content": "4"}]
    samples = [
        Sample(**with_tool, finish_reason="stop", reward=1.5, messages=turns, rewards={"math": 1}),
        Sample(**shared, finish_reason="length", reward=0, response="5", rewards={"m": 0}, details={"m": "got 5"}),
        Sample(**shared, finish_reason="stop", mask_sample=True, details={"environment": "OSError"}),
    ]
    rows = [json.loads(row) for row in encode_rows(1, samples, "data_source", with_tokens=kept == "all")]
    run = make_run(overrides=[f"log.rollouts={kept}"])
    write_rows(run / "rollouts.jsonl", rows)
    page = open_report(run)
    assert page.locator("#group > .message").all_text_contents() == ["user2+2?", "reference0"]
    assert [response.locator("> *").all_text_contents() for response in page.locator(".response").all()] == [
        ["Reward 1.5", "2 tokens", "assistantturn 1 · trained · 2 tokensadd(2, 2)", "toolcontext4", "math: 1"],
        ["Reward 0", "3 tokens · truncated", "5", "m: 0got 5"],
        ["Unscored", "3 tokens · kept out of the loss", "The log holds no text.", "environment: no scoreOSError"],
    ]
    assert page.text_content("#sample-note") == note


def test_a_run_that_logs_no_rollouts_says_so(make_run, open_report):
    assert (
        open_report(make_run(overrides=["log.rollouts=none"])).text_content("#sample-note").endswith("rollouts=none.")
    )


def test_groups_are_found_by_run_step_kind_and_text(make_run, open_report):
    groups = {(1, "early"): (0, 1), (2, "right"): (1, 1), (2, "mixed"): (0, 1), (2, "wrong"): (0, None)}
    rows = [
        {"step": step, "group": name, "prompt": name, "response": f"Says {name}", "reward": reward}
        for (step, name), values in groups.items()
        for reward in values
    ]
    page = open_report(make_run("a", metrics=rewards(0, 0), rollouts=rows), make_run("b", rollouts=[{"group": 5}]))
    listed = page.locator(".excerpt").all_text_contents
    assert listed() == ["right", "mixed", "wrong"]
    page.get_by_role("button", name="wrong").click()
    assert page.locator(".response pre").all_text_contents() == ["Says wrong"] * 2
    page.select_option("#group-step", label="All steps")
    for kind, names in (
        ("All Correct", ["right"]),
        ("Some unscored", ["wrong"]),
        ("Rewards differ", ["early", "mixed"]),
    ):
        page.select_option("#group-kind", kind)
        assert listed() == names
    page.get_by_label("Search the text").fill("says EARLY")
    assert listed() == ["early"]
    page.get_by_label("Search the text").fill("")
    page.select_option("#group-kind", "All groups")
    page.select_option("#group-run", "b")
    assert listed() == ["Group 5"]


def test_a_sample_is_stated(make_run, open_report, monkeypatch):
    monkeypatch.setattr("rlhf.reporting.report.page.GROUP_CHARACTERS", 3000)
    rows = [{"step": step, "group": group, "response": "x" * 1000} for step in range(1, 31) for group in range(4)]
    page = open_report(make_run(metrics=rewards(*[0] * 30), rollouts=rows))
    assert page.text_content("#sample-note").startswith("A sample: 3 of the run's 30 steps, and 3 of their 12 groups")
    assert page.locator("#group-step option").all_text_contents() == ["All steps", "Step 1", "Step 17", "Step 30"]


def test_text_stays_text(make_run, open_report):
    name = "<b>&amp;$data"
    row = dict.fromkeys(("group", "prompt", "reference"), MARKUP) | {"details": {MARKUP: MARKUP}}
    run = make_run(
        name,
        ["data.system_prompt='<img src=x>'"],
        metrics=[{"step": 1, MARKUP: 1, "__proto__": 2}],
        rollouts=[row | {"response": f"\n  {MARKUP}\u202e\x00\ud800"}],
        evaluations=[evaluation(0, 0.5, MARKUP)],
    )
    page = open_report(run, make_run("other"))
    page.get_by_label("Add a metric").select_option(MARKUP)
    assert drawn(page, MARKUP) == [[[1, 1]]]
    assert page.locator("#group pre").all_text_contents() == [MARKUP, MARKUP, f"\n  {MARKUP}\\u202e\\x00\\ud800"]
    assert page.text_content(".verdict") == f"{MARKUP}: no score{MARKUP}"
    assert cells(page, "differences") == [["data.system_prompt", "<img src=x>", "Be brief."]]
    assert page.title() == f"{name} and other · RLHF report"
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


def test_a_run_that_has_only_begun(make_run, open_report):
    page = open_report(make_run(metrics=None))
    assert cells(page, "summary") == [["run", "–", "0 of 16, unfinished", "0 s"]]
    assert "algorithm.log_kl" in page.text_content("#unlogged")
    assert page.text_content("#sample-note") == "This run has no rollouts of a finished step."


@pytest.mark.parametrize("width", [340, 800])
def test_a_narrow_window_does_not_scroll_sideways(make_run, open_report, width):
    long = "w" * 200
    rows = [{"prompt": long, "response": long, "details": {long: long}}] * 64
    page = open_report(make_run(long, [f"data.system_prompt={long}"], rollouts=rows), make_run("b"))
    page.click("summary")
    page.set_viewport_size({"width": width, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
    assert page.locator("#group").evaluate("node => node.scrollWidth <= node.clientWidth")


def test_the_charts_follow_the_colour_scheme(make_run, open_report):
    page = open_report(make_run())
    colours = "() => [getComputedStyle(document.body).backgroundColor, document.querySelector('canvas').toDataURL()]"
    light = page.evaluate(colours)
    page.emulate_media(color_scheme="dark")
    page.wait_for_function(f"light => ({colours})().every((colour, index) => colour !== light[index])", arg=light)
    assert drawn(page, "Reward") == [[[1, 0.5]]]


def test_an_offline_run_has_its_own_charts_and_no_groups(make_run, open_report):
    metrics = [{"step": step, "loss": 0.7 / step, "accuracy": step / 4, "epoch": step / 2} for step in (1, 2)]
    figures = [{"rows": 9, "loss": 0.7, "accuracy": 0.0}, {"rows": 9, "loss": 0.4, "accuracy": 0.8}]
    held_out = [{"step": 2 * at, "sets": {"eval": one | {"interval": [0, 0.9]}}} for at, one in enumerate(figures)]
    run = make_run(metrics=metrics, evaluations=held_out)
    (run / "config.yaml").write_text(dump_recipe(load_recipe("offline/dpo")))
    page = open_report(run)
    assert drawn(page, "Loss") == [[[1, 0.7], [2, 0.35]]] and drawn(page, "Accuracy on pairs") == [
        [[1, 0.25], [2, 0.5]]
    ]
    assert drawn(page, "Held-out loss") == [[[0, 0.7], [2, 0.4]]]
    assert drawn(page, "Held-out accuracy on pairs")[0] == [[0, 0], [2, 0.8]]
    assert figure(page, "Entropy").count() == 0 and not page.locator("#groups").is_visible()
    assert cells(page, "summary")[0][1:3] == ["0.7 → 0.4", "0% → 80% | 95% CI 0% to 90%"]
