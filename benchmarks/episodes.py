"""Measures whether episodes wait for their tools concurrently: 2,048 of four turns, with a tool that sleeps a second.

The time is a step's `time/generate`, on a stand-in vLLM server. The bound is 1.5 times an episode that is played
alone, plus the CPU time that the server itself spends on the step. The trainer makes no update.
"""

import argparse
import asyncio
import json
import tempfile
from pathlib import Path

import psutil
from stand_in_vllm import stand_ins, uniform_model
from workloads import hardware, write_rows

import rlhf

GROUP, TURNS = 16, 4
CALL = '<tool_call>{"name": "wait", "arguments": {}}</tool_call>'
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


async def wait() -> str:
    """Waits a second."""
    await asyncio.sleep(1)
    return "Done."


def play(work: Path, model: str, urls: list[str], episodes: int, tokens: int) -> dict[str, float]:
    """Run one step of this many episodes, and return its metrics."""
    group = min(GROUP, episodes)
    rows = [
        {"prompt": f"Problem {index}. " + "Think it through, step by step. " * 8} for index in range(episodes // group)
    ]
    (work / "template.jinja").write_text(TEMPLATE)
    settings = {
        "output_dir": str(work / f"run-{episodes}"),
        "model": {"name": model},
        "data": {"train": write_rows(work / "rows.jsonl", rows), "chat_template": str(work / "template.jinja")},
        "algorithm": {"name": "grpo", "norm_mean": "batch", "norm_std": "batch"},  # equal rewards: nothing to compute
        "rollout": {
            "engine": "vllm", "urls": urls, "weight_sync": "folder", "prompts_per_step": len(rows),
            "samples_per_prompt": group, "max_new_tokens": (TURNS + 1) * tokens,
            "environment": {"tools": [f"{Path(__file__).resolve()}:wait"], "max_turns": TURNS},
        },
        "train": {"steps": 1},
    }  # fmt: skip
    run = rlhf.train(rlhf.load_recipe(settings), [lambda completions: [0.0] * len(completions)])
    metrics = json.loads((run / "metrics.jsonl").read_text())
    assert (metrics["tools/calls"], metrics["tools/errors"]) == (TURNS * episodes, 0), metrics
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=2048, help=f"in groups of {GROUP}")
    parser.add_argument("--tokens", type=int, default=64, help="a turn")
    options = parser.parse_args()
    if options.episodes < GROUP or options.episodes % GROUP or options.tokens < 32:
        parser.error(f"it takes whole groups of {GROUP} episodes, and at least 32 tokens")

    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        model = uniform_model(work / "model")
        with stand_ins(model, options.tokens, count=1, ending=CALL) as urls:
            [server] = psutil.Process().children()
            alone = play(work, model, urls, 1, options.tokens)["time/generate"]
            before = sum(server.cpu_times()[:2])
            seconds = play(work, model, urls, options.episodes, options.tokens)["time/generate"]
            serving = sum(server.cpu_times()[:2]) - before
    bound = 1.5 * alone + serving
    print(hardware())
    print(f"One episode alone: {alone:.2f} s. The server's own time: {serving:.2f} s.")
    print(
        f"{options.episodes:,} episodes: {seconds:.2f} s, which is {seconds / bound:.2f} of the bound ({bound:.2f} s)"
    )


if __name__ == "__main__":
    main()
