"""Held-out responses: which of them the page holds, and how it shows them."""

import json
import re
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlhf
from rlhf.reporting.report.excerpts import sample_held_out
from rlhf.runtime.errors import InputError
from tests.support.report import MARKUP, cells, evaluation
from tests.support.runs import live_settings, read_rows, write_rows

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("browser")]


def answer(step, row, reward, **more):
    text = {"prompt": f"Ask {row}", "response": f"Says {row} at {step}"}
    return {"step": step, "set": "test", "row": row, "greedy": True, **text, "reward": reward, "details": {}} | more


def answers(table, **more):
    """`table` has each step's rewards, by row."""
    return [answer(step, row, reward, **more) for step, values in table.items() for row, reward in enumerate(values)]


@pytest.fixture
def evaluated(make_run):
    def make(rows, name="run", metric="accuracy"):
        rows = sorted(rows, key=lambda row: row["step"])
        steps = dict.fromkeys(row["step"] for row in rows)
        return make_run(name, evaluations=[evaluation(step, 0.5) | {"metric": metric} for step in steps], held=rows)

    return make


def listed(page):
    return page.locator("#held-list .marks").evaluate_all("all => all.map(one => one.innerText.replace('\\n', ' '))")


def tabs(page):
    return page.locator("#held-kinds button").all_text_contents()


def test_failures_come_first_and_what_got_worse_is_shown_before_and_after(evaluated, open_report):
    rows = answers({0: [1, 0, 0, 1, 1], 4: [1, 1, 1, 1, 1], 8: [1, 1, 0, 0, None]})
    rows += answers({0: [0], 8: [1]}, set="other") + answers({0: [1], 8: [1]}, greedy=False)
    rows += answers({0: [1], 8: [0]}, greedy=False)
    page = open_report(evaluated(rows))
    assert page.text_content("#held-note") == "All of test: 5 prompts at 3 evaluations."
    assert tabs(page) == ["All 5", "Failed 2", "Got worse 1", "Got better 1", "Unscored 1"]
    assert listed(page) == [
        "Row 3 ▼ Correct → Incorrect",
        "Row 2 Incorrect",
        "Row 0 Correct",
        "Row 1 ▲ Incorrect → Correct",
        "Row 4 Correct → unscored",
    ]
    page.click("#held-kinds >> text=Got worse")
    assert page.locator("#held pre").all_text_contents() == ["Ask 3", "Says 3 at 0", "Says 3 at 8"]
    before, after = (side.bounding_box() for side in page.locator(".side").all())
    assert before["y"] == after["y"] and before["x"] + before["width"] < after["x"]

    page.click("#held-list button")
    page.select_option("#held-before", "4")
    page.reload()
    assert [row[:5] for row in listed(page)] == ["Row 2", "Row 3"]
    assert page.locator("#held pre").all_text_contents() == ["Ask 3", "Says 3 at 4", "Says 3 at 8"]
    page.fill("#held-search", "SAYS 2 at 4 ")
    assert listed(page) == ["Row 2 ▼ Correct → Incorrect"]
    page.fill("#held-search", "")
    page.select_option("#held-before", "0")
    page.select_option("#held-mode", "sampled")
    assert listed(page) == ["Row 0 ▼ 100% → 50% Correct"]
    assert page.locator(".side .outcome").all_text_contents() == ["Reward 1", "Reward 1", "Reward 0", "Reward 1"]
    page.select_option("#held-set", "other")
    assert (listed(page), page.text_content("#held")) == ([], "No such prompt is in the page.")
    page.select_option("#held-after", "0")
    assert (tabs(page), listed(page)) == (["All 1", "Failed 1"], ["Row 0 Incorrect"])


def test_prompts_are_compared_by_the_runs_metric(evaluated, open_report):
    rows = answers({0: [1.2, 0.2], 1: [0.2, 1.2]})
    rows = [row | {"rewards": {"style": 2 - row["reward"]}} for row in rows]
    page = open_report(evaluated(rows, "a", "reward"), evaluated(rows, "b", "reward/style"))
    assert tabs(page) == ["All 2", "Below the mean 1", "Got worse 1", "Got better 1"]
    assert listed(page) == ["Row 0 ▼ 1.2 → 0.2", "Row 1 ▲ 0.2 → 1.2"]
    assert page.locator("#held .correct").count() == 0
    page.select_option("#held-run", "b")
    assert listed(page) == ["Row 1 ▼ 1.8 → 0.8", "Row 0 ▲ 0.8 → 1.8"]


def test_what_is_left_out_is_stated_and_still_counted(evaluated, open_report, monkeypatch):
    monkeypatch.setattr("rlhf.reporting.report.page.HELD_OUT_CHARACTERS", 12_000)
    table = {step: [int(step < 3 or row < 40) for row in range(50)] for step in range(4)}
    page = open_report(evaluated(answers(table, response="x" * 1000)))
    assert page.text_content("#held-note").startswith("A sample of test: 5 of 50 prompts, at 2 of 4 evaluations.")
    assert tabs(page) == ["All 50", "Failed 10", "Got worse 10", "Got better 0"]
    page.click("#held-kinds >> text=Got worse")
    assert page.text_content("#held-count").startswith("4 of 10 are in the page")


def test_text_stays_text_and_a_conversation_is_one(evaluated, open_report):
    turns = [{"role": "assistant", "content": MARKUP}, {"role": "tool", "content": "w" * 300}]
    text = dict.fromkeys(("set", "prompt", "reference"), MARKUP) | {"details": {MARKUP: MARKUP}}
    page = open_report(evaluated([answer(0, 0, 1, response=MARKUP, **text), answer(1, 0, 0, messages=turns, **text)]))
    assert page.locator("#held pre").all_text_contents() == [*[MARKUP] * 4, "w" * 300]
    assert (page.locator("img").count(), page.locator("#held .trained").count()) == (0, 0)
    page.set_viewport_size({"width": 390, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")


def test_older_runs_and_folders_of_rlhf_eval_open(make_run, open_report, tmp_path):
    old = make_run(evaluations=[evaluation(1, 0.25)])
    assert open_report(old).locator("nav a:visible").all_text_contents() == ["Curves", "Groups", "Recipe"]
    (scored := tmp_path / "scored").mkdir()
    (scored / "eval.json").write_text(json.dumps({"model": "a/model", "sets": evaluation(0, 0.5)["sets"]}))
    assert cells(open_report(old, scored), "summary")[1][:2] == ["scored | a/model", "50% | 95% CI 37.5% to 75%"]
    write_rows(scored / "eval_samples.jsonl", answers({0: [1, 0]}))
    page = open_report(scored)
    assert page.locator("nav a:visible").all_text_contents() == ["Held-out responses"]
    assert listed(page) == ["Row 1 Incorrect", "Row 0 Correct"]


def test_a_damaged_row_is_named_and_an_unfinished_evaluation_is_left_out(evaluated, report_of):
    log = evaluated(answers({0: [1]})) / "eval_samples.jsonl"
    whole = log.read_text()
    log.write_text(whole + json.dumps(answer(2, 0, 1)) + '\n{"step": 2, "se')
    assert sample_held_out(log, [0], None, "accuracy", 10**6)["sets"][0]["steps"] == [0]
    log.write_text(whole + '{"step": 0, "reward": 1}\n')
    with pytest.raises(InputError, match=r"eval_samples\.jsonl, line 2 is damaged: it has no 'set'"):
        report_of(log.parent)


def test_a_row_whose_prompt_changed_is_not_compared_with_its_old_self(evaluated):
    log = evaluated([answer(0, 0, 1), answer(1, 0, 0, prompt="Another")]) / "eval_samples.jsonl"
    [shown] = sample_held_out(log, [0, 1], None, "accuracy", 10**6)["sets"]
    assert (shown["total"], shown["modes"]["greedy"]["0-1"]) == (2, {"worse": 0, "better": 0})


def test_a_large_log_keeps_its_first_best_and_last_step_in_little_memory(evaluated):
    rows = [
        answer(step, at // 20, at % 2, greedy=False, response="x" * 1000) for step in range(99) for at in range(100)
    ]
    log = evaluated(rows) / "eval_samples.jsonl"
    tracemalloc.start()
    [shown] = sample_held_out(log, range(99), 37, "accuracy", 50_000)["sets"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert shown["steps"] == [0, 37, 98] and len(json.dumps(shown)) < 80_000 and peak < log.stat().st_size / 20
    kept = shown["prompts"][0]["answers"]["sampled 37"]
    assert (kept["count"], kept["score"], [one["reward"] for one in kept["responses"]]) == (20, 0.5, [0] * 4 + [1] * 4)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.sampled_from([None, -1, 0, 0.5])] * 2), min_size=1, max_size=30), st.integers(1, 9000))
def test_the_totals_are_of_all_prompts_whatever_fits(tmp_path_factory, pairs, characters):
    log = tmp_path_factory.getbasetemp() / "totals.jsonl"
    write_rows(log, answers(dict(enumerate(zip(*pairs, strict=True)))))
    [shown] = sample_held_out(log, [0, 1], None, "reward", characters)["sets"]
    worse = {row for row, (old, new) in enumerate(pairs) if None not in (old, new) and new < old}
    assert (shown["total"], shown["modes"]["greedy"]["0-1"]["worse"]) == (len(pairs), len(worse))
    assert len(worse & {one["row"] for one in shown["prompts"]}) >= min(len(worse), len(shown["prompts"]) * 3 // 5)
    for prompt in shown["prompts"]:
        assert tuple(prompt["answers"][f"greedy {step}"]["score"] for step in (0, 1)) == pairs[prompt["row"]]


def test_a_real_run_and_a_real_evaluation(tiny, tmp_path, open_report):
    settings = live_settings(tiny(), tmp_path, train={"steps": 2, "keep_best": True}, eval={"every": 1})
    settings["data"]["eval"] = settings["data"]["train"]
    run = rlhf.train(rlhf.load_recipe(settings))
    rlhf.evaluate(rlhf.load_recipe(settings | {"output_dir": str(tmp_path / "scored")}))
    first, _, last = (row["sets"]["eval"]["sampled"] for row in read_rows(run / "eval.jsonl"))
    logged = {}
    for row in read_rows(run / "eval_samples.jsonl"):
        if not row["greedy"]:
            logged.setdefault(row["row"], {}).setdefault(row["step"], []).append(row)
    means = {row: [sum(one["reward"] for one in steps[step]) / 4 for step in (0, 2)] for row, steps in logged.items()}
    gains = {row: round(after - before, 6) for row, (before, after) in means.items()}

    page = open_report(run, tmp_path / "scored")
    trained, scored = cells(page, "summary")
    low, high = last["intervals"]["reward"]
    figures = [first["reward"], last["reward"], 95, low, high]
    assert list(map(float, re.findall(r"[\d.]+", trained[2]))) == pytest.approx(figures, abs=1e-3)
    assert f"best: step {json.loads((run / 'best' / 'best.json').read_text())['step']} (" in trained[4]
    assert float(scored[2].split()[0]) == pytest.approx(first["reward"], abs=1e-3)
    page.select_option("#held-mode", "sampled")
    for kind, sign in (("Got worse", -1), ("Got better", 1)):
        page.click(f"#held-kinds >> text={kind}")
        rows = [int(entry.split()[1]) for entry in listed(page)]
        assert set(rows) == {row for row, gain in gains.items() if gain * sign > 0}
    for side, step in zip(page.locator(".side").all(), (0, 2), strict=True):
        responses = [one["response"] for one in logged[rows[0]][step] if one["response"]]
        assert sorted(side.locator("pre").all_text_contents()) == sorted(responses)
