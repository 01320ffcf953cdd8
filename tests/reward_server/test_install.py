"""The manual's way to install the reward server alone."""

import os
import re
import shutil
import subprocess
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_manuals_install_steps_give_a_server_without_torch(serve, tmp_path):
    (source := tmp_path / "src").mkdir()
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "requirements", "configs", "reward_server"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    venv.create(tmp_path / "venv", with_pip=True)
    page = (ROOT / "docs/reference/reward-server.md").read_text()
    install = " && ".join(re.findall(r"^pip install .+", page, re.MULTILINE))
    path = f"{tmp_path}/venv/bin:{os.environ['PATH']}"
    subprocess.run(install, shell=True, cwd=source, env=os.environ | {"PATH": path}, check=True)
    assert not list(tmp_path.glob("venv/lib/*/site-packages/torch"))

    with serve("math,code,instructions,format", program=[tmp_path / "venv/bin/reward-server"], cwd=tmp_path) as server:
        assert server.verdicts("math", {"response": r"\boxed{\sqrt4}", "reference": 2}) == [(1, "ok")]
        program = {"response": "def f(): return 1", "reference": {"asserts": ["assert f() == 1"]}}
        assert server.verdicts("code", program) == [(1, "ok")]
