"""`rlhf.Policy` on several ranks: with `gpus=`, under the launcher, and from a notebook."""

import json
import sys
import textwrap

import psutil
import pytest
from jupyter_client.manager import run_kernel

from tests.support.checkpoints import assert_all_gone
from tests.support.models import update_error, weights_of
from tests.support.own_loop import plain_loop, policy_settings
from tests.support.runs import ROOT, accelerator_for, finish, launcher, start

pytestmark = pytest.mark.integration

IMPORTS = """
import json, os, pathlib, psutil, pytest, rlhf, torch
from tests.support.own_loop import *
folder, settings = pathlib.Path({folder!r}), {settings!r}
"""


def program(tiny, tmp_path, body):
    return IMPORTS.format(folder=str(tmp_path), settings=policy_settings(tiny(), tmp_path)) + textwrap.dedent(body)


def run(tiny, tmp_path, body, ranks=None):
    """Run a user's script, alone or on the launcher's `ranks`."""
    (tmp_path / "script.py").write_text(program(tiny, tmp_path, body))
    arguments = launcher(ranks, "script") if ranks else [sys.executable, "-m", "script"]
    variables = {"PYTHONPATH": f"{ROOT}:{tmp_path}", "DS_ACCELERATOR": accelerator_for(["--gpus", ranks or 2])}
    return finish(start(arguments, env=variables), 400)


def assert_exact(tiny, folder):
    assert update_error(tiny(), plain_loop(tiny())[0], folder / "model") < 1e-4


def test_gpus_starts_the_other_rank_and_ends_it(tiny, tmp_path):
    body = """
    def fails_on_rank_1(sequence, outputs):
        return 1 / (1 - torch.distributed.get_rank()) * single_loss(sequence, outputs)

    with rlhf.Policy(settings, ["train.zero_stage=3"]) as alone:  # this process has a past, and the other none
        alone.forward(make_items(0)[0])
    with rlhf.Policy(settings, ["optimizer.name=adamw", "optimizer.lr=0.01"], gpus=2) as first:
        for keys in ("zero_stage=1", "zero_stage=2", "zero_stage=3", "sequence_parallel=2"):
            with rlhf.Policy(settings, [f"train.{keys}"], gpus=2) as policy:
                with pytest.raises(ZeroDivisionError, match="raised on rank 1"):
                    policy.forward_backward(make_items(9)[0], fails_on_rank_1)
                figures = interleaved_loop(policy, folder / keys)
                (folder / keys / "figures.json").write_text(json.dumps(figures))
        interleaved_loop(first, folder / "on two")
    assert not psutil.Process().children() and "RANK" not in os.environ

    with rlhf.Policy(settings, ["optimizer.name=adamw"]) as policy:  # the checkpoint from before the second step
        policy.load(folder / "on two/checkpoint")
        singles, pairs = make_items(1)
        policy.forward_backward(singles, single_loss)
        policy.forward_backward(pairs, pair_loss)
        policy.optim_step(RATES[1])
        policy.export(folder / "on one")
    """
    status, output = run(tiny, tmp_path, body)
    assert status == 0, output
    for keys in ("zero_stage=1", "zero_stage=2", "zero_stage=3", "sequence_parallel=2"):
        assert_exact(tiny, tmp_path / keys)
        assert json.loads((tmp_path / keys / "figures.json").read_text()) == pytest.approx(plain_loop(tiny())[1], 1e-4)
    assert update_error(tiny(), tmp_path / "on two/model", tmp_path / "on one") < 1e-3


def test_under_the_launcher_only_rank_0_runs_the_block_and_its_error_ends_all(tiny, tmp_path):
    body = """
    with rlhf.Policy(settings) as policy:
        print("in the block")
        interleaved_loop(policy, folder)
    with rlhf.Policy(settings) as policy:
        policy.load(folder / "checkpoint")
        print("in the second block at step", policy.steps)
        raise LookupError("the user's own")
    """
    status, output = run(tiny, tmp_path, body, ranks=2)
    assert status == 1 and output.count("Traceback") == 1 and "LookupError: the user's own" in output, output
    assert output.count("in the block") == output.count("in the second block at step 1") == 1
    assert_exact(tiny, tmp_path)


@pytest.mark.slow
def test_a_notebook_outlives_a_dead_rank_and_leaves_none(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", accelerator_for(["--gpus", 2]))
    with run_kernel(cwd=str(ROOT)) as kernel:

        def cell(code):
            shown = []
            reply = kernel.execute_interactive(code, timeout=400, output_hook=lambda m: shown.append(m["content"]))
            return reply["content"].get("ename"), reply["content"].get("evalue")

        succeeds = (None, None)
        assert (
            cell(program(tiny, tmp_path, "torch.ones(9, 9).sum(); policy = rlhf.Policy(settings, gpus=2)")) == succeeds
        )
        assert cell("scale = 0\ndef mine(sequence, outputs): return scale * outputs.logprobs.sum()") == succeeds
        assert cell("policy.forward_backward(make_items(0)[0], mine); interleaved_loop(policy, folder)") == succeeds
        assert cell("max(psutil.Process().children(), key=lambda child: child.memory_info().rss).kill()") == succeeds
        error, message = cell("policy.forward(make_items(0)[0])")
        assert error == "RunError" and "rank 1 (process" in message and "died" in message
        assert (
            cell("policy.close(); policy = rlhf.Policy(settings, gpus=2); policy.load(folder / 'checkpoint')")
            == succeeds
        )
        assert cell("policy.export(folder / 'again'); (folder / 'pid').write_text(str(os.getpid()))") == succeeds
        notebook = psutil.Process(int((tmp_path / "pid").read_text()))
        ranks = notebook.children(recursive=True)
        notebook.kill()  # as a restart of the kernel may
        assert ranks
        assert_all_gone(ranks)
    assert_exact(tiny, tmp_path)
    assert not weights_of(tmp_path / "again").equal(weights_of(tiny()))
