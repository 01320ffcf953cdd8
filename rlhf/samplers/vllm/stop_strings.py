"""Stop strings on servers that have no tokenizer: a turn is sampled in pieces, and cut where one of them ends."""

from dataclasses import replace

import numpy as np

from rlhf.samplers.interface import Completion, Request, Sampler

FIRST_TOKENS = 64  # later pieces are a quarter of the turn so far, which bounds both the waste and their number


async def complete_until_string(sampler: Sampler, request: Request) -> Completion:
    """What is cut off has no bearing on what came before, so the rest is a sample of the policy."""
    assert request.stop_strings
    tokens, logprobs, seed = np.zeros(0, np.int32), np.zeros(0, np.float32), request.seed
    while True:
        start = len(tokens)
        size = min(max(FIRST_TOKENS, start // 4), request.max_tokens - start)
        context = np.concatenate([request.tokens, tokens]) if start else request.tokens
        piece = await sampler.sample(replace(request, tokens=context, max_tokens=size, seed=seed, stop_strings=None))
        tokens, logprobs = np.concatenate([tokens, piece.tokens]), np.concatenate([logprobs, piece.logprobs])
        if end := request.stop_strings.first_end(request.tokens, tokens.tolist(), start):
            return Completion(tokens=tokens[:end], logprobs=logprobs[:end], finish_reason="stop")
        if piece.finish_reason == "stop" or len(piece.tokens) < size or len(tokens) == request.max_tokens:
            return Completion(tokens=tokens, logprobs=logprobs, finish_reason=piece.finish_reason)
        seed = (seed + 2**55 + 2**31) % 2**62  # the same seed would repeat the piece's draws
