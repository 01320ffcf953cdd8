"""Chat templates: rendering messages, and finding turns, reasoning and tool calls in a model's text.

Start at `template.ChatFormat`. Every question about a template goes to it, and it probes the template for the answer.
"""
