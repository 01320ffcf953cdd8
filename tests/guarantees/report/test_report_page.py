"""The report page works as any page does, and says only what is true of its runs."""

import pytest
from playwright.sync_api import expect

import rlhf
from tests.support.commands import run_command
from tests.support.report import cells, drawn, evaluation, figure, rewards
from tests.support.runs import live_settings, merge, write_rows

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("browser")]

EPISODE = [
    {"role": "assistant", "content": "Is it 4?"},
    {"role": "user", "content": "Higher."},
    {"role": "assistant", "content": "Is it 7?"},
]
IN_VIEW = """() => [...document.querySelectorAll("figure")]
    .map(one => [one.firstChild.textContent, Math.round(one.getBoundingClientRect().top)])
    .filter(([, top]) => top > -200 && top < innerHeight)"""


def answer(step, row, reward, **more):
    text = {"prompt": f"Ask {row}", "response": f"Says {row} at {step}"}
    return {"step": step, "set": "test", "row": row, "greedy": True, **text, "reward": reward} | more


@pytest.fixture
def evaluated(make_run):
    def make(table, name="run", **logs):
        held = [answer(step, row, reward) for step, values in table.items() for row, reward in enumerate(values)]
        return make_run(name, **{"evaluations": [evaluation(step, 0.5) for step in table], "held": held} | logs)

    return make


@pytest.fixture
def whole(evaluated):
    """A run with every section, and responses that are longer than their panes."""
    names = ("reward/mean", "entropy", "grad_norm", "kl", "own")
    metrics = [{"step": step} | dict.fromkeys(names, step % 3) for step in range(1, 30)]
    rollouts = [{"step": 29, "group": at // 30, "response": f"Says {at}", "reward": at % 2} for at in range(60)]
    held = [answer(step, 0, 1, response=f"Says {at}") for step in (0, 29) for at in range(8)]
    held = [row | {"response": row["response"] + "\nmore" * 9} for row in held]
    return evaluated({0: [], 29: []}, metrics=metrics, rollouts=rollouts, held=held)


def test_tab_visits_every_control_and_leaves_the_page(whole, open_report):
    page = open_report(whole)
    stops = """() => [...document.querySelectorAll("a, select, input, button, canvas, summary, [tabindex]")]
        .filter(one => one.tabIndex >= 0 && one.checkVisibility())"""
    count = len(page.evaluate(f"({stops})().map(one => one.id)"))
    for key, order in (("Tab", range(count)), ("Shift+Tab", range(count - 2, -1, -1))):
        for place in order:
            page.keyboard.press(key)
            assert page.evaluate(f"({stops})().indexOf(document.activeElement)") == place
    assert count > 20


@pytest.mark.parametrize("pane", ["#held", "#group"])
def test_a_pane_scrolls_and_copies_by_the_keyboard(whole, open_report, pane):
    page = open_report(whole)
    page.focus(pane)
    page.keyboard.press("PageDown")
    expect(page.locator(pane)).not_to_have_js_property("scrollTop", 0)
    page.locator(f"{pane} .response pre").first.evaluate("text => getSelection().selectAllChildren(text)")
    page.keyboard.press("Control+c")
    page.focus("#group-search")
    page.keyboard.press("Control+v")
    assert page.input_value("#group-search").startswith("Says 0")


@pytest.mark.parametrize("size", [{"width": 1400, "height": 600}, {"width": 390, "height": 844}])
def test_a_reload_and_back_keep_the_same_charts_in_view(whole, open_report, size):
    page = open_report(whole)
    page.set_viewport_size(size)
    page.select_option("#more", "own")
    page.select_option("#smoothing", "5")
    figure(page, "own").scroll_into_view_if_needed()
    before = page.evaluate(IN_VIEW)
    assert "own" in dict(before) and page.evaluate("scrollY") > 0
    page.reload()
    assert page.evaluate(IN_VIEW) == before
    page.get_by_role("link", name="Recipe").evaluate("link => link.click()")
    assert page.evaluate(IN_VIEW) != before
    page.go_back()
    assert page.evaluate(IN_VIEW) == before


def test_a_held_out_search_finds_only_what_is_shown(evaluated, open_report):
    page = open_report(evaluated({0: [1, 0], 4: [1, 1], 8: [1, 1]}))
    for words, found in (("says 1 at 0", 1), ("says 1 at 4", 0), ("at 8", 2)):
        page.fill("#held-search", words)
        assert page.text_content("#held-count").startswith(f"{found} found")


@pytest.mark.parametrize(
    ("overrides", "values", "logged", "status"),
    [
        ([], (1, 0), {}, "trained"),
        ([], (1, 1), {}, "not trained"),
        (["algorithm.kl_coef=0.1"], (1, 1), {}, "trained"),
        (["algorithm.name=ppo"], (1, 1), {}, "trained"),
        (["algorithm.name=dapo"], (1, 1), {"not_trained": "flat"}, "not trained"),
    ],
)
def test_only_episodes_that_gave_a_gradient_are_marked_trained(
    make_run, open_report, overrides, values, logged, status
):
    page = open_report(
        make_run("run", overrides, rollouts=[{"messages": EPISODE, "reward": r} | logged for r in values])
    )
    assert page.locator("#group .caption b").all_text_contents() == [status] * 4


def test_a_plugin_may_train_on_a_flat_group(make_run, open_report):
    run = make_run("run", rollouts=[{"messages": EPISODE, "reward": 1}] * 2)
    (run / "config.yaml").write_text("algorithm: {name: own, plugin: own.py, norm_mean: group}")
    assert open_report(run).locator("#group .caption b").all_text_contents() == ["trained"] * 4


def test_dpo_and_rl_keep_their_own_accuracy_on_one_page(make_run, open_report):
    rl = make_run("rl", metrics=[{"step": 1, "reward/mean": 0.25, "accuracy": 0.25, "loss": 0}])
    dpo = make_run("dpo", metrics=[{"step": 1, "accuracy": 0.75, "loss": 0.5}], recipe="offline/dpo")
    page = open_report(rl, dpo)
    assert drawn(page, "Training accuracy") == [[[1, 0.25]]]
    assert drawn(page, "Accuracy on pairs") == [[[1, 0.75]]] and drawn(page, "Loss") == [[[1, 0.5]]]
    assert [row[1:3] for row in cells(page, "summary")] == [["0.25", "–"], ["–", "0.5"]]


def test_a_phone_shows_every_value_of_a_comparison(make_run, open_report):
    sets = {"test": {"prompts": 9, "sampled": {"accuracy": 0.5, "pass@4": 0.75, "maj@4": 0.625}}}
    metrics = [{"step": 1, "reward/mean": 0.5, "time/step": 42}]
    logs = {"metrics": metrics, "evaluations": [{"step": 1, "metric": "accuracy", "sets": sets}]}
    page = open_report(make_run("a", **logs), make_run("b", ["algorithm.name=rloo"], **logs))
    wide = page.locator("#summary .value:visible").all_text_contents()
    page.set_viewport_size({"width": 390, "height": 844})
    page.reload()
    assert page.locator("#summary .value:visible").all_text_contents() == wide and {"42 s", "pass@4 75%"} < set(wide)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_held_out_episode_tells_the_model_from_its_environment(evaluated, open_report):
    page = open_report(evaluated({0: []}, held=[answer(0, 0, 1, messages=EPISODE)]))
    assert page.locator("#held .caption").all_text_contents() == ["turn 1 · model", "context", "turn 2 · model"]


@pytest.mark.parametrize("kind", ["All", "Failed"])
def test_another_run_keeps_the_chosen_prompt(evaluated, open_report, kind):
    page = open_report(evaluated({0: [0, 0, 0]}, "a"), evaluated({0: [0, 0, 1]}, "b"))
    page.click(f"#held-kinds >> text={kind}")
    page.click("#held-list >> text=Ask 2")
    page.select_option("#held-run", "b")
    assert page.locator("#held pre").first.text_content() == "Ask 2"
    page.go_back()
    assert (page.input_value("#held-run"), page.locator("#held pre").first.text_content()) == ("a", "Ask 2")


def test_a_bonus_is_not_correct_and_failures_are_counted(evaluated, open_report):
    held = [answer(0, 0, 0.1, correct=False), answer(0, 1, None, correct=False, failure="response")]
    greedy = {"accuracy": 0.0, "samples": 9, "unscored": 1, "outages": 0}
    sets = {"test": {"prompts": 9, "dropped_prompts": 2, "greedy": greedy}}
    page = open_report(evaluated({}, metrics=rewards(), held=held, evaluations=[{"step": 0, "sets": sets}]))
    assert page.locator("#held-kinds button").all_text_contents() == ["All 2", "Failed 2"]
    assert cells(page, "summary")[0][1].endswith("1 unscored, 2 dropped")


def test_a_resume_shows_both_rates_and_no_change_across_other_rows(tiny, tmp_path, open_report):
    def held_out(word):
        return {"eval": write_rows(tmp_path / "held.jsonl", [{"prompt": word}])}

    settings = live_settings(tiny(), tmp_path, train={"steps": 1}, eval={"metric": "reward"})
    rlhf.train(merge(settings, {"data": held_out("w30")}))
    run = rlhf.train(merge(settings, {"data": held_out("w31"), "optimizer": {"lr": 0.002}, "train": {"steps": 3}}))
    page = open_report(run)
    assert page.text_content("#shared div:has(dt:text-is('optimizer.lr')) dd") == "0.01 until step 1, then 0.002"
    assert "changed: optimizer.lr after step 1" in page.text_content("#summary")
    charts = figure(page, "Held-out reward, greedy").locator("canvas")
    steps = charts.evaluate_all("all => all.map(one => one.chart.datasets[0].data.map(({x}) => x))")
    assert steps == [[0, 1], [3]] and not page.is_visible("#held-before")


def test_only_a_report_is_overwritten(make_run, tmp_path):
    run, own = make_run(), tmp_path / "index.html"
    own.write_text("<h1>My results</h1>")
    status, output = run_command("report", run, "--out", own)
    assert status == 2 and "is not a report" in output and own.read_text() == "<h1>My results</h1>"
    assert [run_command("report", run, "--out", tmp_path / "report.html")[0] for _ in range(2)] == [0, 0]
