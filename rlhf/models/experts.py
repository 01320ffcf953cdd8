"""Which experts a model's routers choose, and the balancing loss.

Both count each position that predicts a sampled token, once per sample, so neither depends on how samples are packed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rlhf.models.backbones import layers_of
from rlhf.models.families import family_of, modules_of_class

Counts = NDArray[np.int64]  # [layers with experts, experts]: how often each was chosen
BalanceCoefficients = NDArray[np.float32]  # the same shape: the loss per unit of probability that an expert is given
Routed = list[tuple[Tensor | None, Tensor]]  # each router's scores, if they are needed, and its choices

_ACTIVATIONS = {"softmax": lambda scores: scores.softmax(1), "sigmoid": torch.sigmoid, "none": lambda scores: scores}


class Routing:
    """Counts how often a model's routers choose each expert, and computes the load-balancing loss."""

    def __init__(self, backbone: Any) -> None:
        family = family_of(backbone.config)
        routers = {
            index: router
            for index, layer in enumerate(layers_of(backbone))
            for router in modules_of_class(layer, family.router)
        }
        self.layers = list(routers)
        self._experts = max(map(len, expert_weights(backbone).values()), default=0)
        self._activation = _ACTIVATIONS[family.router_activation]
        self._routed: Routed | None = None
        self.counts: Tensor | None = None
        self._coefficients: Tensor | None = None
        for router in routers.values():
            router.register_forward_hook(self._record)

    def begin(self, device: torch.device, coefficients: BalanceCoefficients | None = None) -> None:
        """Reset the counts for a new batch. With `coefficients`, its micro-batches also get a load-balancing loss."""
        if self.layers:
            self.counts = torch.zeros(len(self.layers), self._experts, dtype=torch.int64, device=device)
            self._coefficients = None if coefficients is None else torch.from_numpy(coefficients).to(device)

    @contextmanager
    def recording(self) -> Iterator[Routed]:
        """Yield a list that each router's (scores, chosen experts) is appended to while the block runs a forward pass.

        Nothing is counted until the list is passed to `count`. A layer that is recomputed later adds nothing.
        """
        self._routed = routed = Routed()
        try:
            yield routed
        finally:
            self._routed = None

    def count(self, routed: Routed, predicting: Tensor) -> Tensor | None:
        """Add the experts chosen at `predicting`, the positions that predict sampled tokens, to `counts`.

        Return those positions' load-balancing loss as [positions, 1], or None unless `begin` was given coefficients.
        """
        if self.counts is None:
            return None
        chosen = torch.stack([choices[predicting].flatten() for _, choices in routed])
        self.counts.scatter_add_(1, chosen, torch.ones_like(chosen))
        if self._coefficients is None:
            return None
        losses = []
        for (scores, _), coefficients in zip(routed, self._coefficients, strict=True):
            assert scores is not None
            weights = self._activation(scores.float())
            losses.append(weights @ coefficients / weights.sum(1))
        return nn.functional.embedding(predicting, torch.stack(losses).sum(0)[:, None])

    def _record(self, router: nn.Module, inputs: Any, outputs: tuple[Tensor, Tensor, Tensor]) -> None:
        if self._routed is not None:
            self._routed.append((None if self._coefficients is None else outputs[0], outputs[2]))


def expert_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return a model's expert weights by name. A layer's experts are stacked, as [experts, rows, columns]."""
    return {name: weight for name, weight in model.named_parameters() if weight.dim() == 3 and "experts." in name}


def balance_coefficients(counts: Counts, tokens: int, coef: float) -> BalanceCoefficients:
    """Return, as [layers, experts], the load-balancing loss per unit of router probability that a token gives.

    That loss is coef × the mean over layers of E Σ fᵢ Pᵢ. The shares fᵢ come from `counts`, so it is linear in each
    token's router probabilities.
    `counts` is how often each of the E experts was chosen in the batch, and `tokens` its number of sampled tokens.
    """
    layers, experts = counts.shape
    return (coef * experts / (layers * tokens) * counts / counts.sum(1, keepdims=True)).astype(np.float32)


def balance_metrics(counts: Counts, layers: list[int]) -> dict[str, float]:
    """Return each layer's greatest expert load over its mean, the worst of those, and the share of unused experts.

    `counts` is [layers, experts], and `layers` numbers its rows for the metrics' names. All zeros give {}.
    """
    if not counts.any():
        return {}
    imbalance = counts.max(1) / counts.mean(1)
    each = {f"experts/imbalance/{layer}": float(value) for layer, value in zip(layers, imbalance, strict=True)}
    return {"experts/imbalance": float(imbalance.max()), "experts/idle": float((counts == 0).mean())} | each
