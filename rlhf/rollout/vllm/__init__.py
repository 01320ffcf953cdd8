"""Samples from vLLM servers. The trainer talks to them over HTTP and never imports vLLM."""

from rlhf.rollout.vllm.checks import preflight
from rlhf.rollout.vllm.engine import VllmEngine

__all__ = ["VllmEngine", "preflight"]
