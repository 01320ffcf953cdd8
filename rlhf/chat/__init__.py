"""Chat templates: rendering messages, and reading turns, reasoning and tool calls from a model's text."""
