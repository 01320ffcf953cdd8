"""A real Jupyter kernel: it has a running event loop, its own streams and its own way to interrupt."""

import json

import pytest
from jupyter_client.manager import run_kernel

from tests.support.runs import live_settings, read_rows

DEFINITIONS = """
import datasets, rlhf

async def wordy(completions, **kwargs):
    return [len(text.split()) / 6 for text in completions]

rows = datasets.Dataset.from_list([{"prompt": f"w{5 + index}", "answer": "1"} for index in range(8)])
keys = {"rewards": [{"function": wordy, "weight": 0.5}, {"verifier": "math"}], "data": rows, "eval_data": rows}
"""
# The kernel's Interrupt button sends SIGINT.
INTERRUPTED = """
import os, signal
rlhf.train(recipe, **keys, callbacks=[lambda event: os.kill(os.getpid(), signal.SIGINT) if event.step == 2 else None])
"""


@pytest.mark.integration
def test_cells_train_are_interrupted_resume_and_train_again(tiny, tmp_path):
    with run_kernel(cwd=str(tmp_path)) as kernel:

        def cell(code):
            shown = []
            reply = kernel.execute_interactive(code, timeout=600, output_hook=lambda m: shown.append(m["content"]))
            return reply["content"].get("ename"), json.dumps(shown)

        assert cell(f"recipe = {live_settings(tiny(), tmp_path)!r}{DEFINITIONS}")[0] is None
        error, shown = cell(INTERRUPTED)
        assert error == "Stopped" and "Stopped after step 2" in shown, shown
        error, shown = cell("run = rlhf.train(recipe, **keys)")
        assert error is None and "step 4/4" in shown and "step 2/4" not in shown, shown
        error, shown = cell("rlhf.train(recipe | {'output_dir': 'again'}, **keys)")
        assert error is None, shown
    first, again = (read_rows(tmp_path / name / "metrics.jsonl") for name in ("run", "again"))
    assert [row["loss"] for row in first] == [row["loss"] for row in again] and len(first) == 4
