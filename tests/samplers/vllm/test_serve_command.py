"""`rlhf vllm`, with a script in vLLM's place that shows what it was given. test_training.py has a real server."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from rlhf.cli import main
from rlhf.samplers.vllm import serve_command
from tests.support.runs import write_recipe
from tests.support.vllm_servers import stand_in

SHOW = f"""exec {sys.executable} -c 'import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))' "$@" """
AWKWARD = """it's a "$(name)" `x` *"""


@pytest.fixture
def recipe(model, tmp_path, monkeypatch):
    """A recipe that already names its server. The model and the program are in a folder with an awkward name."""
    monkeypatch.setattr(serve_command, "ON_GPU", False)
    monkeypatch.setattr(os, "execve", lambda *arguments: pytest.fail("a server was started"))
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    folder = tmp_path / AWKWARD
    shutil.copytree(model, folder / "model")
    rollout = {"urls": ["http://127.0.0.1:8123"], "max_staleness": 1, "vllm": {"program": stand_in(folder, SHOW)}}
    settings = {"model": {"name": str(folder / "model"), "lora": {"rank": 12}}, "rollout": rollout}
    return write_recipe(tmp_path / "recipe.yaml", settings)


def printed(capsys, *words):
    assert main(["vllm", *words, "--print"]) == 0
    return capsys.readouterr().out


def given(command, environment):
    return json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


def test_a_shell_starts_from_the_printed_text_the_server_that_the_command_starts(recipe, capsys, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "a-key")
    monkeypatch.setenv("PYTHONPATH", "/my code")
    words = [recipe, "--port", "8123", f"rollout.vllm.args={json.dumps([f'--served-model-name={AWKWARD}'])}"]
    arguments, variables = given(["sh", "-c", printed(capsys, *words)], os.environ)

    started = []
    monkeypatch.setattr(os, "execve", lambda path, command, environment: started.append(given(command, environment)))
    assert main(["vllm", *words]) == 0
    [(own_arguments, own_variables)] = started
    assert arguments == own_arguments
    assert {name for name, _ in variables.items() ^ own_variables.items()} <= {"_", "SHLVL"}  # a shell's own
    assert arguments[-3:] == [f"--served-model-name={AWKWARD}", "--host=127.0.0.1", "--port=8123"]
    assert {"--middleware=rlhf_guard.Guard", "--max-lora-rank=16", "--dtype=float32"} <= set(arguments)
    assert variables["PYTHONPATH"] == f"{serve_command.PLUGIN}:/my code"
    assert (serve_command.PLUGIN / "rlhf_guard.py").is_file()


def test_secrets_are_named_and_never_printed(recipe, capsys, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret-one")
    monkeypatch.setenv("HF_TOKEN", "secret-two")
    text = printed(capsys, recipe, "rollout.vllm.args=[--api-key, secret-three, --hf-token=secret-four]")
    assert "secret-" not in text and text.startswith("# Export VLLM_API_KEY and HF_TOKEN first.")


@pytest.mark.parametrize(
    ("keys", "gpus"), [([], "4,5"), (["rollout.vllm.gpus=[6, 7]", "rollout.vllm.tensor_parallel=2"], "6,7")]
)
def test_on_gpus_the_server_takes_weights_over_nccl(recipe, capsys, monkeypatch, keys, gpus):
    monkeypatch.setattr(serve_command, "ON_GPU", True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    arguments, variables = given(["sh", "-c", printed(capsys, recipe, *keys)], os.environ)
    assert {'--weight-transfer-config={"backend": "nccl"}', "--dtype=bfloat16"} <= set(arguments)
    assert variables["CUDA_VISIBLE_DEVICES"] == gpus
    assert not {"VLLM_TARGET_DEVICE", "VLLM_ALLOW_INSECURE_SERIALIZATION"} & set(variables)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "VLLM_API_KEY is not set"),
        (["--port", "70000"], "at most 65535"),
        (["rollout.vllm.gpus=[0, 1]"], "describes 2 servers"),
        (["rollout.vllm.servers=3"], "describes 3 servers"),
        (["rollout.vllm.program=no-such-vllm"], "is not a program"),
        (["rollout.vllm.args=[--port=1]"], "sets --port itself"),
    ],
)
def test_mistakes_are_refused(recipe, capsys, words, message):
    assert main(["vllm", recipe, *words]) == 2
    assert message in capsys.readouterr().err


def test_a_checkpoint_is_refused_with_a_way_out(recipe, tmp_path, capsys):
    (tmp_path / "checkpoint" / "policy").mkdir(parents=True)
    (tmp_path / "checkpoint" / "state.json").touch()
    assert main(["vllm", recipe, f"model.name={tmp_path / 'checkpoint'}", "--print"]) == 2
    assert "rlhf export" in capsys.readouterr().err


def test_a_recipe_that_samples_nothing_is_refused(tmp_path, capsys):
    recipe = write_recipe(tmp_path / "sft.yaml", {"algorithm": {"name": "sft"}, "model": {"name": "unread"}})
    assert main(["vllm", recipe, "--print"]) == 2
    assert "needs a recipe for RL" in capsys.readouterr().err
