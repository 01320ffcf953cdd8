"""From files to prompts."""

from rlhf.data.chat import ChatFormat
from rlhf.data.stream import PromptStream, eval_sets

__all__ = ["ChatFormat", "PromptStream", "eval_sets"]
