"""SFT, a reward model and DPO beside TRL's trainers: the same model, rows and cores. Needs `pip install trl`.

Both run one epoch with AdamW, in float32 on a CPU and in bfloat16 on a GPU. A time covers tokenizing, every pass of the
reference and every step, and not loading or saving the model. TRL's fastest of several settings counts.
"""

import argparse
import math
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
from step import word_problem
from workloads import MODEL, hardware, read_rows, run_alone, train, write_rows

import rlhf

ON_GPU = torch.cuda.is_available()
TOKENS_PER_ROW = 350  # about, so that a packed step has as many rows as any other
# By method: rows or packed sequences a pass, and further settings.
TRL_SETTINGS = {
    "sft": [
        (1, {"packing": True, "max_length": 1024}),
        (1, {"packing": True, "max_length": 2048}),
        (2, {"packing": True, "packing_strategy": "wrapped", "max_length": 512}),
    ],
    "reward_model": [(1, {}), (4, {})],
    "dpo": [(1, {}), (2, {"precompute_ref_log_probs": True})],
}


def make_rows(method: str, count: int) -> list[dict]:
    """Make rows with prompts of about 250 tokens, which share only the system prompt, and completions of about 100."""
    rng, rows = random.Random(0), []

    def message(role: str, parts: list[str]) -> list[dict]:
        return [{"role": role, "content": " ".join(parts)}]

    for number in range(count):
        prompt = message("user", [f"{number}.", *(word_problem(rng)[0] for _ in range(rng.randint(3, 5)))])
        chosen, rejected = (
            message("assistant", [word_problem(rng)[1] for _ in range(rng.randint(2, 4))]) for _ in "ab"
        )
        rows.append(
            {"prompt": prompt}
            | ({"completion": chosen} if method == "sft" else {"chosen": chosen, "rejected": rejected})
        )
    return rows


def time_trl(work: Path, method: str, setting: int, options: argparse.Namespace) -> float:
    import transformers
    import trl
    from datasets import Dataset

    kind, (size, keys) = {"sft": "SFT", "reward_model": "Reward", "dpo": "DPO"}[method], TRL_SETTINGS[method][setting]
    rows_per_pass = size * keys.get("max_length", TOKENS_PER_ROW) / TOKENS_PER_ROW
    config = getattr(trl, f"{kind}Config")(
        output_dir=str(work / "trl"), use_cpu=not ON_GPU, bf16=ON_GPU, activation_checkpointing=False,
        num_train_epochs=1, per_device_train_batch_size=size,
        gradient_accumulation_steps=math.ceil(options.batch / rows_per_pass),
        report_to="none", logging_strategy="no", save_strategy="no", disable_tqdm=True, **keys,
    )  # fmt: skip
    if method == "reward_model":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            options.model, dtype="float32", num_labels=1
        )
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    more = {"processing_class": transformers.AutoTokenizer.from_pretrained(options.model)}
    if method == "dpo" and not keys.get("precompute_ref_log_probs"):
        more["ref_model"] = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    trainer, started = getattr(trl, f"{kind}Trainer"), time.perf_counter()
    trainer(model, args=config, train_dataset=Dataset.from_list(read_rows(work / "rows.jsonl")), **more).train()
    return time.perf_counter() - started


def time_reading(settings: dict) -> float:
    """Return the seconds that a run spends on its rows before step 1: it reads all, and tokenizes up to 200."""
    from rlhf.data.examples import ExampleTable
    from rlhf.methods.offline import encoder_for
    from rlhf.trainer.recipe_models import open_policy

    recipe = rlhf.load_recipe(settings)
    policy, started = open_policy(recipe), time.perf_counter()
    table = ExampleTable(recipe.data.train[0], ["train"], recipe, encoder_for(recipe, policy))
    for index in range(min(recipe.train.batch_size, len(table))):  # the first batch, which is ready before its step
        table.draw(index)
    return time.perf_counter() - started


def compare(work: Path, method: str, options: argparse.Namespace) -> None:
    settings = {
        "output_dir": str(work / "rlhf"),
        "model": {"name": options.model},
        "data": {"train": write_rows(work / "rows.jsonl", make_rows(method, options.rows))},
        "algorithm": {"name": method},
        "train": {
            "batch_size": options.batch,
            "micro_batch_tokens": options.micro_batch_tokens,
            "zero_stage": options.zero_stage,
        },
    }
    memory, metrics = train(settings), read_rows(work / "rlhf/metrics.jsonl")
    ours = options.rows / (time_reading(settings) + sum(row["time/step"] for row in metrics))
    trained = sum(row["tokens/response"] for row in metrics) / options.rows
    computed = sum(row["tokens/computed"] for row in metrics) / options.rows
    print(f"{method}: {computed:.0f} tokens computed and {trained:.0f} trained for each row")
    print(f"  rlhf: {ours:.2f} rows/s, {memory:.1f} GB", flush=True)
    theirs = []
    for number, (size, keys) in enumerate(TRL_SETTINGS[method][: options.trl_settings]):
        peak = run_alone([sys.executable, *sys.argv, "--trl", str(work), method, str(number)])
        theirs.append((options.rows / float((work / "seconds").read_text()), peak))
        print(f"  TRL, {size} a pass, {keys}: {theirs[-1][0]:.2f} rows/s, {peak:.1f} GB", flush=True)
    if theirs:
        print(f"  {ours / max(theirs)[0]:.2f}x TRL's rows per second, in {memory / max(theirs)[1]:.2f}x its memory")


def time_start(work: Path, options: argparse.Namespace) -> None:
    rows = [{"messages": row["prompt"] + row["completion"]} for row in make_rows("sft", 1000)]
    text = Path(write_rows(work / "rows.jsonl", rows)).read_text()
    with (work / "rows.jsonl").open("w") as file:
        file.writelines([text] * 1000)
    data = {"train": str(work / "rows.jsonl")}
    seconds = time_reading({"model": {"name": options.model}, "algorithm": {"name": "sft"}, "data": data})
    print(f"start: a million chats, {len(text) / 1e6:.1f} GB, are ready to train on after {seconds:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*TRL_SETTINGS, "start"], default=[*TRL_SETTINGS, "start"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--batch", type=int, default=16, help="rows per step")
    parser.add_argument("--micro-batch-tokens", type=int, default=16384 if ON_GPU else 1400)
    parser.add_argument("--zero-stage", type=int, default=1 if ON_GPU else 0, help="one rank has nothing to shard")
    parser.add_argument("--trl-settings", type=int, help="try only the first N")
    parser.add_argument("--trl", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trl:
        work, method, setting = options.trl
        Path(work, "seconds").write_text(str(time_trl(Path(work), method, int(setting), options)))
        return
    print(hardware())
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            if part == "start":
                time_start(Path(folder), options)
            else:
                compare(Path(folder), part, options)


if __name__ == "__main__":
    main()
