"""The package runs RL and SFT outside the checkout, installed from a wheel and from a git URL."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.models import weights_of
from tests.support.runs import ROOT, read_rows


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_commands_work_from_an_installed_package(tiny, tmp_path, source):
    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, "clone")
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "./clone")
        requirement = next(tmp_path.glob("*.whl"))
    # Its dependencies come from this environment.
    run(sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target=site", requirement)
    assert f"{tmp_path}/site/rlhf/configs/arithmetic/train.jsonl" in run("site/bin/rlhf", "check", "quickstart")
    run("site/bin/rlhf", "train", "quickstart", f"model.name={tiny()}", "train.steps=2")  # it starts a reward server
    run("site/bin/rlhf", "eval", "quickstart", f"model.name={tiny()}")
    run("site/bin/rlhf", "train", "inquiry", f"model.name={tiny()}", "train.steps=1")
    run("site/bin/rlhf", "train", "offline/sft", "model.name=runs/quickstart/model", "train.steps=2")
    run("site/bin/rlhf", "report", "runs/quickstart")
    for method in ("quickstart", "sft"):
        assert [row["step"] for row in read_rows(tmp_path / "runs" / method / "metrics.jsonl")] == [1, 2]
    before, after = (weights_of(tmp_path / "runs" / method / "model") for method in ("quickstart", "sft"))
    assert not before.equal(after)
    assert json.loads((tmp_path / "runs/quickstart/eval.json").read_text())["sets"]["eval"]["prompts"] == 106
    assert "quickstart" in (tmp_path / "report.html").read_text()
    assert "--verifiers" in run("site/bin/reward-server", "--help")
