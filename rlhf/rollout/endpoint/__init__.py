"""Samples from an OpenAI-style chat API, for `rlhf eval`. Only text travels, so there is no model or tokenizer here."""

from rlhf.rollout.endpoint.engine import EndpointEngine, EndpointWorker
from rlhf.rollout.endpoint.prompts import open_sets

__all__ = ["EndpointEngine", "EndpointWorker", "open_sets"]
