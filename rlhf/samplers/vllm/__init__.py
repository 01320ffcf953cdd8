"""Samples from vLLM servers. The trainer talks to them over HTTP and never imports vLLM."""

from rlhf.samplers.vllm.checks import preflight
from rlhf.samplers.vllm.engine import VllmEngine
from rlhf.samplers.vllm.fleet import is_installed
from rlhf.samplers.vllm.served import ServedEngine

__all__ = ["ServedEngine", "VllmEngine", "is_installed", "preflight"]
