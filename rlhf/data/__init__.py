"""Reads data sets into prompts for RL and into tokenized examples for SFT, reward models and DPO.

A source (`sources`, `formats`) yields raw rows, a layout checks them, and a table keeps them. `prompts` and `examples`
tokenize a table's rows when they are drawn, in the order that `order` gives.
"""

from rlhf.data.prompts import PromptStream, eval_sets, prompts_from

__all__ = ["PromptStream", "eval_sets", "prompts_from"]
