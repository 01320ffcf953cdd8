"""A whole step beside TRL's GRPOTrainer: the same model, prompts, batch, reward and cores. Needs `pip install trl`.

Both run Dr.GRPO with AdamW: in float32 on a CPU, and in bfloat16 on a GPU, there with vLLM if it is installed.
"""

import argparse
import importlib.util
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
from workloads import MODEL, hardware, parity, read_rows, run_alone, train, typical, write_rows

ON_GPU = torch.cuda.is_available()
WITH_VLLM = ON_GPU and importlib.util.find_spec("vllm") is not None


def word_problem(rng: random.Random) -> tuple[str, str]:
    crates, each, sold, price = (rng.randint(3, 40) for _ in range(4))
    question = (
        f"A grocer buys {crates} crates with {each + 40} pears in each. She throws away {sold} bruised pears and "
        f"sells the rest for {price} cents a pear. How many cents does she take in? Explain each step."
    )
    good = crates * (each + 40) - sold
    return question, f"She has {crates} * {each + 40} - {sold} = {good} pears, and takes in {good * price} cents."


def write_prompts(path: Path, count: int, examples: int) -> str:
    rng, rows = random.Random(0), []
    for _ in range(count):
        worked = "".join("Question: {}\nAnswer: {}\n\n".format(*word_problem(rng)) for _ in range(examples))
        rows.append({"prompt": [{"role": "user", "content": f"{worked}Question: {word_problem(rng)[0]}"}]})
    return write_rows(path, rows)


def wait_for_device() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def train_with_trl(model: str, prompts: str, output: Path, **settings: object) -> list[dict]:
    """Run TRL's Dr.GRPO with more `settings` of its GRPOConfig, and return each step's metrics under our names."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    rows: list[dict] = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            self.began = time.perf_counter()
            rows.append({"tokens/response": 0})

        def on_step_end(self, *_: object, **__: object) -> None:
            wait_for_device()
            seconds = time.perf_counter() - self.began
            rows[-1] |= {"time/step": seconds, "time/train": seconds - rows[-1]["time/generate"]}

    clock = Clock()

    def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
        rows[-1]["tokens/response"] += sum(map(len, completion_ids))
        rows[-1]["time/generate"] = time.perf_counter() - clock.began
        return parity(completion_ids)

    config = GRPOConfig(
        output_dir=str(output), use_cpu=not ON_GPU, bf16=ON_GPU, model_init_kwargs={"dtype": "float32"},
        loss_type="dr_grpo", scale_rewards="none", beta=0.0, learning_rate=1e-6, shuffle_dataset=False,
        report_to="none", logging_strategy="no", save_strategy="no", disable_tqdm=True, **settings,
    )  # fmt: skip
    GRPOTrainer(model, reward, config, Dataset.from_list(read_rows(Path(prompts))), callbacks=[clock]).train()
    return rows


def run_trl_side(work: Path, options: argparse.Namespace) -> None:
    rows = train_with_trl(
        options.model, str(work / "prompts.jsonl"), work / "trl", use_vllm=WITH_VLLM, activation_checkpointing=ON_GPU,
        pad_to_multiple_of=None, max_steps=options.steps, num_generations=8, max_completion_length=options.tokens,
        per_device_train_batch_size=4, gradient_accumulation_steps=2 * options.prompts,
    )  # fmt: skip
    write_rows(work / "trl" / "metrics.jsonl", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--examples", type=int, default=0, help="worked examples before each question, 100 tokens each")
    parser.add_argument("--prompts", type=int, default=2, help="per step, with 8 samples each")
    parser.add_argument("--tokens", type=int, default=64, help="per response")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--trl-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trl_in:
        return run_trl_side(options.trl_in, options)

    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        prompts = write_prompts(work / "prompts.jsonl", options.prompts * options.steps, options.examples)
        memory = {"trl": run_alone([sys.executable, *sys.argv, "--trl-in", temporary])}
        memory["rlhf"] = train({
            "output_dir": str(work / "rlhf"),
            "model": {"name": options.model},
            "data": {"train": prompts, "shuffle": False},
            "rewards": [{"function": f"{Path(__file__).with_name('workloads.py')}:parity"}],
            "algorithm": {"name": "dr_grpo"},
            "rollout": {"engine": "vllm" if WITH_VLLM else "local", "prompts_per_step": options.prompts,
                        "max_new_tokens": options.tokens},
            "train": {"steps": options.steps},
        })  # fmt: skip
        print(hardware())
        rates = {name: typical(work / name, "tokens/response") / typical(work / name, "time/step") for name in memory}
        for name, rate in rates.items():
            seconds = typical(work / name, "time/step")
            print(f"{name}: {seconds:.1f} s per step, {rate:.0f} tokens/s, {memory[name]:.1f} GB")
        phases = (
            f"{phase} {typical(work / 'rlhf', f'time/{phase}'):.2f} s"
            for phase in ("generate", "reward", "train", "sync")
        )
        print(f"rlhf: {', '.join(phases)}; training at {typical(work / 'rlhf', 'perf/mfu'):.0%} of peak")
        print(f"{rates['rlhf'] / rates['trl']:.2f}x TRL's tokens per second")
    return None


if __name__ == "__main__":
    main()
