"""Samples from an OpenAI-style chat API, for `rlhf eval`. Only text travels, so there is no model or tokenizer here."""

from rlhf.samplers.openai.engine import EndpointEngine
from rlhf.samplers.openai.prompts import open_sets

__all__ = ["EndpointEngine", "open_sets"]
