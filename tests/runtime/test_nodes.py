"""Several machines: the Slurm script, with stand-ins for Slurm's two commands, and finding each other's address."""

import os
import sys
from datetime import timedelta

import psutil
import pytest

from rlhf import InputError
from rlhf.runtime.topology import collective_timeout
from tests.support.checkpoints import assert_all_gone, saved_steps, start_stalled
from tests.support.namespaces import ADDRESSES, nodes  # noqa: F401
from tests.support.runs import PROGRAMS, ROOT, finish, free_port, read_rows, start

SCONTROL = """#!/bin/bash
if [[ $1 == show ]]; then printf '127.0.0.1\\n127.0.0.1\\n'; else echo "$@" >>"$(dirname "$0")/asked"; fi
"""
SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do [[ $1 == --ntasks=* ]] && count=${1#*=}; shift; done
for ((task = 0; task < count; task++)); do SLURM_PROCID=$task "$@" & tasks+=($!); done
for task in "${tasks[@]}"; do wait "$task"; status=$?; ((status > worst)) && worst=$status; done
exit $((worst))
"""


@pytest.fixture
def slurm(tmp_path):
    """A job's variables, on two nodes that are both this machine."""
    for name, script in (("scontrol", SCONTROL), ("srun", SRUN)):
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "77", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_JOB_NUM_NODES": "2", "SLURM_GPUS_ON_NODE": "1"}
    return job | {"PATH": f"{tmp_path}:{PROGRAMS}:{os.environ['PATH']}", "MASTER_PORT": str(free_port())}


@pytest.mark.slow
def test_a_job_on_two_nodes_saves_before_its_time_limit_and_is_requeued(stalling, tmp_path, slurm):
    arguments = ["bash", ROOT / "examples/slurm.sbatch", stalling[1], "train.steps=3"]
    process, _, family = start_stalled(arguments, tmp_path, env=slurm)
    for task in (
        psutil.Process(process.pid).children()[-1].children(recursive=True)
    ):  # Slurm spares no process of a task
        task.terminate()
    status, output = finish(process, 180)
    assert status == 143 and "2 cpu ranks" in output and saved_steps(tmp_path / "run") == [2], output
    assert_all_gone(family)
    status, output = finish(start(arguments, env=slurm))
    assert status == 0 and "Resuming after step 2" in output, output
    assert len(read_rows(tmp_path / "run/metrics.jsonl")) == 3 and (tmp_path / "asked").read_text() == "requeue 77\n"


@pytest.mark.parametrize(
    ("task", "status", "requeued"),
    [("exit 143", 143, True), ("exit 1", 1, False), ("kill $SHELL_ID; exit 143", 143, False)],
)
def test_a_job_that_fails_or_is_cancelled_is_not_requeued(tmp_path, slurm, task, status, requeued):
    (tmp_path / "rlhf").write_text(f"#!/bin/sh\n{task}\n")
    (tmp_path / "rlhf").chmod(0o755)
    arguments = ["bash", "-c", "SHELL_ID=$$ exec bash examples/slurm.sbatch quickstart"]
    assert finish(start(arguments, env=slurm), 60) == (status, "")
    assert (tmp_path / "asked").exists() == requeued


@pytest.mark.slow
def test_nodes_meet_though_the_first_knows_its_own_name_as_loopback(nodes):  # noqa: F811
    program = "from rlhf.runtime.topology import connect; ranks = connect(1); print(ranks.gather(ranks.rank))"
    world = {"WORLD_SIZE": "2", "LOCAL_SIZE": "1", "MASTER_PORT": "29500"}
    processes = [
        start(
            ["ip", "netns", "exec", node, sys.executable, "-c", program],
            env=world | {"RANK": str(rank), "MASTER_ADDR": ADDRESSES[0] if rank else "127.0.1.1"},
        )
        for rank, node in enumerate(nodes)
    ]
    for status, output in [finish(process, 300) for process in processes]:
        assert (status, output.splitlines()[-1]) == (0, "[0, 1]"), output


def test_nccl_gives_up_long_before_a_generation_phase_would(monkeypatch):
    assert (collective_timeout("nccl"), collective_timeout("gloo")) == (timedelta(minutes=30), timedelta(hours=12))
    monkeypatch.setenv("RLHF_RANK_TIMEOUT", "7200")
    assert collective_timeout("nccl") == timedelta(hours=2)
    for word in ("5m", "0", "-1", "9" * 5000):
        monkeypatch.setenv("RLHF_RANK_TIMEOUT", word)
        with pytest.raises(InputError, match="RLHF_RANK_TIMEOUT"):
            collective_timeout("nccl")
