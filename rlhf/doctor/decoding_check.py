"""Checks the local engine's decoding, which on a GPU replays CUDA graphs, against a plain model in float64."""

import functools
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import torch

from rlhf.doctor import oracle
from rlhf.doctor.parts import Comparison, Finding, PartContext, Status, summarize
from rlhf.doctor.tiny_runs import TEMPERATURE, VOCABULARY, tiny_config, tiny_recipe, write_model
from rlhf.models.networks import language_model
from rlhf.models.pretrained import open_pretrained
from rlhf.runtime.topology import connect
from rlhf.samplers.interface import Completion, Request, Sampler
from rlhf.samplers.local.graphs import graphs_for
from rlhf.samplers.local.sampler import LocalEngine
from rlhf.trainer.weights import NetworkWeights

LIMITS = {"float32": 1e-3, "bfloat16": 0.2}  # in nats; a wrong key or position is off by about 1
PROMPT_LENGTHS, GROUP_SIZE, ROWS = (70, 33, 20, 1), 5, 9  # rows end and join, and a batch has padding


def check_decoding(context: PartContext) -> Finding:
    """Sample from a tiny model, and compare each token's logprob with transformers'. Warn if CUDA graphs fail."""
    topology = connect(1)
    device, folder = topology.device, context.folder / "model"
    if topology.rank == 0:  # transformers saves nothing on other ranks
        write_model(folder, tiny_config())
    topology.gather(None)
    recipe = tiny_recipe(context, "decoding", model={"name": str(folder)}, rollout={"local_batch_size": ROWS})
    source, requests, graphs = open_pretrained(str(folder), "model.name"), _requests(), graphs_for(device)
    comparisons: list[Comparison] = []
    for name, dtype in (("float32", torch.float32), ("bfloat16", torch.bfloat16)):
        weights = NetworkWeights(language_model(source, dtype).to(device), None, dtype)
        compile = dtype == torch.bfloat16 and recipe.train.compile is not False  # one dtype, as compiling is slow
        with closing(LocalEngine(recipe, source.config, weights, device, graphs=graphs, compile=compile)) as engine:
            engine.load(0)
            completions = engine.play([functools.partial(_sample, request) for request in requests])()
        comparisons += _compare(oracle.load(folder), requests, completions, name)
    finding = summarize(f"{len(requests)} samples{', by CUDA graphs' if graphs else ''}", comparisons)
    if finding.status == Status.OK and graphs and graphs.fault:
        advice = "Samples are right, but slow. Install the versions in requirements/pinned.txt, or generate with vLLM."
        return Finding(Status.WARNING, f"the local engine has no CUDA graphs, because {graphs.fault}", advice)
    return finding


def _requests() -> list[Request]:
    rng = np.random.default_rng(0)
    prompts = [rng.integers(VOCABULARY, size=length, dtype=np.int32) for length in PROMPT_LENGTHS]
    stops = frozenset(range(0, VOCABULARY, 12))
    return [
        Request(group=0, tokens=prompt, max_tokens=24, temperature=TEMPERATURE, seed=seed, stop_tokens=stops)
        for seed, prompt in enumerate(prompt for prompt in prompts for _ in range(GROUP_SIZE))
    ]


async def _sample(request: Request, sampler: Sampler) -> Completion:
    return await sampler.sample(request)


@torch.no_grad()
def _compare(
    model: torch.nn.Module, requests: list[Request], completions: list[Completion], dtype: str
) -> Iterator[Comparison]:
    for request, completion in zip(requests, completions, strict=True):
        row = {"prompt_tokens": request.tokens.tolist(), "response_tokens": completion.tokens.tolist()}
        error = np.abs(completion.logprobs - oracle.logprobs(model, row, TEMPERATURE).numpy()).max()
        yield Comparison(dtype, f"a logprob after a prompt of {len(request.tokens)}", float(error), LIMITS[dtype])
