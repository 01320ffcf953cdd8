"""The local sampler, which decodes inside the trainer's ranks."""
