"""What the console prints, and that libraries print nothing over it."""

import logging
import sys
import warnings

import numpy as np
import pytest
from huggingface_hub.utils import are_progress_bars_disabled
from transformers import logging as transformers_logging

from rlhf.reporting.console import Console, silenced_libraries
from rlhf.types import Prompt
from tests.support.runs import finish, start
from tests.support.samples import sample


@pytest.mark.integration
def test_importing_deepspeed_prints_nothing_and_runs_no_compiler(tmp_path):
    compiler = tmp_path / "cc"
    compiler.write_text(f"#!/bin/sh\ntouch {tmp_path / 'called'}\necho 'ld: cannot find -laio'\nexit 1\n")
    compiler.chmod(0o755)
    process = start([sys.executable, "-c", "import rlhf.runtime.accelerator"], env={"CC": str(compiler)})
    assert finish(process) == (0, "") and not (tmp_path / "called").exists()


def test_inductors_notes_are_hidden_and_other_warnings_are_not():
    with warnings.catch_warnings(record=True) as shown, silenced_libraries():
        warnings.warn("\nOnline softmax is disabled on the fly", stacklevel=1)
        warnings.warn("CUDA_HOME not set; using Triton's bundled libdevice which may cause", stacklevel=1)
        warnings.warn("another", stacklevel=1)
    assert [str(warning.message) for warning in shown] == ["another"]


def test_a_models_text_does_not_act_on_the_terminal(capsys):
    shown = sample(1.0, response="[bold]\x1b[2J\x07:smile:")
    shown.prompt = Prompt(content="[/red]", token_ids=np.int32([1]))
    console = Console()
    with console.progress(0, 1):
        console.show_group_if_due(1, 1, [shown])
    output = capsys.readouterr().out
    assert r"[bold]\x1b[2J\x07:smile:" in output and "[/red]" in output and "\x1b" not in output


def test_the_console_says_that_a_response_was_cut_off(capsys):
    group = [sample(1.0, response="22"), sample(0.0, response="22", finish_reason="length")]
    group[0].prompt = Prompt(content="15 + 7?", token_ids=np.int32([1]))
    Console().show_group_if_due(1, 1, group)
    assert capsys.readouterr().out.splitlines()[-2:] == ["    reward 1: 22", "    reward 0, cut off: 22"]


def test_the_libraries_get_their_log_levels_and_progress_bars_back():
    def state():
        levels = [logging.getLogger(name).level for name in ("transformers", "huggingface_hub", "torch")]
        return levels, transformers_logging.is_progress_bar_enabled(), are_progress_bars_disabled(), warnings.filters[:]

    before = state()
    with pytest.raises(KeyError), silenced_libraries():
        assert state()[:3] == ([logging.ERROR] * 3, False, True)
        raise KeyError
    assert state() == before
