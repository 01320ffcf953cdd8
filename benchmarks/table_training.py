"""The sides of the table's rows on training and evaluation: rlhf's commands, and TRL or transformers on the same input.

Each returns a dict with the `seconds` of one step, or of the whole evaluation, and its process's `peak_gib`.
"""

import dataclasses
import functools
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import torch
import transformers
import workloads
from table_inputs import GROUP, TURN_WORDS, TURNS, Case, look_up, write_examples, write_prompts
from table_processes import Fork, has_logged, peak_gib, rlhf_command, split_cores, write_recipe
from trl_steps import StepClock, common_settings, train_with_grpo
from workloads import parity, read_rows

TRL_MICRO_BATCH = 4  # samples; as fast as 8, in less memory
TRL_PACKED_LENGTH = 512
TRL_PAIR_TOKENS = 512  # in a micro-batch. Short pairs are faster two at a time, and long ones alone
TOOL_BUDGET = 4 * TURNS * TURN_WORDS  # tokens, ample since TRL also counts the tool's replies
EVAL_SAMPLES, GENERATE_BATCH = 4, 64


def timed(steps: list[dict], peak: float) -> dict:
    """Return a side's result from the metrics of its timed steps."""
    return {"seconds": fmean(step["time/step"] for step in steps), "peak_gib": peak, "steps": steps}


def metrics_of(recipe: dict) -> list[dict]:
    """Return the timings and token counts of the recipe's run, by step."""
    rows = read_rows(Path(recipe["output_dir"], "metrics.jsonl"))
    kept = ("time/", "tokens/", "tools/", "grad_norm")
    return [{name: value for name, value in row.items() if name.startswith(kept)} for row in rows]


def time_steps(recipe: dict) -> dict:
    """Time `rlhf train`. It is killed in its last step, which is not timed, since TRL saves no checkpoint either."""
    steps, run = recipe["train"]["steps"] - 1, Fork(rlhf_command, "train", write_recipe(recipe))
    run.wait_until(has_logged(recipe, steps), interval=0.02)
    peak = run.peak_gib()
    run.kill()
    rows = metrics_of(recipe)[1:steps]
    if not all(row.get("grad_norm", 0) > 0 for row in rows):
        raise RuntimeError("a step had no gradient, so its time means nothing")
    return timed(rows, peak)


def base_recipe(case: Case) -> dict:
    return {"seed": case.seed, "output_dir": str(case.work / "run"), "model": {"name": case.model}}


def rl_recipe(case: Case, steps: int) -> dict:
    rollout = {"prompts_per_step": case.size.count, "samples_per_prompt": GROUP, "max_new_tokens": case.size.response}
    return base_recipe(case) | {
        "data": {"train": write_prompts(case, steps), "shuffle": False},
        "rewards": [{"function": f"{workloads.__file__}:parity"}],
        "algorithm": {"name": "dr_grpo"},
        "rollout": rollout,
        "train": {"steps": steps},
    }


def rl_step(case: Case, lora_rank: int | None = None, kl_coef: float = 0.0, dtype: str = "float32") -> dict:
    recipe = rl_recipe(case, case.steps + 1)
    recipe["model"] |= {"dtype": dtype, "lora": {"rank": lora_rank} if lora_rank else None}
    recipe["algorithm"]["kl_coef"] = kl_coef
    return time_steps(recipe)


def trl_rl_step(case: Case, lora_rank: int | None = None, kl_coef: float = 0.0, dtype: str = "float32") -> dict:
    from peft import LoraConfig

    lora = LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear") if lora_rank else None
    return time_grpo(case, {"beta": kl_coef, "bf16": dtype == "bfloat16"}, peft_config=lora)


def plugin_step(case: Case) -> dict:
    recipe = rl_recipe(case, case.steps + 1)
    plugin = Path(__file__).parents[1] / "examples/methods/high_entropy_tokens.py"
    return time_steps(recipe | {"algorithm": {"name": "high_entropy_tokens", "plugin": str(plugin)}})


def trl_plugin_step(case: Case) -> dict:
    return time_grpo(case, {"top_entropy_quantile": 0.2})


def time_grpo(case: Case, settings: dict, **arguments: object) -> dict:
    """Time TRL's GRPOTrainer. `settings` go to its config, and `arguments` to the trainer."""
    batch = {
        "seed": case.seed, "max_steps": case.steps, "num_generations": GROUP, "pad_to_multiple_of": None,
        "max_completion_length": case.size.response, "per_device_train_batch_size": TRL_MICRO_BATCH,
        "gradient_accumulation_steps": case.size.count * GROUP // TRL_MICRO_BATCH,
    }  # fmt: skip
    rows = train_with_grpo(case.model, write_prompts(case, case.steps), case.work, batch | settings, **arguments)
    return timed(rows[1:], peak_gib())


def tool_step(case: Case) -> dict:
    recipe = rl_recipe(case, case.steps + 1)
    environment = {"tools": [f"{Path(__file__).with_name('table_inputs.py')}:look_up"], "max_turns": TURNS}
    recipe["rollout"] |= {"environment": environment, "max_new_tokens": TOOL_BUDGET}
    result = time_steps(recipe)
    require_tool_calls(case, sum(step["tools/calls"] - step["tools/errors"] for step in result["steps"]))
    return result


def trl_tool_step(case: Case) -> dict:
    from trl.chat_template_utils import qwen3_template

    tokenizer = transformers.AutoTokenizer.from_pretrained(case.model, padding_side="left")
    tokenizer.response_template, replies = qwen3_template, []  # it reads calls in this syntax

    @functools.wraps(look_up)
    def counted() -> str:
        replies.append(look_up())
        return replies[-1]

    settings = {"max_tool_calling_iterations": TURNS - 1, "max_completion_length": TOOL_BUDGET}
    result = time_grpo(case, settings, tools=[counted], processing_class=tokenizer)
    require_tool_calls(case, len(replies) * (case.steps - 1) / case.steps)
    return result


def require_tool_calls(case: Case, calls: float) -> None:
    """Raise unless the timed steps' episodes called the tool between their turns, but for a stray sample."""
    if calls < 0.9 * (case.steps - 1) * case.size.count * GROUP * (TURNS - 1):
        raise RuntimeError(f"the episodes made only {calls:.0f} tool calls")


def train_on_vllm(case: Case, steps: int, staleness: int = 0) -> tuple[list[dict], float]:
    """Run `rlhf train` to its end against the case's server, and return its steps' metrics and its peak memory."""
    cores = split_cores()[0]
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(len(cores))
    recipe = rl_recipe(case, steps)
    recipe["rollout"] |= {"urls": [case.vllm_url], "max_staleness": staleness}
    run = Fork(rlhf_command, "train", write_recipe(recipe))
    run.wait_until(has_logged(recipe, steps), interval=0.02)
    peak = run.peak_gib()
    run.finish()  # a kill could cut a weight update short, and later rows use the server too
    return metrics_of(recipe), peak


def vllm_step(case: Case) -> dict:
    rows, peak = train_on_vllm(case, case.steps)
    return timed(rows[1:], peak)


def asynchronous_vllm_step(case: Case) -> dict:
    rows, peak = train_on_vllm(case, case.steps + 2, staleness=1)
    return timed(rows[2:-1], peak)  # the steps in which the pipeline is full


def trl_vllm_step(_: Case) -> dict:
    return {"skipped": "it sends weights over NCCL, which needs a GPU"}


def offline_recipe(case: Case, method: str, steps: int) -> dict:
    return base_recipe(case) | {
        "data": {"train": write_examples(case, method, steps), "shuffle": False},
        "algorithm": {"name": method},
        "train": {"steps": steps, "batch_size": case.size.count},
    }


def offline_step(case: Case, method: str) -> dict:
    return time_steps(offline_recipe(case, method, case.steps + 1))


def trl_offline_step(case: Case, method: str) -> dict:
    """Time TRL's trainer of `method`, on as many tokens in a step as rlhf has."""
    import trl
    from datasets import Dataset

    rows, row_tokens = case.size.count, case.size.prompt + case.size.response
    if method == "sft":
        tokens = rows * row_tokens
        length = math.gcd(tokens // 2, TRL_PACKED_LENGTH)
        settings = {
            "packing": True, "packing_strategy": "wrapped", "max_length": length, "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": tokens // (2 * length),
        }  # fmt: skip
    else:
        pairs = math.gcd(rows, max(1, TRL_PAIR_TOKENS // (2 * row_tokens)))
        settings = {
            "max_length": None, "per_device_train_batch_size": pairs, "gradient_accumulation_steps": rows // pairs,
        }  # fmt: skip
    name, clock = {"sft": "SFT", "reward_model": "Reward", "dpo": "DPO"}[method], StepClock()
    config = getattr(trl, f"{name}Config")(
        **common_settings(case.work), **settings, seed=case.seed, max_steps=case.steps, pad_to_multiple_of=None,
        train_sampling_strategy="sequential",
    )  # fmt: skip
    dataset = Dataset.from_list(read_rows(Path(write_examples(case, method, case.steps))))
    getattr(trl, f"{name}Trainer")(case.model, args=config, train_dataset=dataset, callbacks=[clock]).train()
    return timed(clock.rows[1:], peak_gib())


def time_evaluation(evaluate: Callable[[Case], None], case: Case) -> dict:
    """Time one call of `evaluate`, after one on a tiny input that makes its remaining imports."""
    warm_up = dataclasses.replace(case, size=case.size.shrunk(), work=case.work / "warm-up")
    warm_up.work.mkdir()
    evaluate(warm_up)
    started = time.perf_counter()
    evaluate(case)
    return {"seconds": time.perf_counter() - started, "peak_gib": peak_gib()}


def evaluate_with_rlhf(case: Case) -> None:
    recipe = rl_recipe(case, 1)
    recipe |= {"data": {"eval": recipe["data"]["train"]}, "eval": {"samples_per_prompt": EVAL_SAMPLES}}
    rlhf_command("eval", write_recipe(recipe))


def evaluate_with_generate(case: Case) -> None:
    """Load, generate and score with transformers. TRL's own evaluation does more, since it also computes the loss."""
    prompts = [row["prompt"] for row in read_rows(Path(write_prompts(case, 1)))]
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.model, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(case.model, dtype="float32")
    for chats, sampling in ((prompts, {}), (prompts * EVAL_SAMPLES, {"do_sample": True, "top_k": 0})):
        for start in range(0, len(chats), GENERATE_BATCH):
            inputs = tokenizer.apply_chat_template(
                chats[start : start + GENERATE_BATCH], add_generation_prompt=True, padding=True, return_tensors="pt"
            )
            tokens = model.generate(**inputs, max_new_tokens=case.size.response, **sampling)
            parity(tokens[:, inputs["input_ids"].shape[1] :].tolist())
