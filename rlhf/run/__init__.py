"""What surrounds the loop: the run folder, checkpoints, resuming and stopping."""
