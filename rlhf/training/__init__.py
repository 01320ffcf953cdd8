"""Models on DeepSpeed. No other package imports it."""
