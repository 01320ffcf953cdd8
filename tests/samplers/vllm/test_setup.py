"""Mistakes in the set-up, and a run's care of its servers' processes. No vLLM is needed."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.memory.vllm_budget import GpuMemory, bytes_to_stream, shared_utilization
from rlhf.runtime.errors import InputError, RunError
from rlhf.samplers.vllm import is_installed, preflight
from rlhf.samplers.vllm.launch import Placement, place
from rlhf.samplers.vllm.serve_command import serve_command, serve_environment
from tests.support.vllm_servers import is_gone, recipe_for, stand_in, vllm_engine, wait_for

# Stands in for a server that never comes up, and whose worker ignores a polite request to end.
STUCK = "(trap '' TERM; exec sleep 600) & echo $$ $! > {0}.tmp; mv {0}.tmp {0}; echo still loading; wait"


def test_a_dead_url_is_named(tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(InputError, match=f"rollout.urls: {url}: .*failed"):
            preflight(recipe_for("model", tmp_path, [url]))


def test_a_url_that_never_answers_is_a_timeout(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(InputError, match="no answer in time"):
        urls = [f"http://127.0.0.1:{silent.getsockname()[1]}"]
        preflight(recipe_for("model", tmp_path, urls, vllm={"timeout": 0.2}))


@pytest.mark.parametrize(("status", "message"), [(404, "VLLM_SERVER_DEV_MODE=1"), (200, "does not answer as vLLM")])
def test_a_server_without_weight_routes_is_explained(tmp_path, proxy, status, message):
    other = proxy("")
    other.fault = lambda path, body: status
    with pytest.raises(InputError, match=message):
        preflight(recipe_for("model", tmp_path, [other.url]))


def test_a_server_listed_twice_is_refused(tmp_path, proxy):
    other = proxy("")
    with pytest.raises(InputError, match="listed twice"):
        preflight(recipe_for("model", tmp_path, [other.url, f"{other.url}/v1"]))
    assert not other.seen


@pytest.mark.parametrize(
    ("rollout", "message"),
    [
        ({"urls": ["no-scheme"]}, "http://host:port"),
        ({"urls": ["no-scheme"], "vllm": {"servers": 2}}, "rollout.vllm.servers has no effect with rollout.urls"),
        ({"vllm": {"program": "no-such-vllm"}}, "rollout.vllm.program=no-such-vllm is not a program"),
        ({"vllm": {"gpus": [1, 1]}}, "names a GPU twice"),
        ({"vllm": {"gpus": [1, 2, 3], "tensor_parallel": 2}}, "which is 1 × 2"),
        ({"vllm": {"gpus": [1, 2], "servers": 3}}, "which is 3 × 1"),
        ({"vllm": {"args": ["--tensor_parallel_size=2"]}}, "sets --tensor-parallel-size itself"),
        ({"vllm": {"args": ["--grpc"]}}, "key does not guard"),
        ({"vllm": {"program": sys.executable, "args": ["--config", "absent.yaml"]}}, "absent.yaml cannot be read"),
    ],
)
def test_mistaken_settings_are_refused(tmp_path, rollout, message):
    with pytest.raises(InputError, match=message):
        preflight(recipe_for("model", tmp_path, **rollout))


@pytest.mark.parametrize(
    ("config", "trainer", "expected"),
    [
        ({}, "", Placement([[]])),
        ({"servers": 2}, "", Placement([[], []])),
        ({"tensor_parallel": 2}, "4 5 6 7", Placement([["4", "5"], ["6", "7"]], shared=True)),
        ({"servers": 1}, "0 1", Placement([["0"]], shared=True)),
        ({"gpus": [2, 3]}, "0 1", Placement([["2"], ["3"]])),
    ],
)
def test_placement(config, trainer, expected):
    assert place(recipe_for("model", "run", vllm=config), trainer.split()) == expected


@pytest.mark.parametrize(
    ("rollout", "message"),
    [
        ({"max_staleness": 1}, "cannot share GPUs"),
        ({"max_staleness": 1, "vllm": {"gpus": [1]}}, "cannot share GPUs"),
        ({"vllm": {"gpus": [1, 2]}}, "all among the trainer's GPUs"),
        ({"vllm": {"tensor_parallel": 4}}, "the trainer has 2 GPUs"),
    ],
)
def test_impossible_placements_are_refused(rollout, message):
    with pytest.raises(InputError, match=message):
        place(recipe_for("model", "run", **rollout), ["0", "1"])


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.integers(1, 600))
def test_own_servers_take_any_adapter_that_vllm_can(rank):
    recipe = recipe_for("model", "run", lora={"rank": rank}, vllm={"program": sys.executable})
    command = serve_command(recipe, "bfloat16", on_gpu=True, shared=False)
    limits = [int(word.split("=")[1]) for word in command if word.startswith("--max-lora-rank=")]
    assert ("--enable-lora" in command) == (rank <= 512) == bool(limits)
    assert all(rank <= limit <= max(8, 2 * rank) for limit in limits)


@pytest.mark.integration
def test_a_program_that_pip_put_beside_neither_python_nor_path_is_found(tmp_path):
    program = Path(stand_in(tmp_path, "true"))
    assert is_installed(str(program)) and not is_installed(program.name)
    ask = f"from rlhf.samplers.vllm import is_installed; assert is_installed({program.name!r}) and is_installed('rlhf')"
    (tmp_path / "bin").mkdir()
    program.rename(tmp_path / "bin" / program.name)
    environment = os.environ | {"PYTHONUSERBASE": str(tmp_path), "PATH": os.defpath}
    subprocess.run([sys.executable, "-c", ask], env=environment, check=True)


@settings(derandomize=True, deadline=None)
@given(st.integers(6, 288), st.floats(0.4, 1))
def test_a_shared_gpu_keeps_headroom_whatever_other_processes_hold(total_gib, free_share):
    free_gib = total_gib * free_share
    taken = total_gib * shared_utilization(GpuMemory(int(free_gib * 2**30), total_gib * 2**30))
    assert 1.4 < free_gib - taken < max(1.6, total_gib / 6)


@pytest.mark.parametrize(("parameters", "free_gib", "fits"), [(135e6, 6, True), (7.6e9, 8, False), (7.6e9, 63, True)])
def test_a_stream_needs_room_for_the_servers_weights(parameters, free_gib, fits):
    """Beside the trainer's weights on GPUs of 8, 24 and 80 GB."""
    tensors = [int(2 * parameters / 14)] * 14
    assert (bytes_to_stream(tensors, 1, 2**28) <= free_gib * 2**30) == fits


def test_float32_servers_keep_triton_from_rounding_to_tf32():
    assert serve_environment("vllm", ["0"], True, "float32")["TRITON_F32_DEFAULT"] == "ieee"
    assert "TRITON_F32_DEFAULT" not in serve_environment("vllm", ["0"], True, "bfloat16")


def test_servers_do_not_inherit_the_launchers_ranks(monkeypatch):
    launcher = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"]
    for name in [*launcher, "HF_HOME", "CUDA_VISIBLE_DEVICES"]:
        monkeypatch.setenv(name, "0")
    environment = serve_environment("vllm", ["2", "3"], shared=False)
    assert not set(launcher) & set(environment)
    assert (environment["HF_HOME"], environment["CUDA_VISIBLE_DEVICES"]) == ("0", "2,3")


@pytest.mark.parametrize("length", [70, 71, 150])
def test_a_long_tmpdir_leaves_room_for_vllms_sockets(monkeypatch, length):
    with tempfile.TemporaryDirectory(dir="/tmp") as short, socket.socket(socket.AF_UNIX) as listener:
        folder = f"{short}/".ljust(length, "x")
        Path(folder).mkdir()
        monkeypatch.setattr(tempfile, "tempdir", folder)
        chosen = serve_environment("vllm", [], shared=False).get("VLLM_RPC_BASE_PATH", folder)
        listener.bind(path := f"{chosen}/{uuid.uuid4()}")
        Path(path).unlink()
    assert (chosen == folder) == (length == 70)


def test_the_guard_does_not_load_without_a_key():
    environment = serve_environment("vllm", ["0"], shared=False) | {"VLLM_API_KEY": ""}
    result = subprocess.run([sys.executable, "-c", "import rlhf_guard"], env=environment, capture_output=True)
    assert result.returncode and b"needs a key in VLLM_API_KEY" in result.stderr


def test_a_server_that_fails_shows_the_cause_among_harmless_errors(tmp_path):
    harmless = "for n in $(seq 9); do echo 'ImportError: no codec'; echo \"WARNING $n may cause OSError: files\"; done"
    cause = "echo '(Worker pid=7) ERROR [executor.py:9] ValueError: no memory for the cache' >&2"
    script = f"{harmless}; {cause}; {harmless}; seq 50; exit 3"
    recipe = recipe_for("model", tmp_path, vllm={"program": stand_in(tmp_path, script), "servers": 2})
    children = psutil.Process().children()
    message = r"(?s)exited with status 3.*vllm/server-\d.log.*no memory for the cache.*50.*engine=local"
    with pytest.raises(RunError, match=message), vllm_engine(recipe, None):
        pass
    assert psutil.Process().children() == children


@pytest.mark.integration
def test_a_server_that_never_starts_is_stopped_with_its_workers(tmp_path):
    pids = tmp_path / "pids"
    recipe = recipe_for("model", tmp_path, vllm={"program": stand_in(tmp_path, STUCK.format(pids)), "start_timeout": 2})
    with pytest.raises(RunError, match=r"(?s)start_timeout=2 .*still loading"), vllm_engine(recipe, None):
        pass
    wait_for(lambda: all(is_gone(int(pid)) for pid in pids.read_text().split()))


@pytest.mark.integration
def test_a_killed_trainer_leaves_no_process_and_never_imported_vllm(tmp_path):
    pids = tmp_path / "pids"
    recipe = recipe_for("model", tmp_path, vllm={"program": stand_in(tmp_path, STUCK.format(pids))})
    trainer = """
import json, sys
from rlhf.config import load_recipe
from rlhf.samplers.vllm import VllmEngine
from rlhf.runtime.ranks import run_job
assert "vllm" not in sys.modules
run_job(lambda ranks: VllmEngine(load_recipe(json.loads(sys.argv[1])), ranks, None, None))
"""
    arguments = json.dumps(recipe.model_dump(mode="json", exclude_defaults=True))
    with subprocess.Popen(
        [sys.executable, "-c", trainer, arguments], env=os.environ | {"DS_ACCELERATOR": "cpu"}
    ) as process:
        while not pids.exists():
            assert process.poll() is None
            time.sleep(0.05)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGKILL)
    assert len(family) == 3
    wait_for(lambda: all(is_gone(member.pid) for member in family))
