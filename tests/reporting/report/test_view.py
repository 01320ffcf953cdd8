"""The page in use: its address, its readout, hidden runs, search and the keyboard."""

import pytest

from tests.support.report import cells, drawn, evaluation, figure, readout, rewards

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("browser")]

VIEW = """() => ({
    controls: [...document.querySelectorAll("select, input")].map(one => [one.value, one.checked]),
    pressed: [...document.querySelectorAll("[aria-pressed=true], [aria-current=true]")].map(one => one.textContent),
    charts: [...document.querySelectorAll("canvas")].map(({chart}) => chart.datasets.map(set => set.data)),
    text: document.querySelector("main").innerText,
})"""


def seeds(make_run, *curves, algorithm="grpo", **logs):
    return [
        make_run(f"{algorithm}-{seed}", [f"algorithm.name={algorithm}", f"seed={seed}"], rewards(*values), **logs)
        for seed, values in enumerate(curves)
    ]


def within(inner, outer):
    return all(
        outer[start] - 1 <= inner[start] and inner[start] + inner[size] <= outer[start] + outer[size] + 1
        for start, size in (("x", "width"), ("y", "height"))
    )


def test_a_reload_back_and_a_shared_address_give_the_same_view(make_run, open_report):
    metrics = [{"step": step, "reward/mean": step % 2, "a&b=#c": step} for step in (1, 2, 3)]
    runs = [
        make_run(name, [f"seed={seed}"], metrics, [{"group": at, "prompt": f"{name} asks {at}"} for at in range(3)])
        for seed, name in enumerate(["a", "b & c"])
    ]
    page = open_report(*runs)
    views = [page.evaluate(VIEW)]
    for act in (
        lambda: page.select_option("#more", "a&b=#c"),
        lambda: page.select_option("#smoothing", "3"),
        lambda: page.click("#legend button"),
        lambda: page.check("#average"),
        lambda: page.select_option("#group-run", "b & c"),
        lambda: page.select_option("#group-kind", "All Correct"),
        lambda: page.locator("#group-search").press_sequentially("asks"),
        lambda: page.click("#group-list button >> nth=2"),
        lambda: page.click("summary"),
    ):
        act()
        views.append(page.evaluate(VIEW))
        assert views[-1] != views[-2]
    page.click("nav >> text=Groups")
    shared = page.url
    page.reload()
    assert page.evaluate(VIEW) == views[-1]
    page.goto("about:blank")
    for view in [views[-1], *reversed(views)]:
        page.go_back()
        assert page.evaluate(VIEW) == view
    page.goto("about:blank")
    page.goto(shared)
    assert page.evaluate(VIEW) == views[-1] and page.evaluate("document.activeElement.id") == "groups"
    assert "b & c asks 2" in page.text_content("#group")

    page.goto(shared.split("#")[0] + "#run=gone&smooth=4&add=gone&kind=constructor&step=9&group=x&hide=gone&%zz")
    assert page.evaluate(VIEW) == views[0]


def test_the_readout_shows_every_value_and_says_what_is_smoothed(make_run, open_report):
    name = "{}-qwen2.5-1.5b-instruct-gsm8k-long-context-lr1e-6-kl0.001"
    page = open_report(
        *(make_run(name.format(at), [f"seed={at}"], rewards(at, at + 3, at), rollouts=None) for at in range(12))
    )
    page.select_option("#smoothing", "3")
    assert "smoothed" in figure(page, "Reward").locator("p").text_content()
    for size in ({"width": 1400, "height": 900}, {"width": 1400, "height": 240}, {"width": 390, "height": 844}):
        page.set_viewport_size(size)
        page.reload()
        canvas = figure(page, "Reward").locator("canvas")
        canvas.hover(position={"x": canvas.bounding_box()["width"] * 0.7, "y": 150})
        rows = [[name.format(at), str(at + 1), f"raw {at + 3}"] for at in range(12)]
        assert readout(page) == ["Step 2 · smoothed over 3 steps", *rows]
        box = page.locator("#readout")
        assert within(box.bounding_box(), {"x": 0, "y": 0, **size})
        assert box.evaluate("box => box.scrollWidth <= box.clientWidth")
    colours = "all => all.map(one => getComputedStyle(one).backgroundColor)"
    assert len(set(page.locator("#legend .swatch").evaluate_all(colours))) == 12


@pytest.mark.parametrize("families", [1, 2])
def test_a_hidden_seed_stays_out_of_the_average_and_colours_keep_their_meaning(make_run, open_report, families):
    others = seeds(make_run, [0], [0], algorithm="rloo") if families > 1 else []
    page = open_report(*seeds(make_run, [1], [3], [50]), *others)
    read = "all => all.map(one => [getComputedStyle(one.firstChild).backgroundColor, one.childNodes[1].data])"
    meanings = []
    for act in (
        lambda: page.uncheck("#average"),
        lambda: page.get_by_role("button", name="grpo-2").click(),
        lambda: page.check("#average"),
    ):
        act()
        meanings += map(tuple, page.locator("#legend button").evaluate_all(read))
    assert len(set(meanings)) == len(dict(meanings)) == len({name for _, name in meanings})
    assert drawn(page, "Reward")[0] == [[1, 2]]
    assert cells(page, "summary")[0][:2] == ["grpo | 2 of 3 runs", "2 | seeds 1 to 3"]
    assert page.text_content("#legend button") == "grpo · 2 of 3 runs"
    page.uncheck("#average")
    assert page.get_by_role("button", pressed=False).all_text_contents() == ["grpo-2"]


def test_an_unscored_group_is_not_none_correct(make_run, open_report):
    groups = {"unscored": (None, None), "wrong": (0, 0), "partly": (0, None)}
    rows = [{"group": name, "prompt": name, "reward": reward} for name, values in groups.items() for reward in values]
    page = open_report(make_run(rollouts=rows))
    assert page.locator("#group h3").last.text_content() == "Responses · none was scored"
    page.select_option("#group-kind", "None Correct")
    assert page.locator(".excerpt").all_text_contents() == ["wrong", "partly"]
    page.click("text=partly")
    assert page.locator("#group h3").last.text_content() == "Responses · 0 of 2 Correct, 1 unscored"


def test_search_covers_every_step_and_the_list_follows_its_selection(make_run, open_report):
    rows = [{"step": step, "group": at, "prompt": f"Ask\n{step}.{at}"} for step in (1, 2) for at in range(150)]
    page = open_report(make_run(metrics=rewards(0, 0), rollouts=rows))
    page.select_option("#group-step", "2")
    page.fill("#group-search", " ask 1.149 ")
    assert page.locator(".excerpt").all_text_contents() == ["Ask\n1.149"]
    assert (page.input_value("#group-step"), page.input_value("#group-search")) == ("all", " ask 1.149 ")

    def selection():
        chosen = page.locator("#group-list [aria-current=true]")
        assert within(chosen.bounding_box(), page.locator("#group-list").bounding_box())
        return chosen.locator(".excerpt").text_content()

    page.fill("#group-search", "ask")
    page.click("text=Show more (100 left)")
    page.locator("#group-list button").last.click()
    page.reload()
    assert selection() == "Ask\n2.149"
    page.select_option("#group-kind", "All Correct")
    assert selection() == "Ask\n1.0"


def test_the_keyboard_reads_values_adds_a_metric_and_reaches_responses(make_run, open_report):
    metrics = [{"step": step, "reward/mean": step / 4, "a": 1, "b": 2} for step in (1, 2, 3)]
    rows = [{"step": 3, "group": at, "response": f"Says {at}"} for at in range(60)]
    page = open_report(make_run(metrics=metrics, rollouts=rows, evaluations=[evaluation(0, 0.5)]))

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
        return page.evaluate("document.activeElement.id")

    page.focus("#more")
    press("ArrowDown", "ArrowDown", "ArrowUp", "b")
    assert page.locator(".remove").count() == 0 and page.is_visible("#add")
    assert press("Enter") == "more" and drawn(page, "b") == [[[1, 2], [2, 2], [3, 2]]]
    assert page.locator(".remove").count() == 1

    press("Tab")
    assert readout(page) == ["Step 3", ["run", "0.75", ""]]
    press("Home", "ArrowRight")
    assert readout(page) == ["Step 2", ["run", "0.5", ""]]
    press("Tab")
    assert readout(page) == ["Step 0", ["run", "50%", "95% CI 37.5% to 75%"]]

    page.get_by_role("link", name="Groups").focus()
    press("Enter", *["Tab"] * 4, "End", "ArrowUp")
    assert not page.is_visible("#readout")
    assert press("Enter") == "group" and page.text_content(".response pre") == "Says 58"
    assert press("Escape", "Home", "Tab") == "group" and page.text_content(".response pre") == "Says 0"
