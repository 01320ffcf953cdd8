"""Recipes, rollouts and launches for tests."""

import json
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import yaml

import rlhf
from tests.support.models import END, VOCABULARY

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(sys.executable).parent
BUDGET, TEMPERATURE = 20, 0.8
REWARDS = ROOT / "tests" / "support" / "rewards.py"


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def merge(base, update):
    if not isinstance(base, dict) or not isinstance(update, dict):
        return update
    return base | {key: merge(base.get(key), value) for key, value in update.items()}


def make_rollouts(model=None, steps=2, groups=5, seed=0, shared=False):
    """Uneven lengths, tool output, a flat group, and an unscored, an empty and a masked sample in each step.

    With a `model`, most rows have sampler logprobs, which are its own with noise. With `shared`, prompts start
    alike across groups, and responses within one, so that a micro-batch is a deep tree.
    """
    from tests.support.oracle import token_outputs

    rng, rows = random.Random(seed), []
    for step in range(1, steps + 1):
        for group in range(groups):
            prompt = rng.choices(range(VOCABULARY), k=1 if group == 3 else rng.randint(2, 14))
            if shared and group != 3:
                prompt = list(range(5, 11 + 2 * group)) + prompt[: 2 * group]  # the first is a prefix of the others
            for member in range(4):
                truncated = rng.random() < 0.25
                tokens = rng.choices(range(2, VOCABULARY), k=BUDGET if truncated else rng.randint(0, BUDGET - 2))
                if shared and member:
                    start = rows[-1]["response_tokens"][:-1][: min(len(tokens), (7, 2, 5)[member - 1])]
                    tokens[: len(start)] = start
                row = {
                    "step": step, "group": f"g{group}", "prompt_tokens": prompt,
                    "response_tokens": [] if (group, member) == (2, 0) else tokens + [END] * (not truncated),
                    "finish_reason": "length" if truncated else "stop",
                    "reward": None if (group, member) == (1, 2) else 0.7 if group == 0 else rng.uniform(-1, 1),
                    "mask_sample": (group, member) == (4, 1), "data_source": rng.choice(["near", "far", "other"]),
                }  # fmt: skip
                length = len(row["response_tokens"])
                if model and member != 3 and length:
                    noise = rng.choice([0.05, 0.6])
                    logprobs = token_outputs(model, row, TEMPERATURE)[0].tolist()
                    row["sampler_logprobs"] = [value + rng.gauss(0, noise) for value in logprobs]
                if length > 8 and member % 2:
                    row["action_mask"] = [int(not 3 <= index < 6) for index in range(length)]
                    row["turns"] = [
                        {"start": 0, "end": 3, "invalid_tool_call": member == 1},
                        {"start": 6, "end": length, "malformed_thinking": group % 2 == 0},
                    ]
                rows.append(row)
    return rows


def replay_settings(model, rollouts, output, **sections):
    return merge(
        {
            "output_dir": str(output),
            "model": {"name": str(model), "dtype": "float32"},
            "rollout": {
                "engine": "replay", "replay_path": str(rollouts), "prompts_per_step": 5, "samples_per_prompt": 4,
                "max_new_tokens": BUDGET, "temperature": TEMPERATURE,
            },
            "optimizer": {"name": "sgd", "lr": 0.1, "max_grad_norm": None},
            "train": {"steps": 2},
        },
        sections,
    )  # fmt: skip


def live_settings(model, /, folder, output="run", **sections):
    """A toy task: the reward is the share of a response's words that are w5 to w12."""
    rows = [{"prompt": f"w{5 + index} w{20 + index % 7}", "answer": str(index)} for index in range(11)]
    return merge(
        {
            "output_dir": str(folder / output),
            "model": {"name": str(model), "dtype": "float32"},
            "data": {"train": write_rows(folder / "prompts.jsonl", rows)},
            "rewards": [{"function": f"{REWARDS}:low_words"}],
            "rollout": {"engine": "local", "prompts_per_step": 4, "samples_per_prompt": 4, "max_new_tokens": 6},
            "optimizer": {"lr": 0.01},
            "train": {"steps": 4},
        },
        sections,
    )


def train(settings):
    """In this process. Returns the rows of metrics.jsonl."""
    return read_rows(rlhf.train(rlhf.load_recipe(settings)) / "metrics.jsonl")


def write_recipe(path, settings):
    path.write_text(yaml.safe_dump(settings))
    return str(path)


def free_port():
    """A connection is left in TIME_WAIT, so that for a minute the kernel gives the port only to who asks by number."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return listener.getsockname()[1]


def launcher(ranks, module, *arguments):
    address = ["--master_addr", "127.0.0.1", "--master_port", str(free_port())]
    return [str(PROGRAMS / "deepspeed"), "--num_gpus", str(ranks), *address, "--module", module, *map(str, arguments)]


def command(*arguments):
    return [str(PROGRAMS / "rlhf"), *map(str, arguments)]


def accelerator_for(arguments):
    """The GPUs, if there is one for each of the command's ranks. Nodes that are played by one machine get the CPU."""
    import torch

    words = list(map(str, arguments))
    ranks = max((int(words[at + 1]) for at, word in enumerate(words) if word in ("--gpus", "--num_gpus")), default=1)
    one_node = not {"--hostfile", "--nodes", "--num_nodes"} & set(words)
    return os.environ.get("DS_ACCELERATOR", "cuda") if one_node and ranks <= torch.cuda.device_count() else "cpu"


def start(arguments, cwd=ROOT, **options):
    environment = (
        os.environ | {"DS_ACCELERATOR": accelerator_for(arguments), "OMP_NUM_THREADS": "1"} | options.pop("env", {})
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(arguments, cwd=cwd, env=environment, start_new_session=True, **pipes | options)


def finish(process, timeout=900):
    try:
        output = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, 9)
        raise
    return process.returncode, output


def train_on_ranks(ranks, recipes, folder, **options):
    """One launch of the real launcher serves all `recipes`, since a launch takes far longer than a tiny run."""
    (folder / "recipes.json").write_text(json.dumps(recipes))
    status, output = finish(start(launcher(ranks, "tests.support.train_each", folder / "recipes.json"), **options))
    assert status == 0, output[-6000:]


def logs_without_timings(folder):
    """Return the rows of a run's metrics.jsonl and rollouts.jsonl, without what differs between two equal runs."""
    timeless = [
        {key: value for key, value in row.items() if not key.startswith(("time/", "perf/"))}
        for row in read_rows(folder / "metrics.jsonl")
    ]
    return timeless, read_rows(folder / "rollouts.jsonl")
