"""The trainer: `client` is rank 0's handle on a model, and `engine` is each rank's part of it, under DeepSpeed."""
