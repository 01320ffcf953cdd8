"""`rlhf report --watch`, on run folders that grow, are cut back and finish."""

import json
import random
import re
import signal
import subprocess
import sys

import pytest

from rlhf import InputError
from rlhf.reporting.report import excerpts, page
from rlhf.reporting.report.page import write_report
from rlhf.reporting.report.watch import Watcher
from rlhf.runs.folder import RunFolder
from tests.support.commands import run_command
from tests.support.report import MARKUP, drawn, evaluation, figure


def data_in(path):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', path.read_text(encoding="utf-8"))[1])


def append(path, *rows):
    with path.open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def train(run, *steps, says="a", groups=3):
    """Log steps as a run does: the rollouts, and then the metrics."""
    for step in steps:
        row = {"step": step, "reward": 1.0, "finish_reason": "stop", "length": 3, "response": f"{says}\n" * 60}
        append(run / "rollouts.jsonl", *(row | {"group": at, "prompt": f"asks {step}.{at}"} for at in range(groups)))
        append(run / "metrics.jsonl", {"step": step, "reward/mean": step / 8, "time/step": ord(says[0])})


def evaluate(run, step, says="a"):
    row = {"step": step, "set": "test", "greedy": True, "response": says, "reward": 1.0}
    append(run / "eval_samples.jsonl", *(row | {"row": at, "prompt": f"held {at}"} for at in range(3)))
    append(run / "eval.jsonl", evaluation(step, 0.5) | {"fingerprint": "f", "said": says * ord(says)})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "pages" / "live #1 %é.html"


@pytest.mark.parametrize("seed", range(5))
def test_after_any_history_the_live_page_holds_what_a_new_report_would(make_run, out, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(page, "GROUP_CHARACTERS", 6000)
    rng, run, step = random.Random(seed), make_run(metrics=[]), 0
    watcher = Watcher([run], out, print)
    for says in "abcdefghijkl":
        if step > 1 and rng.random() < 0.4:  # a resume, which may pass its old end before the watcher looks
            RunFolder(run).rewind(step := rng.randrange(1, step))
        for _ in range(rng.randrange(8)):
            train(run, step := step + 1, says=says)
            if step % 4 == 0:
                evaluate(run, step, says)
        whole = {log: log.read_bytes() for log in run.glob("*.jsonl")}
        for log, content in whole.items():
            log.write_bytes(content + b'{"step": %d, "rew' % (step + 1))
        assert watcher.refresh()
        for log, content in whole.items():
            log.write_bytes(content)
        write_report([run], tmp_path / "new.html")
        assert data_in(out)["runs"] == data_in(tmp_path / "new.html")["runs"]
        assert data_in(out)["runs"][0]["steps"] == list(range(1, step + 1))


def test_a_refresh_reads_only_the_new_step_and_nothing_if_there_is_none(make_run, out, monkeypatch):
    run = make_run(metrics=[])
    train(run, *range(1, 101))
    evaluate(run, 100)
    watcher = Watcher([run], out, print)
    watcher.refresh()
    read, read_step = [], excerpts.read_step
    monkeypatch.setattr(
        excerpts, "read_step", lambda log, step, parse: read.append(step) or read_step(log, step, parse)
    )
    with out.open("rb") as opened_by_a_browser:
        before = out.read_bytes()
        append(run / "rollouts.jsonl", {"step": 101, "group": 9, "reward": None, "finish_reason": "stop"})
        watcher.refresh()
        assert out.read_bytes() == before and not read
        train(run, 101)
        watcher.refresh()
        assert read == [101] and out.read_bytes() != before
        assert opened_by_a_browser.read() == before


def test_a_run_that_has_not_started_is_awaited_and_can_start(make_run, tmp_path):
    said, late, early = [], tmp_path / "late", make_run("early")
    watcher = Watcher([early, late], late / "report.html", said.append)
    assert watcher.refresh() and said == [f"Waiting for {late} to start."]
    with RunFolder(late).claimed():  # it would refuse a folder that held the page
        assert Watcher([late], late / "report.html", print).refresh()
        (late / "config.yaml").write_text("seed: 1")
    assert watcher.refresh()
    assert [run["name"] for run in data_in(late / "report.html")["runs"]] == ["early", "late"]


def test_what_can_never_be_a_run_is_refused_at_once(make_run, out, tmp_path):
    run = make_run("runs/a")
    for path, words in ((run.parent, "For the runs inside"), (tmp_path / "b-*", "not a folder")):
        with pytest.raises(InputError, match=words):
            Watcher([run, path], out, print)


def test_the_watch_ends_when_every_run_has_exported_since_it_last_started(make_run, out):
    runs = [make_run("a"), make_run("b")]
    watcher = Watcher(runs, out, print)
    (runs[0] / "model").mkdir()
    assert watcher.refresh()
    train(runs[1], 2)
    (runs[1] / "model").mkdir()
    assert not watcher.refresh()
    watcher.close()
    assert list(out.parent.iterdir()) == [out] and "live" not in data_in(out) and "file:" not in out.read_text()[:999]
    assert data_in(out)["runs"][1]["steps"] == [1, 2]
    assert run_command("report", *runs, "--watch", "--out", out)[1].endswith("Every run has finished.\n")
    train(runs[0], 2)  # a resume with more steps leaves the old export in place
    assert Watcher(runs, out, print).refresh()


def test_logs_that_are_cut_during_a_refresh_are_read_again_and_damage_is_named(make_run, out, monkeypatch):
    run = make_run(metrics=[])
    train(run, 1, 2)
    evaluate(run, 2)
    watcher, read_row_at = Watcher([run], out, print), excerpts.read_row_at
    monkeypatch.setattr(excerpts, "read_row_at", lambda *place: RunFolder(run).rewind(1) or read_row_at(*place))
    assert watcher.refresh() and watcher.refresh()
    assert data_in(out)["runs"][0]["steps"] == [1]
    append(run / "metrics.jsonl", [])
    with pytest.raises(InputError, match=r"metrics\.jsonl, line 2 is damaged"):
        watcher.refresh()


@pytest.mark.integration
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_an_ordinary_report(make_run, out, number):
    script = "import sys, rlhf.cli; status = rlhf.cli.main(); sys.exit('torch' in sys.modules or status)"
    words = [sys.executable, "-c", script, "report", make_run(), "--watch", "--out", out]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        first_line = process.stdout.readline()
        process.send_signal(number)
        assert out.as_uri() in first_line and process.stdout.read() == f"Wrote {out}\n"
    assert process.returncode == 128 + number
    assert list(out.parent.iterdir()) == [out] and "live" not in data_in(out)


@pytest.mark.integration
@pytest.mark.xdist_group("browser")
def test_the_open_page_follows_the_run_and_keeps_the_readers_place(make_run, browser, out, monkeypatch):
    def advance(*steps):
        train(run, *steps, says=MARKUP)
        watcher.refresh()
        tab.wait_for_function(f"() => document.querySelector('canvas')?.chart.lastStep === {steps[-1]}")

    monkeypatch.setattr(page, "GROUP_CHARACTERS", 200_000)
    run, errors = make_run(metrics=[]), []
    watcher = Watcher([run], out, print)
    watcher.refresh()
    with browser.new_context(offline=True, viewport={"width": 1200, "height": 700}) as context:
        tab = context.new_page()
        tab.on("pageerror", lambda error: errors.append(error.stack))
        tab.goto(out.as_uri())
        advance(1, 2, 3)
        tab.evaluate("getSelection().selectAllChildren(document.querySelector('#summary'))")
        train(run, 4)
        watcher.refresh()
        tab.wait_for_selector("#live :text('Paused')")
        assert len(drawn(tab, "Reward")[0]) == 3
        tab.select_option("#smoothing", "3")
        tab.evaluate("getSelection().empty()")
        tab.wait_for_selector("#live :text('Live')")
        tab.click("#group-list button >> nth=1")
        asked = tab.text_content("#group pre")
        tab.evaluate("""() => {
            document.querySelector("#group .response pre").scrollTop = 50;
            getSelection().selectAllChildren(document.querySelector("#group pre"));
        }""")
        place = """() => [
            document.querySelector("#groups").getBoundingClientRect().top, location.hash,
            String(getSelection()), document.activeElement.textContent, document.querySelector("#group").textContent,
            document.querySelector("#group .response pre").scrollTop,
        ]"""
        before = tab.evaluate(place)
        evaluate(run, 4)  # a section and a chart appear above the reader
        advance(*range(5, 60))
        assert tab.evaluate(place) == [pytest.approx(before[0], abs=1), *before[1:]] and before[2] == asked
        assert before[-1] == 50 and tab.input_value("#smoothing") == "3" and len(drawn(tab, "Reward")[0]) == 59
        assert figure(tab, "Held-out accuracy, greedy").count() == 1 and "Live" in tab.text_content("#live")

        tab.click("#groups .newer")
        assert "asks 59.0" in tab.text_content("#group") and MARKUP in tab.text_content("#group")
        train(run, 60)
        (run / "model").mkdir()
        assert not watcher.refresh()
        watcher.close()
        tab.click("#live button")  # the reader is in the groups, so the page asks before it reloads
        tab.wait_for_function("() => document.querySelector('canvas')?.chart.lastStep === 60")
        assert tab.is_hidden("#live") and tab.input_value("#smoothing") == "3"
    assert not errors
