"""Held-out evaluation: running it, its statistics, the best step, and comparisons between runs."""
