"""Samples from an OpenAI-style chat API for `rlhf eval`. Only text is exchanged, so no model or tokenizer is loaded."""

from rlhf.samplers.openai.engine import EndpointEngine
from rlhf.samplers.openai.prompts import open_sets

__all__ = ["EndpointEngine", "open_sets"]
