"""The `data` section."""

from rlhf.config.section import Section


class DataConfig(Section):
    train: str | None = None
    """A file, or a hub data set."""
    eval: str | None = None
    """Held-out prompts."""
    prompt_key: str = "prompt"
    """The column that holds text, or a list of chat messages."""
    answer_key: str = "answer"
    """The column that reaches verifiers as `reference`."""
    system_prompt: str | None = None
    """Put before each prompt that has none."""
    shuffle: bool = True
    """Reshuffle each epoch."""
