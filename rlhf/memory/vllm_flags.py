"""Reads the flags in `rollout.vllm.args` that size a server's memory."""

import re

from rlhf.runtime.errors import InputError

UTILIZATION, MAX_MODEL_LEN = "--gpu-memory-utilization", "--max-model-len"
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}  # as vLLM reads them


def utilization(args: list[str]) -> float | None:
    if (text := split_off(args, UTILIZATION)[0]) is None:
        return None
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", text) or not 0 < float(text) <= 1:
        raise InputError(f"rollout.vllm.args: {UTILIZATION}={text} should be above 0 and at most 1.")
    return float(text)


def max_model_len(args: list[str]) -> int | None:
    """Return None if vLLM chooses the length that its cache can hold."""
    if (text := split_off(args, MAX_MODEL_LEN)[0]) in (None, "-1", "auto"):
        return None
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmKM]?)", text or "")):
        raise InputError(f"rollout.vllm.args: {MAX_MODEL_LEN}={text} should be a number of tokens, or -1.")
    return int(float(match[1]) * _SUFFIXES[match[2]])


def split_off(args: list[str], flag: str) -> tuple[str | None, list[str]]:
    """Return the flag's last value, and the arguments without it."""
    value, rest, words = None, [], iter(args)
    for word in words:
        name, equals, text = word.partition("=")
        if name.replace("_", "-") == flag:
            value = text if equals else next(words, "")
        else:
            rest.append(word)
    return value, rest
