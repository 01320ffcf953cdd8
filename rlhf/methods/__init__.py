"""The training methods, written on the trainer, the sampler and the scorer."""
