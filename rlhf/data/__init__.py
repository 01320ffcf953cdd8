"""From files to prompts."""

from rlhf.chat.template import ChatFormat
from rlhf.data.held_out import eval_sets
from rlhf.data.stream import PromptStream
from rlhf.data.table import prompts_from

__all__ = ["ChatFormat", "PromptStream", "eval_sets", "prompts_from"]
