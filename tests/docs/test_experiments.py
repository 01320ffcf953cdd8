"""Runs the guide to experiments, whose lines need a shell for their loops and patterns."""

import subprocess

import pytest

from rlhf import cli
from tests.support.manual import examples
from tests.support.runs import ROOT


@pytest.mark.slow
def test_the_guides_seeds_are_trained_watched_and_compared(desk, capsys):
    """The shell only prints each command's words, which then run in this process."""
    outputs = []
    for example in examples(ROOT / "docs/guides/experiments.md"):
        if example.kind == "shell" and not example.inline:
            script = f'rlhf() {{ echo "$@"; }}; {example.text}'
            for line in subprocess.check_output(["bash", "-ec", script], text=True).splitlines():
                assert cli.main(line.split()) == 0, line
            outputs.append(capsys.readouterr().out)
    *_, watched, compared, start_and_end = outputs
    assert "Every run has finished" in watched and "<title>6 runs" in (desk / "report.html").read_text()
    assert "first:  runs/base-3, step 2" in compared and "over seeds and prompts" in compared
    assert "first:  runs/new-1, step 0" in start_and_end and "warning" not in compared + start_and_end
