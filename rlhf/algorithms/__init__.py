"""The formulas between a reward and a loss. Nothing here calls a model, or knows of ranks or DeepSpeed."""
