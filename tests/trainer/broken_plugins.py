"""Estimators that fail on rank 0, while the other ranks wait for its next pass."""

import rlhf

rlhf.register_algorithm(rlhf.AlgorithmSpec(name="misshapen", estimator=lambda *_: [[1.0]]))
rlhf.register_algorithm(rlhf.AlgorithmSpec(name="raising", estimator=lambda *_: 1 / 0))
