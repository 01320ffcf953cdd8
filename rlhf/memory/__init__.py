"""Estimates of a job's memory from the model's config alone, for `rlhf check --memory` and for sizing a run."""
