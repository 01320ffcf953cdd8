"""What the page shows of a mix's sources, plug-ins' metrics, process rewards and forks."""

import json
import random

import pytest

from rlhf.reporting.report.excerpts import GroupSampler
from tests.support.report import MARKUP, cells, drawn, evaluation, figure, readout

# Each reward of a response, with the text that is shaded before it.
EARNED = "all => all.map(one => [one.previousSibling.textContent, one.textContent])"


def browser_test(test):
    return pytest.mark.integration(pytest.mark.xdist_group("browser")(test))


def of_source(name, reward, **more):
    return {f"source/{name}/{key}": value for key, value in ({"reward/mean": reward} | more).items()}


@browser_test
def test_each_source_is_drawn_whatever_its_name_and_however_rarely_it_is_in_a_step(make_run, open_report):
    def metrics(gain):
        return [
            {"step": 1, "custom/kept/<b>": 0.25, **of_source("openai/gsm8k", 0.5 + gain, accuracy=0.5, share=1)},
            {"step": 2, **of_source(MARKUP, 2, share=0.5), **of_source("a/accuracy", 7, share=0.5)},
            {"step": 3, "custom/kept/<b>": 0.5, **of_source("openai/gsm8k", 1 + gain, accuracy=0.75, share=1)},
        ]

    page = open_report(make_run("a", metrics=metrics(0)), make_run("b", ["seed=5"], metrics(1)))
    assert drawn(page, "kept/<b>")[0] == [[1, 0.25], [3, 0.5]]
    assert drawn(page, "Reward by source") == [[[2, 2]], [[2, 7]], [[1, 0.5], [3, 1]]]
    assert drawn(page, "Share of samples by source")[2] == [[1, 1], [2, 0], [3, 1]]
    assert cells(page, "source-table") == [
        [MARKUP, "2", "–", "0%"], ["a/accuracy", "7", "–", "0%"], ["openai/gsm8k", "1", "75%", "100%"],
    ]  # fmt: skip
    page.click("#source-table button >> nth=0")
    page.select_option("#source-run", "b")
    assert drawn(page, "Reward by source") == [[[2, 7]], [[1, 1.5], [3, 2]]]
    page.select_option("#source-name", "openai/gsm8k")
    page.reload()
    assert drawn(page, "Reward of the source") == [[[1, 0.5], [3, 1]], [[1, 1.5], [3, 2]]]
    page.check("#average")
    assert drawn(page, "Reward of the source")[0] == [[1, 1], [3, 1.5]]
    assert open_report(make_run("plain")).is_hidden("#sources")


@browser_test
def test_process_rewards_stand_where_they_were_earned(make_run, open_report):
    said = [{"role": "assistant", "content": "up"}, {"role": "user", "content": "ok"}]
    said += [{"role": "assistant", "content": "a. b"}, {"role": "user", "content": "ok"}, said[0]]
    episode = {"messages": said, "response": "up\na. b\nup", "turn_rewards": [None, -0.5, 1]}
    rollouts = [
        {"response": "😀\x1b=2\n<b>=5\nso 7", "step_rewards": [[5, 0.5], [11, 0], [15, -1]], "data_source": "sums"},
        episode | {"step_rewards": [[7, -0.5], [10, 1]]},
        episode | {"step_rewards": [[5, -0.5], [10, 1]]},
        {"response": "x" * 100, "step_rewards": [[end, end / 100] for end in range(1, 101)]},
    ]
    run = make_run(overrides=["algorithm.credit=process"], rollouts=rollouts)
    page = open_report(run)
    steps, turns, within, tokens = page.locator("#group .response").all()
    assert steps.locator(".earned").evaluate_all(EARNED) == [["😀\\x1b=2", "+0.5"], ["<b>=5", "0"], ["so 7", "-1"]]
    captions = [text for text in turns.locator(".caption").all_text_contents() if text.startswith("turn")]
    assert captions == ["turn 1 · trained", "turn 2 · trained · reward -0.5", "turn 3 · trained · reward +1"]
    assert not turns.locator(".earner").count()
    assert within.locator("pre .earned").evaluate_all(EARNED) == [["up\na.", "-0.5"], [" b\nup", "+1"]]
    assert (
        tokens.locator(".earned").count() == 1 and tokens.locator(".earner").nth(24).get_attribute("title") == "+0.25"
    )
    assert "group 0 · sums" in page.text_content("#group") and "its group is flat" not in page.text_content("#group")


@pytest.mark.parametrize("seed", range(8))
def test_rewards_keep_their_places_and_their_sum_in_a_text_that_is_escaped_and_cut(make_run, seed):
    rng = random.Random(seed)
    text, placed = "", []
    for number in range(1, rng.choice([5, 400])):
        text += "".join(rng.choices("ab\n\x1b\r😀\udc80", k=rng.randrange(200))) + f"<{number}>"
        placed.append([len(text), number])
    log = make_run(rollouts=[{"response": text, "step_rewards": placed}]) / "rollouts.jsonl"
    [response] = GroupSampler(log, 1).sample([1])[0]["groups"][0]["responses"]
    shown = response["messages"][0]["text"]
    assert sum(reward for _, reward in response["marks"]) == sum(number for _, number in placed)
    for end, reward in response["marks"]:
        assert shown[:end].endswith((f"<{reward:.0f}>", "left out of the report …]\n"))


@browser_test
def test_a_forks_charts_and_summary_begin_at_its_parents_step(make_run, open_report):
    metrics = [{"step": step, "reward/mean": step} for step in range(1001, 1005)]
    fork = make_run("fork", metrics=metrics, evaluations=[evaluation(1000, 0.25), evaluation(1004, 0.5)])
    (fork / "config.yaml").write_text(
        json.dumps({"train": {"steps": 1004, "fork_from": "parent/checkpoints/step-001000"}})
    )
    page = open_report(fork)
    assert figure(page, "Reward").locator("canvas").evaluate("c => [c.chart.firstStep, c.chart.lastStep]") == [
        1000,
        1004,
    ]
    assert page.input_value("#smoothing") == "1"
    [row] = cells(page, "summary")
    assert "25% → 50%" in row[1] and "step 1000 → 1004" in row[1] and "forked at step 1,000" in row[3]
    figure(page, "Reward").locator("canvas").hover(position={"x": 5, "y": 50})
    assert readout(page)[0] == "Step 1001"
    page = open_report(make_run("parent"), fork)
    assert figure(page, "Reward").locator("canvas").evaluate("c => c.chart.firstStep") == 0
