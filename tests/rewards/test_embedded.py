import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import peft
import psutil
import pytest
import transformers

from rlhf.cli import main
from rlhf.config.rewards import RewardConfig
from rlhf.rewards.embedded import EmbeddedServer
from rlhf.rewards.scorer import Scorer
from rlhf.runtime.errors import InputError
from tests.support.processes import alive
from tests.support.scoring import ECHO, eventually, recipe, rewards, sample
from tests.support.vllm_servers import wait_for

TRAINER = """
import signal, sys
from rlhf.rewards.scorer import Scorer
from tests.support.scoring import ECHO, recipe, rewards
signal.signal(signal.SIGINT, lambda *_: None)
with Scorer(recipe({"verifier": ECHO})) as scorer:
    for line in sys.stdin:
        print(rewards(scorer, [line]), flush=True)
"""


def new_servers(before):
    return [child for child in set(psutil.Process().children()) - before if "reward_server" in child.cmdline()]


@pytest.mark.integration
def test_one_server_serves_every_entry_and_comes_back_if_it_dies():
    entries = [{"verifier": ECHO, "weight": 0.5}, {"verifier": ECHO, "options": {"scale": 10}}]
    before = set(psutil.Process().children())
    with Scorer(recipe(*entries)) as scorer:
        [server] = new_servers(before)
        one = sample(2)
        scorer.finish([one], 1)
        assert (one.reward, one.rewards) == (21, {"echo": 2, "echo_2": 20})
        family = [server, *server.children(recursive=True)]
        server.kill()
        assert rewards(scorer, [4]) == [42]
        [server] = new_servers(before)
        family += [server, *server.children(recursive=True)]
    eventually(lambda: not alive(family))


@pytest.mark.integration
def test_the_server_outlives_ctrl_c_but_not_the_trainer():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", TRAINER], cwd=root, start_new_session=True, **pipes) as trainer:
        trainer.stdin.write("1\n")
        assert trainer.stdout.readline() == "[1.0]\n"
        family = psutil.Process(trainer.pid).children(recursive=True)
        os.killpg(trainer.pid, signal.SIGINT)
        trainer.stdin.write("2\n")
        assert trainer.stdout.readline() == "[2.0]\n"
        assert family and alive(family) == family
        trainer.kill()
    eventually(lambda: not alive(family))


@pytest.mark.parametrize(
    ("entry", "message"),
    [({"verifier": "maths"}, "verifier=maths is unknown"), ({"verifier": ECHO, "options": {"skale": 1}}, "echo.skale")],
)
def test_a_server_that_cannot_start_says_why(entry, message):
    with pytest.raises(InputError, match=message):
        Scorer(recipe(entry)).__enter__()


def served(**options):
    """The GPU that each reward model of a real server's process would open, by the machine's numbering."""
    entries = {name: RewardConfig(verifier="reward_model", options=each) for name, each in options.items()}
    server = EmbeddedServer(entries)
    try:
        process = psutil.Process(server._child.process.pid)
        wait_for(process.environ)  # the kernel fills it in a moment after the start
        mask, command = process.environ().get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7"), " ".join(process.cmdline())
        command = re.sub(r"\$\{env:(\w+)\}", lambda match: process.environ()[match[1]], command)
    finally:
        server._child.process.kill()
        server.close()
    assert ".gpu=" not in command
    return {name: mask.split(",")[int(index)] for name, index in re.findall(r'=(\w+)\.device="cuda:(\d)"', command)}


@pytest.mark.parametrize(("mask", "second"), [("4,5", "5"), ("0,1,7", "1"), (None, "1")])
def test_gpu_reaches_past_the_launchers_mask_and_device_keeps_its_meaning(monkeypatch, mask, second):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask) if mask else monkeypatch.delenv("CUDA_VISIBLE_DEVICES", False)
    gpus = served(a={"gpu": 7}, b={"gpu": 0}, c={"gpu": 7}, d={"device": "cuda:1"})
    assert gpus == {"a": "7", "b": "0", "c": "7", "d": second}


@pytest.mark.parametrize("options", [{"gpu": "cuda:1"}, {"gpu": -1}, {"gpu": True}, {"gpu": 1, "device": "cpu"}])
def test_a_mistaken_gpu_is_refused(options):
    with pytest.raises(InputError, match=r"reward model.*gpu"):
        served(a=options)


def estimate(tiny, capsys, entry):
    main(["check", "quickstart", f"model.name={tiny()}", f"rewards=[{{verifier: reward_model, {entry}}}]", "--memory"])
    return re.findall(r"The reward model .* needs ([\d.]+) GiB, on (.*?)\.", capsys.readouterr().out)


LLAMA_8B = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


@pytest.mark.parametrize(
    ("config", "options", "weight_bytes", "gpu"),
    [
        (transformers.LlamaConfig(**LLAMA_8B), "", 2 * 7.505e9, "the trainer's first GPU"),  # 8.03B less its head
        (transformers.GPT2Config(), "gpu: 7, dtype: float32, batch_tokens: 4096", 4 * 124e6, "GPU 7"),
    ],
)
def test_the_estimate_counts_a_reward_model(tiny, tmp_path, capsys, config, options, weight_bytes, gpu):
    config.save_pretrained(tmp_path)
    [(size, place)] = estimate(tiny, capsys, f"options: {{model: {tmp_path}, {options}}}")
    assert weight_bytes < float(size) * 2**30 < 1.15 * weight_bytes + 3e8
    assert place == gpu


def test_an_adapter_counts_as_its_base_and_a_vision_tower_is_no_obstacle(tiny, tmp_path, capsys):
    transformers.Gemma3Config().save_pretrained(tmp_path / "base")
    peft.LoraConfig(base_model_name_or_path=str(tmp_path / "base")).save_pretrained(tmp_path / "adapter")
    base, adapter = (estimate(tiny, capsys, f"options: {{model: {tmp_path / name}}}") for name in ("base", "adapter"))
    assert base == adapter and float(base[0][0]) > 4


@pytest.mark.parametrize("entry", ["url: 'http://127.0.0.1:1'", "options: {model: unread, device: cpu}"])
def test_the_estimate_leaves_out_a_reward_model_that_is_elsewhere(tiny, capsys, entry):
    assert estimate(tiny, capsys, entry) == []
