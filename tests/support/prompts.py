def next_prompts(stream, count):
    """Draw `count` prompts from a PromptStream."""
    return [draw.prompt for draw in stream.draw(count)]
