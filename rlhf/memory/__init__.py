"""Whether a job fits its GPUs, estimated from the model's config alone: `rlhf check --memory`."""
