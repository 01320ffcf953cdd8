"""Samples from vLLM servers. The trainer talks to them over HTTP and never imports vLLM."""

from rlhf.rollout.vllm.checks import preflight
from rlhf.rollout.vllm.engine import VllmEngine
from rlhf.rollout.vllm.fleet import is_installed
from rlhf.rollout.vllm.served import ServedEngine

__all__ = ["ServedEngine", "VllmEngine", "is_installed", "preflight"]
