"""Checks a model of an unlisted family: its packed logprobs must equal those of transformers' own eager model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.models.families import FAMILIES
from rlhf.models.networks import load_model
from rlhf.runtime.errors import InputError, first_line
from rlhf.trainer.client import Model
from rlhf.trainer.recomputation import free_bytes
from rlhf.types import TokenSequence

SAMPLES = 8  # of the first batch
TOKENS_AT_ONCE = 512  # eager attention makes all their scores
TOLERANCE = 2e-3  # in nats
ROUNDINGS = 3  # in bfloat16, how many times the eager model's own rounding error is allowed besides


def check_on_loading(model: Model) -> None:
    """Raise InputError if the model's logprobs on short packed samples differ from transformers' on each alone.

    A model of a family that is listed in `FAMILIES` is not checked.
    """
    source = model.shard.network.source
    if source.config.model_type in FAMILIES:
        return
    tokens = np.random.default_rng(0).integers(
        source.vocabulary, size=(2 * model.ranks.topology.replicas, 4, 6), dtype=np.int32
    )
    sequences = [TokenSequence(prompt, response) for prompt, *responses in tokens for response in responses]
    try:
        _compare(model, sequences, "short random samples")
    except InputError:
        raise
    except Exception as error:  # code that expects a mask or a cache can fail in any way
        raise InputError(f"{_subject(model)} does not run on packed samples: {first_line(error)}") from error
    model.ranks.run(lambda shard: shard.backend.release_prefetched(), model.shard)


def check_packing(model: Model, sequences: Sequence[TokenSequence]) -> None:
    """Raise InputError if the model's packed logprobs differ from transformers' on the eight longest `sequences`.

    Long ones reveal a sliding window that the model would apply only through its attention mask.
    A model of a family that is listed in `FAMILIES` is not checked.
    """
    if model.shard.network.source.config.model_type not in FAMILIES:
        ordered = sorted((one for one in sequences if one.length), key=lambda one: -len(one.prompt) - len(one.response))
        if ordered:
            _compare(model, ordered[:SAMPLES], "the first batch")


def _compare(model: Model, sequences: Sequence[TokenSequence], what: str) -> None:
    """Raise InputError if the packed logprobs of `sequences` differ from eager ones by more than rounding explains."""
    packed, network = torch.cat(model.predict(sequences)), model.shard.network
    fits = (free_bytes(model.ranks.topology.device) or 0) > 6 * network.shape.parameters
    results = {}
    for dtype in {model.shard.dtype, torch.float32}:
        eager = load_model(network.source, dtype, attn_implementation="eager", experts_implementation="eager")[0]
        eager.to(model.ranks.topology.device if fits else "cpu").eval()
        results[dtype] = torch.cat([_eager_logprobs(eager, one, network.lm_head.temperature) for one in sequences])  # type: ignore[arg-type]
        del eager
    gaps, rounding = ((logprobs - results[torch.float32]).abs() for logprobs in (packed, results[model.shard.dtype]))
    for summary in (torch.max, torch.mean):
        if not summary(gaps) <= (limit := TOLERANCE + ROUNDINGS * summary(rounding)):
            raise InputError(
                f"{_subject(model)} cannot be trained exactly: on {what}, its packed and eager logprobs differ by a "
                f"{summary.__name__} of {summary(gaps):.2g}, where rounding explains {limit:.2g}. "
                "Choose a listed family."
            )


@torch.no_grad()
def _eager_logprobs(model: Any, sequence: TokenSequence, temperature: float) -> Tensor:
    """Return the logprobs of a sequence's sampled tokens under a plain transformers model."""
    tokens = torch.from_numpy(np.concatenate([sequence.prompt, sequence.response])).long().to(model.device)
    parts, cache = [], dict[str, Any]()
    for inputs, targets in zip(tokens[:-1].split(TOKENS_AT_ONCE), tokens[1:].split(TOKENS_AT_ONCE), strict=True):
        output = model(input_ids=inputs[None], use_cache=len(tokens) > TOKENS_AT_ONCE + 1, **cache)
        cache = {name: value for name, value in output.items() if name in ("cache", "past_key_values")}
        parts.append((output.logits[0].float() / temperature).log_softmax(1).gather(1, targets[:, None])[:, 0].cpu())
    return torch.cat(parts)[len(sequence.prompt) - 1 :][sequence.actions].double()


def _subject(model: Model) -> str:
    source = model.shard.network.source
    return f"{source.name}, an unlisted {source.config.model_type} model,"
