"""Rewards for samples, from verifiers over HTTP and from Python functions."""
