"""Fixtures that make run folders, write their report with the `rlhf` command, and open it in Chromium."""

import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

from rlhf import InputError
from tests.support.commands import run_command


@pytest.fixture
def make_run(tmp_path):
    """A run folder with the given logs. A rollout row needs only the columns that matter to the test."""

    def make(
        name="run",
        overrides=(),
        metrics=({"step": 1, "reward/mean": 0.5},),
        rollouts=None,
        evaluations=None,
        held=None,
        recipe="quickstart",
    ):
        folder = tmp_path / name
        folder.mkdir(parents=True)
        status, resolved = run_command("check", recipe, f"output_dir={json.dumps(str(folder))}", *overrides)
        assert status == 0, resolved
        (folder / "config.yaml").write_text(resolved, encoding="utf-8")
        bare = {"step": 1, "group": 0, "reward": 1.0, "finish_reason": "stop", "response_tokens": [1, 2, 3]}
        rollouts = rollouts and (bare | row for row in rollouts)
        for log, rows in {"metrics": metrics, "rollouts": rollouts, "eval": evaluations, "eval_samples": held}.items():
            if rows is not None:
                (folder / f"{log}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return folder

    return make


@pytest.fixture
def report_of(tmp_path):
    def write(*runs):
        status, output = run_command("report", *runs, "--out", tmp_path / "report.html")
        if status == 2:
            raise InputError(output.strip().removeprefix("error: "))
        assert status == 0, output
        return tmp_path / "report.html"

    return write


@pytest.fixture(scope="module")  # Playwright keeps an event loop running, which other tests must not find
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def open_report(browser, report_of):
    """Opens the runs' report. Any script error, console message or request fails the test."""
    complaints = []
    with browser.new_context(offline=True, viewport={"width": 1400, "height": 900}) as context:
        page = context.new_page()
        page.set_default_timeout(15_000)
        page.on("pageerror", lambda error: complaints.append(error.stack))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("request", lambda request: request.url.endswith("/report.html") or complaints.append(request.url))

        def visit(*runs):
            page.goto(report_of(*runs).as_uri())
            return page

        yield visit
    assert not complaints
