"""LoRA: training adapters, merging stored ones, and training single rows of a frozen embedding."""
