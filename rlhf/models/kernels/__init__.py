"""Attention, recurrence, linear and fused layers that replace the ones in transformers, for CPUs and GPUs."""
