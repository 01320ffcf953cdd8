"""Libraries print nothing over a run's output."""

import sys
import warnings

import pytest

from rlhf.reporting.console import silence_libraries
from tests.support.runs import finish, start


@pytest.mark.integration
def test_importing_deepspeed_prints_nothing_and_runs_no_compiler(tmp_path):
    compiler = tmp_path / "cc"
    compiler.write_text(f"#!/bin/sh\ntouch {tmp_path / 'called'}\necho 'ld: cannot find -laio'\nexit 1\n")
    compiler.chmod(0o755)
    process = start([sys.executable, "-c", "import rlhf.runtime.accelerator"], env={"CC": str(compiler)})
    assert finish(process) == (0, "") and not (tmp_path / "called").exists()


def test_inductors_notes_are_hidden_and_other_warnings_are_not():
    with warnings.catch_warnings(record=True) as shown:
        silence_libraries()
        warnings.warn("\nOnline softmax is disabled on the fly", stacklevel=1)
        warnings.warn("CUDA_HOME not set; using Triton's bundled libdevice which may cause", stacklevel=1)
        warnings.warn("another", stacklevel=1)
    assert [str(warning.message) for warning in shown] == ["another"]
