"""The run folder: its logs, checkpoints and exports, and resuming from them."""
