"""`rlhf compare`: two evaluations of the same prompts. Nothing here imports PyTorch."""

from rlhf.evaluation.compare.paired import compare
from rlhf.evaluation.compare.text import describe

__all__ = ["compare", "describe"]
