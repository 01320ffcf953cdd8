"""Samples from vLLM servers. The trainer talks to them over HTTP and never imports vLLM."""

from rlhf.samplers.vllm.checks import preflight
from rlhf.samplers.vllm.engine import VllmEngine
from rlhf.samplers.vllm.read_only import ServedEngine
from rlhf.samplers.vllm.serve_command import is_installed, recipe_for_servers

__all__ = ["ServedEngine", "VllmEngine", "is_installed", "preflight", "recipe_for_servers"]
