"""What goes to vLLM's /v1/completions, and the little that is read of its answer."""

import msgspec
import orjson

from rlhf.samplers.interface import Request


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float]


class _Span(msgspec.Struct):
    version: str


class Choice(msgspec.Struct):
    index: int
    finish_reason: str | None
    token_ids: list[int]
    logprobs: _Logprobs
    weight_versions: list[_Span]


class _Answer(msgspec.Struct):
    choices: list[Choice]


# Two thirds of an answer are each token's name, offset and top logprobs. The decoder makes no object of those.
_decoder = msgspec.json.Decoder(_Answer)


def read_choices(body: bytes) -> list[Choice]:
    """Raises msgspec.DecodeError."""
    return sorted(_decoder.decode(body).choices, key=lambda choice: choice.index)


def request_body(request: Request, count: int, model: str | None) -> bytes:
    # The model's generation_config.json fills in whatever is left out.
    fields = {
        "model": model,
        "prompt": request.tokens,
        "n": count,
        "seed": request.seed,
        "max_tokens": request.max_tokens,
        "min_tokens": 0,
        "temperature": request.temperature,
        "top_k": request.top_k or 0,
        "top_p": request.top_p,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "watermarking": False,
        "stop_token_ids": sorted(request.stop_tokens),
        "ignore_eos": True,  # or the server's own end tokens would stop a sample too
        "logprobs": 0,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "return_weight_versions": True,
    }
    return orjson.dumps(fields, option=orjson.OPT_SERIALIZE_NUMPY)
