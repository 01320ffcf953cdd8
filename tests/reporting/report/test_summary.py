"""The figures at the top of the page, the marks on its charts, and what it keeps secret."""

import json

import pytest

from reward_server.secrets import for_sharing
from rlhf.config import dump_recipe, load_recipe
from rlhf.reporting.report.page import read_recipe
from rlhf.runtime.errors import InputError
from tests.support.report import cells, drawn, evaluation, figure, readout, rewards

pytestmark = pytest.mark.xdist_group("browser")

WARNING_PIXELS = """canvas => {
    const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const columns = new Set();
    for (let at = 0; at < data.length; at += 4)
        if (data[at] > data[at + 2] + 100 && data[at + 3] > 100) columns.add((at / 4) % canvas.width);
    return [...columns].map(x => Math.round(canvas.chart.stepAt(x)));
}"""


def sampled(step, metric, **figures):
    return {"step": step, "metric": metric, "sets": {"test": {"prompts": 9, "sampled": figures}}}


def shaped(step, value, metric="reward"):
    figures = {metric: value, "intervals": {metric: [value - 0.1, value + 0.1]}, "pass@4": 1.0}
    return sampled(step, metric, accuracy=1.0, interval=[0.7, 1.0], **figures)


def keep_best(run, **best):
    (run / "best").mkdir()
    (run / "best" / "best.json").write_text(json.dumps(best))
    return run


@pytest.mark.integration
def test_an_old_evaluation_is_not_shown_as_the_latest(make_run, open_report):
    logs = {"start": [0], "behind": [0, 2], "current": [0, 3]}
    runs = [
        make_run(name, [f"optimizer.lr={at + 1}"], rewards(1, 1, 1), None, [evaluation(s, 0.25 + s / 8) for s in steps])
        for at, (name, steps) in enumerate(logs.items())
    ]
    page = open_report(*runs)
    assert [row[1] for row in cells(page, "summary")] == [
        "25% at step 0 | 95% CI 12.5% to 50% | not evaluated since",
        "25% → 50% | 95% CI 37.5% to 75% | step 0 → 2",
        "25% → 62.5% | 95% CI 50% to 87.5%",
    ]


def test_a_familys_summary_is_of_the_steps_that_its_seeds_share(make_run, open_report):
    runs = [
        make_run(
            str(seed),
            [f"seed={seed}"],
            [{"step": step, "reward/mean": step + seed, "time/step": 10} for step in range(1, last + 1)],
            evaluations=[evaluation(step, (step + seed) / 10) for step in evaluated],
        )
        for seed, last, evaluated in ((0, 3, (0, 2, 3)), (2, 6, (0, 2, 4, 6)))
    ]
    page = open_report(*runs)
    page.check("#average")
    assert cells(page, "summary")[0][1:] == [
        "10% → 30% | seeds 20% to 40% | step 0 → 2",
        "2 → 4 | seeds 3 to 5 | up to step 3",
        "3–6 of 16, unfinished",
        "30 s | up to step 3",
    ]


@pytest.mark.integration
@pytest.mark.parametrize(("metric", "title"), [("reward", "reward"), ("reward/judge", "judge reward")])
def test_the_headline_follows_the_runs_metric(make_run, open_report, metric, title):
    evaluations = [shaped(0, 0.3, metric) | {"metric": "accuracy"}, shaped(1, 0.8, metric)]
    run = make_run(evaluations=evaluations, rollouts=[{"reward": 0.2}, {"reward": 1.2}])
    page = open_report(run)
    assert page.locator("#group h3").last.text_content() == "Responses · mean reward 0.7"
    assert (page.locator(".correct").count(), page.locator(".ahead").count()) == (0, 1)
    assert cells(page, "summary")[0][1] == "0.3 → 0.8 | 95% CI 0.7 to 0.9"
    assert drawn(page, f"Held-out {title}, sampled")[:2] == [[[0, 0.3], [1, 0.8]], [[0, 0.2], [1, 0.7]]]
    assert "100%" not in page.inner_text("main")

    page = open_report(run, make_run("other", ["optimizer.lr=1"], evaluations=[sampled(1, "accuracy", accuracy=0.5)]))
    assert [row[2] for row in cells(page, "summary")] == ["–", "50% | step 1"]


def test_a_stored_run_that_names_no_metric_is_judged_by_its_rewards(make_run, open_report):
    figures = [{"accuracy": 1.0, "interval": [0.7, 1.0], "reward": reward} for reward in (0.3, 0.8)]
    rows = [{"step": step, "sets": {"test": {"greedy": one}}} for step, one in enumerate(figures)]
    assert cells(open_report(make_run(evaluations=rows)), "summary")[0][1] == "0.3 → 0.8"


def test_votes_epochs_and_the_best_step(make_run, open_report):
    evaluations = [
        sampled(step, "accuracy", accuracy=value, **{"pass@2": 0, "pass@16": value + 0.3, "maj@16": value + 0.1})
        for step, value in enumerate((0.2, 0.6, 0.5))
    ]
    run = make_run(metrics=[{"step": step, "data/epoch": step / 4} for step in (1, 2)], evaluations=evaluations)
    (run / "config.yaml").write_text("train: {steps: null, epochs: 2}")
    page = open_report(keep_best(run, step=1, metric="accuracy", value=0.6))
    votes, progress = "pass@16 50% → 80% | maj@16 30% → 60%", "2 | epoch 0.5 of 2 | best: step 1 (60%)"
    assert cells(page, "summary")[0][1:5] == ["20% → 50%", votes, "–", progress]
    figure(page, "Held-out accuracy, sampled").locator("canvas").press("ArrowLeft")
    assert readout(page) == ["Step 1", ["run", "60%", "best"]]
    page.select_option("#more", "eval/test/sampled/maj@16")
    assert drawn(page, "Held-out maj@16, sampled") == [[[0, 0.3], [1, 0.7], [2, 0.6]]]


@pytest.mark.parametrize("best", [{}, {"step": "x", "metric": "reward", "value": 1}])
def test_a_damaged_record_of_the_best_step_is_named(make_run, report_of, best):
    with pytest.raises(InputError, match=r"best\.json is damaged"):
        report_of(keep_best(make_run(), **best))


@pytest.mark.integration
def test_the_held_out_result_is_in_sight_on_a_phone(make_run, open_report):
    name, evaluations = "a-long-name-" * 6, [evaluation(0, 0.25), evaluation(1, 0.5)]
    runs = [make_run(f"{at}{name}", [f"seed={at}"], evaluations=evaluations) for at in range(2)]
    for shown in (runs[:1], runs):
        page = open_report(*shown)
        page.set_viewport_size({"width": 390, "height": 700})
        for cell in page.locator("td.headline").all():
            box = cell.bounding_box()
            assert 0 <= box["x"] < box["x"] + box["width"] <= 390 and box["y"] + box["height"] <= 700
            assert "accuracy" in cell.evaluate("cell => getComputedStyle(cell, '::before').content")
        assert page.locator("#summary").evaluate("table => table.scrollWidth <= table.parentNode.clientWidth")


def test_what_is_not_finite_is_marked(make_run, open_report):
    rows = [{"grad_norm": 1}, {"nonfinite_updates": 1}, {"grad_norm": 2, "kl": float("inf")}, {"grad_norm": 1}]
    page = open_report(make_run(metrics=[{"step": step, **row} for step, row in enumerate(rows, 1)]))
    assert "gradient not finite in 1 step" in cells(page, "summary")[0][2]
    for title, step in (("Gradient norm", 2), ("KL to the reference", 3)):
        assert figure(page, title).locator(".warning").text_content() == f"✕ not finite at step {step}"
        canvas = figure(page, title).locator("canvas")
        assert set(canvas.evaluate(WARNING_PIXELS)) == {step}
        canvas.press("Home")
        canvas.press("ArrowRight")
        assert readout(page) == [f"Step {step}", ["run", "not finite", ""]]


def test_options_named_like_secrets_are_masked(make_run, open_report):
    names = "judge_token openai_key api_keys OPENAI_API_KEY apiKey x-api-key apikey2 token_of_judge client_secrets"
    options = {name: f"hunter{at}" for at, name in enumerate([*names.split(), "db_passwd", "credentials", "auth"])}
    options |= {"access_tokens": ["hunter"], "keys": {"a": "hunter"}, "password": 123456}
    run = make_run()
    (run / "config.yaml").write_text(json.dumps({"options": options, "hf_token": "hunter"}))
    page = open_report(run)
    assert page.locator("#shared dd").all_text_contents() == ["***"] * (len(options) + 1)
    assert "hunter" not in page.content()


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (["--judge-token", "s", "--max-tokens", "9"], ["--judge-token", "***", "--max-tokens", "9"]),
        ("serve --openai-key s --max-tokens 9", "serve --openai-key *** --max-tokens 9"),
        ("--env=JUDGE_TOKEN=s=1 A=b", "--env=JUDGE_TOKEN=*** A=b"),
        ('{"api_keys": "s t", "n": 1}', '{"api_keys": ***, "n": 1}'),
        ("Authorization: Bearer s", "Authorization: Bearer ***"),
        ("X-Api-Key: s", "X-Api-Key: ***"),
        ({"api_key_env": "KEY", "stop_tokens": ["a"], "monkey": "b", "tokenizer": "c"}, None),
        ("The key: be brief.", None),
    ],
)
def test_secrets_inside_values(value, shown):
    assert for_sharing(value) == (shown or value)


@pytest.mark.parametrize("recipe", ["quickstart", "offline/dpo"])
def test_no_key_of_a_plain_recipe_is_masked(tmp_path, recipe):
    (tmp_path / "config.yaml").write_text(dump_recipe(load_recipe(recipe)))
    assert not [key for key, value in read_recipe(tmp_path / "config.yaml").items() if "***" in value]
