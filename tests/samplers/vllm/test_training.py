"""Whole runs through the real launcher, on real vLLM servers."""

import contextlib
import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from rlhf.cli import main
from rlhf.runtime.errors import InputError
from rlhf.runtime.network import free_ports
from rlhf.samplers.vllm import preflight
from rlhf.samplers.vllm.launch import ServerProcess, still_starting
from rlhf.samplers.vllm.weight_update import Updater
from tests.support.environments import CALL
from tests.support.episodes import agent_settings, assert_trains_on_what_it_sampled
from tests.support.runs import ROOT, live_settings, read_rows, train, write_recipe, write_rows
from tests.support.vllm_servers import (
    GLOO,
    LONG_PROMPT,
    PROCESSED,
    PROGRAM,
    SMALL,
    ask,
    is_gone,
    real_server,
    recipe_for,
    requests_running,
    wait_for,
    write_model,
)

pytestmark = pytest.mark.vllm
USER_CODE = Path(__file__).with_name("user_code.py")
PROMPTS, SAMPLES = 4, 4


class Run:
    """The same few prompts come back at every step, so that a stale prefix cache would be hit."""

    def __init__(self, folder, model, *overrides, ranks=1, rows=PROMPTS, **rollout):
        draw = random.Random(0)
        self.prompts = [" ".join(map(str, draw.choices(range(50), k=140 + row))) for row in range(rows)]
        data = folder / "train.jsonl"
        data.write_text("".join(json.dumps({"prompt": prompt, "answer": "7"}) + "\n" for prompt in self.prompts))
        sizes = {"prompts_per_step": PROMPTS, "samples_per_prompt": SAMPLES, "max_new_tokens": 16}
        self.path, self.log = folder / "run", folder / "output"
        recipe = {
            "output_dir": str(self.path),
            "model": {"name": str(model)},
            "data": {"train": str(data), "shuffle": False},
            "rewards": [{"function": f"{USER_CODE}:even_tokens"}],
            "rollout": {"engine": "vllm", **sizes, **rollout},
            "optimizer": {"lr": 0.01},
            "train": {"steps": 3, "zero_stage": 3},
        }
        (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        command = [Path(sys.executable).with_name("rlhf"), "train"]
        if ranks > 1:
            command = [Path(sys.executable).with_name("deepspeed"), f"--num_gpus={ranks}", "--master_addr=127.0.0.1"]
            command += [f"--master_port={free_ports(1)[0]}", "--module", "rlhf.train"]
        environment = os.environ | {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
        with self.log.open("w") as log:
            self.process = psutil.Popen(
                [*command, folder / "recipe.yaml", *overrides], env=environment, stdout=log, stderr=subprocess.STDOUT
            )

    def rows(self, name):
        path = self.path / f"{name}.jsonl"
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def wait_for_step(self, step):
        while len(self.rows("metrics")) < step:
            assert self.process.poll() is None, self.log.read_text()
            time.sleep(0.02)

    def finish(self, status=0):
        assert self.process.wait(900) == status, self.log.read_text()
        return self.rows("metrics")

    def assert_matched_at_every_step(self, steps=3):
        metrics = self.finish()
        assert [row["step"] for row in metrics] == list(range(1, steps + 1))
        assert all(row["grad_norm"] > 0 for row in metrics)
        assert all(1 <= row["max_seq_mult_prob_error"] < 1.001 for row in metrics)

    def assert_each_prompt_was_trained_on_once(self):
        assert [row["prompt"] for row in self.rows("rollouts")] == [p for p in self.prompts for _ in range(SAMPLES)]

    def servers(self):
        family = self.process.children(recursive=True)
        return [member for member in family if "serve" in member.cmdline() and member.ppid() == self.process.pid]


@pytest.fixture
def start(tmp_path, model):
    runs = []

    def start(*overrides, **settings):
        runs.append(Run(tmp_path, model, *overrides, **settings))
        return runs[-1]

    yield start
    for run in runs:
        if run.process.poll() is None:
            for member in [*run.process.children(recursive=True), run.process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


@torch.no_grad()
def logprobs(folder, prompt, response):
    logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([prompt + response])).logits
    return logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(response)), response]


def assert_serves(url, folder):
    body = {"prompt": LONG_PROMPT, "logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
    body |= {"top_k": 0, "repetition_penalty": 1, "ignore_eos": True}
    choice = httpx.post(f"{url}/v1/completions", json=body, trust_env=False, timeout=60).json()["choices"][0]
    expected = logprobs(folder, LONG_PROMPT, choice["token_ids"])
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected.tolist(), abs=1e-3)


def test_the_whole_shape(start, model, streaming, tmp_path):
    """The launcher, 2 ranks, ZeRO-3, SP 2, vLLM, a reward server, tied embeddings and long prompts."""
    rewards = f"rewards=[{{verifier: math}}, {{function: '{USER_CODE}:even_tokens'}}]"
    run = start("train.sequence_parallel=2", "train.steps=4", rewards, ranks=2, urls=[streaming])
    run.assert_matched_at_every_step(4)
    rollouts = run.rows("rollouts")
    assert all(len(row["prompt_tokens"]) > 128 and row["rewards"]["math"] in (0, 1) for row in rollouts)
    assert "lm_head.weight" not in load_file(run.path / "model" / "model.safetensors")

    # The updates are large: weights that were one step old would have been far off.
    for folder, step in ((model, 2), (run.path / "model", 4)):
        row = max((row for row in rollouts if row["step"] == step), key=lambda row: len(row["response_tokens"]))
        one_step_off = logprobs(folder, row["prompt_tokens"], row["response_tokens"])
        assert (one_step_off - torch.tensor(row["sampler_logprobs"])).abs().exp().mean() > 1.1

    assert_serves(streaming, run.path / "model")
    with real_server(run.path / "model", tmp_path / "log", "--no-skip-tokenizer-init") as fresh:
        assert_serves(fresh.url, run.path / "model")


def test_lora_reaches_every_kind_of_server_from_zero_3(start, streaming, adapting, plain, proxy):
    """Adapters, a stream of merged weights and a folder of them, in one run."""
    proxies = [proxy(url) for url in (streaming, adapting, plain)]
    run = start("model.lora={rank: 4}", "optimizer.lr=0.03", ranks=2, urls=[each.url for each in proxies])
    run.assert_matched_at_every_step()
    assert [{body["model"] for body in each.prompts} for each in proxies] == [{None}, {"rlhf-policy"}, {None}]
    assert all(len(each.prompts) > 3 for each in proxies)
    assert sum(path == "/start_weight_update" for path, _ in proxies[1].seen) == 1
    assert_serves(plain, run.path / "model")
    assert not (run.path / "vllm" / "weights").exists()


@pytest.mark.slow
@pytest.mark.parametrize("weight_sync", ["stream", "folder"])
@pytest.mark.parametrize("zero_stage", [1, 3])
def test_each_transport_at_a_temperature_and_after_a_resume(start, streaming, weight_sync, zero_stage):
    settings = {"ranks": 2, "urls": [streaming], "weight_sync": weight_sync, "temperature": 0.7}
    start(f"train.zero_stage={zero_stage}", "train.steps=2", **settings).assert_matched_at_every_step(2)
    start(f"train.zero_stage={zero_stage}", "train.steps=4", **settings).assert_matched_at_every_step(4)


@pytest.mark.slow
def test_a_run_outlives_a_server_killed_in_mid_step_and_leaves_no_process(start):
    servers = {"program": PROGRAM, "servers": 2, "args": SMALL}
    run = start("train.steps=4", rows=4 * PROMPTS, vllm=servers, max_new_tokens=128)
    run.wait_for_step(1)
    family, (victim, _) = run.process.children(recursive=True), run.servers()
    url = f"http://127.0.0.1:{victim.cmdline()[-1].removeprefix('--port=')}"
    wait_for(lambda: requests_running(url, victim.environ()["VLLM_API_KEY"]))
    victim.kill()
    run.assert_matched_at_every_step(4)
    run.assert_each_prompt_was_trained_on_once()
    assert f"Leaving out the vLLM server {url}" in run.log.read_text()
    assert all(is_gone(member.pid) for member in family)
    assert sorted(path.name for path in (run.path / "vllm").iterdir()) == ["server-0.log", "server-1.log"]


@pytest.mark.slow
def test_a_killed_trainer_takes_its_servers_along(start):
    run = start("train.steps=1000", vllm={"program": PROGRAM, "args": SMALL})
    run.wait_for_step(1)
    family = run.process.children(recursive=True)
    assert len(run.servers()) == 1
    run.process.kill()
    wait_for(lambda: all(is_gone(member.pid) for member in family))


@pytest.mark.slow
def test_a_restarted_server_rejoins_with_the_current_weights(start, model, streaming, tmp_path):
    port = free_ports(1)[0]
    with real_server(model, tmp_path / "first", *GLOO, *PROCESSED, port=port) as server:
        run = start("train.steps=10000", "optimizer.lr=0.003", ranks=2, urls=[streaming, server.url])
        run.wait_for_step(2)
        server.process.kill()
        run.wait_for_step(4)
        ranks = run.process.children(recursive=True)
        for rank in ranks:  # so that the run does not converge while the server starts
            rank.suspend()
    with real_server(model, tmp_path / "second", *GLOO, *PROCESSED, port=port) as server:
        for rank in ranks:
            rank.resume()
        run.wait_for_step(len(run.rows("metrics")) + 4)
        assert (tmp_path / "second").read_text().count("POST /v1/completions") > 2
        assert f"{server.url} is back" in run.log.read_text()
        assert all(row["max_seq_mult_prob_error"] < 1.001 for row in run.rows("metrics"))


def test_the_manuals_command_starts_a_guarded_server_that_a_run_can_use(start, model, tmp_path, monkeypatch):
    blocks = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/guides/vllm.md").read_text(), re.DOTALL)
    [(export, serve)] = [block.splitlines() for block in blocks if block.startswith("export VLLM_API_KEY")]
    port, key = free_ports(1)[0], tmp_path / "key"
    settings = live_settings(model, tmp_path, rollout={"vllm": {"program": PROGRAM, "args": SMALL}})
    serve = serve.replace("recipe.yaml", write_recipe(tmp_path / "served.yaml", settings))
    serve = serve.replace("8000", str(port)).replace("0.0.0.0", "127.0.0.1")
    script = [export, f"printenv VLLM_API_KEY > {key}", f"DS_ACCELERATOR=cpu exec {serve}"]
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    server = ServerProcess(["bash", "-ec", "\n".join(script)], os.environ | {"PATH": path}, tmp_path / "log", port)
    try:
        began = time.monotonic()
        while still_starting([server], began, 600):
            time.sleep(0.25)
        assert ask(f"{server.url}/pause", method="POST").status_code == 401
        with pytest.raises(InputError, match=r"401.*needs the server's VLLM_API_KEY"):
            preflight(recipe_for(model, tmp_path, [server.url]))
        monkeypatch.setenv("VLLM_API_KEY", key.read_text().strip())
        start("train.steps=2", urls=[server.url]).assert_matched_at_every_step(2)
    finally:
        server.stop()


def test_a_wrong_logprob_mode_stops_the_run_before_any_update(start, plain):
    run = start(urls=[plain], temperature=0.7)
    assert run.finish(status=2) == []
    assert "--logprobs-mode processed_logprobs" in run.log.read_text()
    assert "Traceback" not in run.log.read_text()


@pytest.mark.slow
def test_a_wrong_architecture_stops_every_rank_with_one_message(tmp_path, streaming):
    other = write_model(tmp_path / "other", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    run = Run(tmp_path, other, ranks=2, urls=[streaming])
    assert run.finish(status=1) == []
    assert run.log.read_text().count("logprobs differ from the trainer's") == 1
    assert "Traceback" not in run.log.read_text()


def test_staleness_reaches_its_bound_and_no_more(start, streaming):
    run = start("train.steps=5", rows=5 * PROMPTS, urls=[streaming], max_staleness=1)
    assert [row["staleness/max"] for row in run.finish()] == [0, 1, 1, 1, 1]
    run.assert_each_prompt_was_trained_on_once()
    assert all(row["step"] - 1 - row["weights_version"] in (0, 1) for row in run.rows("rollouts"))


def test_multi_turn(start, streaming):
    run = start(urls=[streaming], max_new_tokens=200, environment={"factory": f"{USER_CODE}:ThreeTurns"})
    run.assert_matched_at_every_step()
    complete = [row for row in run.rows("rollouts") if len(row.get("turns", [])) == 3]
    assert complete
    assert all(0 in row["action_mask"] and row["messages"][1]["content"] == "7 8 9" for row in complete)


def test_outside_agents_and_stop_strings(model, streaming, tmp_path):
    """One word that this random model often says is a call."""
    folder = shutil.copytree(model, tmp_path / "model")
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"11"', json.dumps(CALL)))
    for name in ("with_tools", "in_parallel", "smolagent"):
        keys = {"engine": "vllm", "urls": [streaming], "stop": ["7", "8 "], "max_new_tokens": 300}
        settings = agent_settings(folder, tmp_path, name, **keys) | {"output_dir": str(tmp_path / name)}
        assert_trains_on_what_it_sampled(settings)
    rows = read_rows(tmp_path / "with_tools/rollouts.jsonl")
    turns = [
        message["content"] for row in rows for message in row.get("messages", []) if message["role"] == "assistant"
    ]
    assert any(turn.endswith("7") for turn in turns) and not any("7 " in turn for turn in turns)
    assert any(message["role"] == "tool" for row in rows for message in row.get("messages", []))


def test_a_function_that_uses_math_verify_gives_the_local_engines_rewards(model, streaming, tmp_path):
    rewards = [{"function": "tests.support.unruly_rewards:with_math_verify"}]
    for name, rollout in (("local", {}), ("vllm", {"engine": "vllm", "urls": [streaming], "max_staleness": 1})):
        data = {"train": write_rows(tmp_path / "a.jsonl", [{"prompt": "1 2", "answer": "14/2"}])}
        train(live_settings(model, tmp_path, name, data=data, rewards=rewards, rollout=rollout, train={"steps": 2}))
        rows = read_rows(tmp_path / name / "rollouts.jsonl")
        assert [row["reward"] for row in rows] == [sum(map(ord, row["response"])) % 2 for row in rows]
        assert {row["reward"] for row in rows} == {0, 1}


@pytest.mark.slow
def test_long_episodes_end_as_truncated_on_a_server_whose_cache_holds_less_than_the_models_context(start):
    """The model has 1,024 positions, and a token takes 512 bytes of cache."""
    servers = {"program": PROGRAM, "args": ["--kv-cache-memory-bytes=330000"]}
    run = start("train.steps=2", vllm=servers, max_new_tokens=800, environment={"factory": f"{USER_CODE}:Talkative"})
    run.assert_matched_at_every_step(2)
    assert [row["truncated_fraction"] for row in run.rows("metrics")] == [1, 1]
    [context] = map(int, re.findall(r"holds (\d+) tokens", run.log.read_text()))
    assert all(bool(row["response_tokens"]) == (len(row["prompt_tokens"]) < context) for row in run.rows("rollouts"))
    rollouts = [row for row in run.rows("rollouts") if row["response_tokens"]]
    assert len(rollouts) == PROMPTS * SAMPLES  # half of two steps
    lengths = [len(row["prompt_tokens"] + row["response_tokens"]) for row in rollouts]
    assert min(lengths) < max(lengths) == context <= 512  # some had no room for a turn, and some were cut within one
    assert all(row["action_mask"][-1] and row["messages"][-1]["role"] == "assistant" for row in rollouts)


@pytest.mark.slow
def test_a_killed_asynchronous_run_skips_no_prompt_and_repeats_none(start, streaming):
    def run():
        return start("train.steps=12", "train.checkpoint_every=2", rows=12 * PROMPTS, urls=[streaming], max_staleness=2)

    for step in (3, 7):
        interrupted = run()
        interrupted.wait_for_step(step)
        interrupted.process.kill()
        interrupted.process.wait()
    resumed = run()
    assert [row["step"] for row in resumed.finish()] == list(range(1, 13))
    resumed.assert_each_prompt_was_trained_on_once()


@pytest.mark.slow
def test_a_bfloat16_server_gets_a_float32_runs_weights_as_its_export_rounds_them(model, tmp_path, monkeypatch):
    sent, send = {}, Updater.send

    def recording(updater, update, bucket, handles):
        sent.update(bucket)
        return send(updater, update, bucket, handles)

    monkeypatch.setattr(Updater, "send", recording)
    with real_server(model, tmp_path / "log", *GLOO, *PROCESSED, "--dtype=bfloat16") as server:
        keys = {"rollout": {"engine": "auto", "urls": [server.url]}, "train": {"steps": 2}, "optimizer": {"lr": 1e-4}}
        rows = train(live_settings(model, tmp_path, rewards=[{"function": f"{USER_CODE}:even_tokens"}], **keys))
    assert max(row["token_mult_prob_error"] for row in rows) < 1.03
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--dtype", "bfloat16"]) == 0
    torch.testing.assert_close(sent, load_file(tmp_path / "out/model.safetensors"), rtol=0, atol=0)
