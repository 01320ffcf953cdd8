"""Samples from an OpenAI-style chat API for `rlhf eval`. Only text is exchanged, so no model or tokenizer is loaded."""
