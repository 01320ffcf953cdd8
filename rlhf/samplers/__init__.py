"""Samplers turn prompt tokens into response tokens: in the trainer's ranks, on vLLM, or behind an OpenAI-style API."""
