"""Everything between a reward and a loss, as pure functions. Nothing here knows of ranks or DeepSpeed."""
