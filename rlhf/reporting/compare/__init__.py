"""`rlhf compare`: two evaluations of the same prompts. Nothing here imports PyTorch."""

from rlhf.reporting.compare.paired import compare
from rlhf.reporting.compare.text import describe

__all__ = ["compare", "describe"]
