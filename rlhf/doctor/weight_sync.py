"""Whether the recipe's engine samples from the trainer's newest weights. Plain transformers is the judge."""

from pathlib import Path
from typing import Any

import torch

from rlhf.api import train
from rlhf.config.recipe import Recipe
from rlhf.doctor import oracle
from rlhf.doctor.findings import Distance, Finding, Status, Visit, judge
from rlhf.doctor.models import shrink, tiny_config, write_model
from rlhf.doctor.runs import TEMPERATURE, checkpoint_of, like, read_log, tiny_recipe, write_rows
from rlhf.models.precision import compute_dtype
from rlhf.models.pretrained import open_pretrained
from rlhf.plan import with_engine
from rlhf.runs.export import export
from rlhf.runtime.errors import InputError
from rlhf.runtime.ranks import on_rank_0
from rlhf.runtime.topology import connect
from rlhf.samplers.vllm import is_installed, preflight

LIMITS = {"float32": 2e-3, "bfloat16": 1e-1}  # on the mean difference of logprobs
PROMPT_WORDS = (1, 30, 60, 150)


def check_weight_sync(visit: Visit) -> Finding:
    """Two steps. The second one's samples must come from the weights that the first one made."""
    if not isinstance(visit.recipe, Recipe):
        return Finding(Status.SKIPPED, "this method samples nothing")
    real = with_engine(visit.recipe, connect(1).device)
    rollout = real.rollout
    if rollout.engine == "replay":
        return Finding(Status.SKIPPED, "a replay samples nothing")
    if rollout.urls:
        on_rank_0(lambda: preflight(real))
        return Finding(
            Status.WARNING,
            "the servers in rollout.urls answer and are set up rightly; their weights are left alone",
            "A run compares their logprobs with the trainer's as it starts. rollout.urls=[] tests servers of its own.",
        )
    if rollout.engine == "vllm" and not on_rank_0(lambda: is_installed(rollout.vllm.program)):
        return Finding(
            Status.WARNING,
            f"vLLM is not installed: rollout.vllm.program={rollout.vllm.program} is not a program",
            "Install the `vllm` extra, or name the `vllm` of another environment in that key.",
        )
    recipe = _live_recipe(visit, real)
    on_rank_0(lambda: _prepare(visit))
    train(recipe, [_even_words])
    return on_rank_0(lambda: _compare(recipe, visit.folder))


def _live_recipe(visit: Visit, real: Recipe) -> Recipe:
    sections = like(real)
    sections["train"]["steps"] = 2
    sizes = {"prompts_per_step": len(PROMPT_WORDS), "samples_per_prompt": 4, "max_new_tokens": 12}
    rollout = real.rollout.model_dump(include={"engine", "replay_path", "vllm", "weight_sync"})
    # The recipe's limit may exceed the stand-in's context. vLLM takes the last flag, and any flag over its --config.
    rollout["vllm"]["args"].append("--max-model-len=-1")
    return tiny_recipe(
        visit,
        "run",
        data={"train": str(visit.folder / "prompts.jsonl")},
        rollout=rollout | sizes,
        optimizer={"lr": 5e-2 if real.model.lora else 2e-3},
        **sections,
    )


def _prepare(visit: Visit) -> None:
    assert isinstance(visit.recipe, Recipe)
    name, width = visit.recipe.model.name, visit.recipe.rollout.vllm.tensor_parallel
    try:
        config = open_pretrained(name, "model.name", visit.recipe.model.unlisted).config
    except InputError:  # the family's line has said why
        config = tiny_config(num_attention_heads=4 * width, num_key_value_heads=2 * width, hidden_size=256 * width)
    write_model(visit.folder / "model", shrink(config, width))
    prompts = [" ".join(f"w{100 + word}" for word in range(length)) for length in PROMPT_WORDS]
    write_rows(visit.folder / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts])


def _even_words(completions: list[str], **_: Any) -> list[float]:
    return [sum(word[-1] in "02468" for word in completion.split()) for completion in completions]


def _compare(recipe: Recipe, folder: Path) -> Finding:
    dtype = str(compute_dtype(recipe, connect(1).device)).removeprefix("torch.")
    rows = [row for row in read_log(recipe, "rollouts.jsonl") if row["step"] == 2]
    export(checkpoint_of(recipe, 1), folder / "updated")
    sampled = torch.tensor([value for row in rows for value in row["sampler_logprobs"]])
    with torch.no_grad():
        old, new = (
            torch.cat([oracle.logprobs(model, row, TEMPERATURE) for row in rows])
            for model in map(oracle.load, (folder / "model", folder / "updated"))
        )
    gap, moved = ((new - other).abs().mean().item() for other in (sampled, old))
    if moved < 3 * gap <= 3 * LIMITS[dtype]:  # old weights would have passed too
        return Finding(
            Status.WARNING, f"the update moved logprobs by {moved:.1e}, too little beside a gap of {gap:.1e}"
        )
    subject = f"{recipe.rollout.engine} engine, after an update that moved logprobs by {moved:.1e}"
    return judge(subject, [Distance(dtype, "the sampler's mean logprob after an update", gap, LIMITS[dtype])])
