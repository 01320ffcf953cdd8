"""Checks tiny runs of the real trainer: one update, a resume, and weight sync. Each check is a job on rank 0."""

import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlhf.api import train
from rlhf.config.recipe import Recipe
from rlhf.doctor import oracle
from rlhf.doctor.kernel_checks import DTYPES, relative_error
from rlhf.doctor.parts import Comparison, Finding, PartContext, Status, summarize
from rlhf.doctor.resource_checks import warn_if_not_downloaded
from rlhf.doctor.tiny_runs import (
    TEMPERATURE,
    copied_sections,
    shrink,
    tiny_config,
    tiny_recipe,
    write_model,
    write_prompts,
    write_rollouts,
)
from rlhf.models.precision import cast_trained, compute_dtype
from rlhf.models.pretrained import open_pretrained
from rlhf.plan import with_engine
from rlhf.runs.checkpoints import checkpoint_path, read_state
from rlhf.runs.export import export
from rlhf.runs.folder import RunFolder
from rlhf.runs.logs import ROLLOUTS, read_metrics, read_rows
from rlhf.runtime.errors import InputError
from rlhf.runtime.ranks import Ranks
from rlhf.samplers.vllm import is_installed, preflight
from rlhf.trainer.snapshot import open_snapshot

UPDATE_LIMITS = {"float32": 1e-4, "bfloat16": 1e-1}
RESUME_LIMIT = 5e-2  # a GPU may add in another order the second time; lost state is off by about 1
SAMPLER_LIMITS = {"float32": 2e-3, "bfloat16": 1e-1}  # on the mean difference of logprobs
# AdamW's first update is −lr × g / (|g| + eps). With the usual eps that is g's sign, which hides a wrong scale.
OPTIMIZER: dict[str, Any] = {"name": "adamw", "lr": 8.0, "eps": 1.0, "max_grad_norm": None}
PROMPT_WORDS = (1, 30, 60, 150)


def check_data_parallel(context: PartContext, ranks: Ranks) -> Finding:
    """Compare one GRPO update with a float64 reference, in float32 and bfloat16, under ZeRO-3 on several ranks."""
    title = "one rank" if len(ranks) == 1 else f"ZeRO-3 on {len(ranks)} ranks"
    return _check_updates(title, context, ranks, tiny_config(), _in_both_dtypes(context, sequence_parallel=1))


def check_sequence_parallel(context: PartContext, ranks: Ranks) -> Finding:
    """Compare one GRPO update under Ulysses sequence parallelism with a float64 reference. With one rank, only warn."""
    if len(ranks) == 1:
        return Finding(Status.WARNING, "sequence parallelism needs several ranks", "To check it, add --gpus 2.")
    on_each_machine = math.gcd(len(ranks), *ranks.run(getattr, ranks.topology, "local_size"))
    size = on_each_machine if on_each_machine > 1 else len(ranks)
    return _check_updates(f"Ulysses over {size} ranks", context, ranks, tiny_config(), _in_both_dtypes(context, size))


def check_family(context: PartContext, ranks: Ranks) -> Finding:
    """Compare one GRPO update with a float64 reference, on a tiny random model of the recipe's architecture.

    It trains with the recipe's dtype, LoRA, ZeRO stage, sequence parallelism, checkpointing and offload.
    """
    assert context.recipe
    model = context.recipe.model
    if warning := warn_if_not_downloaded(model.name):
        return warning
    config = shrink(open_pretrained(model.name, "model.name", model.unlisted).config)
    recipe = tiny_recipe(context, "run", optimizer=OPTIMIZER, **copied_sections(context.recipe))
    sizes = config.to_dict()  # for a size that differs by layer, this has the common value
    ratio = sizes["num_attention_heads"] // sizes["num_key_value_heads"]
    title = f"a tiny {config.model_type} with {ratio} query heads a key head, of size {sizes['head_dim']}"
    return _check_updates(title, context, ranks, config, [recipe])


def _in_both_dtypes(context: PartContext, sequence_parallel: int) -> list[Recipe]:
    keys = {"sequence_parallel": sequence_parallel}
    return [tiny_recipe(context, dtype, model={"dtype": dtype}, optimizer=OPTIMIZER, train=keys) for dtype in DTYPES]


def _check_updates(title: str, context: PartContext, ranks: Ranks, config: Any, recipes: list[Recipe]) -> Finding:
    """Train a random model of `config` for one step with each recipe, and compare the updates with the oracle's."""
    rows = write_rollouts(context.folder, 1, len(ranks))
    model_folder = write_model(context.folder / "model", config)
    for recipe in recipes:
        train(recipe)
    # The oracle comes second, as it is the trainer that keeps CPU tensors away from the recurrent layers' GPU kernels.
    model = oracle.load(model_folder)
    start, gradients = model.state_dict(), oracle.gradients(model, rows, TEMPERATURE)
    comparisons: list[Comparison] = []
    for recipe in recipes:
        comparisons += _compare_update(recipe, _dtype_name(recipe, ranks), start, gradients)
    return summarize(title, comparisons)


def _compare_update(
    recipe: Recipe, dtype: str, start: dict[str, Tensor], gradients: dict[str, Tensor]
) -> Iterator[Comparison]:
    """Yield the errors of a run's first update, by parameter, given the oracle's `gradients` at the weights `start`."""
    saved = _saved_tensors(recipe, 1)
    if lora := recipe.model.lora:
        # Each B starts at 0, so A has no gradient yet, and B's follows from that of the weight that it adds to.
        layers = [name.removesuffix(".weight") for name in gradients]
        gradients = {
            f"{layer}.lora_B.default.weight": (lora.effective_alpha / lora.rank)
            * gradients[f"{layer}.weight"]
            @ saved[f"weight/{layer}.lora_A.default.weight"].t()
            for layer in layers
            if f"weight/{layer}.lora_A.default.weight" in saved
        }
    for name, gradient in gradients.items():
        expected = -OPTIMIZER["lr"] * gradient / (gradient.abs() + OPTIMIZER["eps"])
        error = relative_error(saved[f"weight/{name}"] - start.get(name, 0), expected)
        yield Comparison(dtype, f"the update of {name}", error, UPDATE_LIMITS[dtype])
    if lora and "experts" in lora.target_modules:  # their adapters are in the logged norm, and not in the oracle's
        return
    norm = math.hypot(*(gradient.norm().item() for gradient in gradients.values()))
    logged = read_metrics(Path(recipe.output_dir))[1].get("grad_norm", math.nan)
    yield Comparison(dtype, "the gradient's norm", abs(logged / norm - 1), UPDATE_LIMITS[dtype])


def check_resume(context: PartContext, ranks: Ranks) -> Finding:
    """Compare a run that resumes from a checkpoint with one that never stopped.

    Both are in bfloat16, with updates so small that only the float32 master weights can hold them.
    """
    whole, resumed = (
        tiny_recipe(context, name, model={"dtype": "bfloat16"}, optimizer={"lr": 1e-4}, train={"steps": 2})
        for name in ("whole", "resumed")
    )
    write_rollouts(context.folder, 2, len(ranks))
    write_model(context.folder / "model", tiny_config())
    whole_folder = train(whole)
    shutil.copytree(whole_folder, resumed.output_dir)
    for after_step_1 in (_checkpoint(resumed, 2), Path(resumed.output_dir, "model")):
        shutil.rmtree(after_step_1)
    if read_metrics(train(resumed))[1] != read_metrics(whole_folder)[1]:  # a repeated step would have other timings
        return Finding(Status.FAILED, "the run began again instead of resuming")
    return summarize("saved, resumed and exported", _compare_resumed(whole, resumed))


def _compare_resumed(whole: Recipe, resumed: Recipe) -> Iterator[Comparison]:
    before, expected, actual = _saved_tensors(whole, 1), _saved_tensors(whole, 2), _saved_tensors(resumed, 2)
    for key in expected:
        kind, name = key.split("/", 1)
        if kind == "weight":
            error = relative_error(actual[key] - before[key], expected[key] - before[key])
            yield Comparison("next update", name, error, RESUME_LIMIT)
        else:
            yield Comparison("moments", key, relative_error(actual[key], expected[key]), RESUME_LIMIT)
    rounding_key = read_state(_checkpoint(whole, 2)).settle_rounding_key(whole.seed)
    for name, exported in oracle.load(Path(resumed.output_dir, "model")).named_parameters():
        rounded = cast_trained(actual[f"weight/{name}"], torch.bfloat16, rounding_key, name)
        yield Comparison("export", name, relative_error(exported, rounded), 0)


def check_weight_sync(context: PartContext, ranks: Ranks) -> Finding:
    """Train a tiny model for two steps on the recipe's engine, and check that step 2 sampled from updated weights.

    Servers in `rollout.urls` get no weights: only their settings are checked, and the result is a warning.
    """
    if not isinstance(context.recipe, Recipe):
        return Finding(Status.SKIPPED, "this method samples nothing")
    real = with_engine(context.recipe, ranks.topology.device)
    rollout = real.rollout
    if rollout.engine == "replay":
        return Finding(Status.SKIPPED, "a replay samples nothing")
    if rollout.urls:
        preflight(real)
        return Finding(
            Status.WARNING,
            "the servers in rollout.urls answer and are set up rightly; their weights are left alone",
            "A run compares their logprobs with the trainer's as it starts. rollout.urls=[] tests servers of its own.",
        )
    if rollout.engine == "vllm" and not is_installed(rollout.vllm.program):
        return Finding(
            Status.WARNING,
            f"vLLM is not installed: rollout.vllm.program={rollout.vllm.program} is not a program",
            "Install the `vllm` extra, or name the `vllm` of another environment in that key.",
        )
    write_model(context.folder / "model", _shrunk_for_engine(real))
    recipe = _sampling_recipe(context, real)
    train(recipe, [_count_even_words])
    return _compare_sampler(recipe, _dtype_name(recipe, ranks), context.folder)


def _shrunk_for_engine(real: Recipe) -> Any:
    """Return the config of a shrunk copy of the recipe's model, with enough heads for vLLM's tensor parallelism."""
    width = real.rollout.vllm.tensor_parallel
    try:
        config = open_pretrained(real.model.name, "model.name", real.model.unlisted).config
    except InputError:  # the part `family` has said why
        config = tiny_config(num_attention_heads=4 * width, num_key_value_heads=2 * width, hidden_size=256 * width)
    return shrink(config, width)


def _sampling_recipe(context: PartContext, real: Recipe) -> Recipe:
    """Write a few prompts, and return the recipe of a tiny two-step run on them with the engine of `real`."""
    sections = copied_sections(real)
    sections["train"]["steps"] = 2
    sizes = {"prompts_per_step": len(PROMPT_WORDS), "samples_per_prompt": 4, "max_new_tokens": 12}
    rollout = real.rollout.model_dump(include={"engine", "replay_path", "vllm", "weight_sync"})
    # The recipe's limit may exceed the tiny model's context. vLLM takes the last flag, and any flag over its --config.
    rollout["vllm"]["args"].append("--max-model-len=-1")
    data = {"train": write_prompts(context.folder, PROMPT_WORDS)}
    optimizer = {"lr": 5e-2 if real.model.lora else 2e-3}
    return tiny_recipe(context, "run", data=data, rollout=rollout | sizes, optimizer=optimizer, **sections)


def _count_even_words(completions: list[str], **_: Any) -> list[float]:
    return [sum(word[-1] in "02468" for word in completion.split()) for completion in completions]


def _compare_sampler(recipe: Recipe, dtype: str, folder: Path) -> Finding:
    """Compare the sampler's logprobs in step 2 with the oracle's on the weights after step 1."""
    rows: list[oracle.Row] = [line.row for line in read_rows(Path(recipe.output_dir, ROLLOUTS), dict, only_step=2)]
    export(_checkpoint(recipe, 1), folder / "updated")
    sampled = torch.tensor([value for row in rows for value in row["sampler_logprobs"]])
    with torch.no_grad():
        old, new = (
            torch.cat([oracle.logprobs(model, row, TEMPERATURE) for row in rows])
            for model in map(oracle.load, (folder / "model", folder / "updated"))
        )
    gap, moved = ((new - other).abs().mean().item() for other in (sampled, old))
    if gap <= SAMPLER_LIMITS[dtype] and moved < 3 * gap:  # stale weights might have passed too
        text = f"the update moved logprobs by {moved:.1e}, too little beside a gap of {gap:.1e}"
        return Finding(Status.WARNING, text)
    comparison = Comparison(dtype, "the sampler's mean logprob after an update", gap, SAMPLER_LIMITS[dtype])
    title = f"{recipe.rollout.engine} engine, after an update that moved logprobs by {moved:.1e}"
    return summarize(title, [comparison])


def _dtype_name(recipe: Recipe, ranks: Ranks) -> str:
    return str(compute_dtype(recipe, ranks.topology.device)).removeprefix("torch.")


def _checkpoint(recipe: Recipe, step: int) -> Path:
    return checkpoint_path(RunFolder(recipe.output_dir), step)


def _saved_tensors(recipe: Recipe, step: int) -> dict[str, Tensor]:
    """Read a checkpoint's master weights, keyed `weight/NAME`, and its AdamW moments, in float64."""
    files = open_snapshot(_checkpoint(recipe, step) / "policy")
    return {key: file.get_tensor(key).double() for key, file in files.items()}
