"""The RL algorithms, each as one entry of data. Other code reads an entry's fields, and never compares its name."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from rlhf.runtime.user_code import load_module

Statistic = Literal["group", "batch", "running", "none"]
Reduction = Literal["sequence_mean", "token_mean", "token_budget"]
EstimatorKey = Literal["broadcast", "leave_one_out", "returns", "gae", "distill"]
ObjectiveKey = Literal["clip", "sapo", "cispo", "m2po", "reinforce"]
RatioLevel = Literal["token", "sequence"]
Lockable = Literal["norm_mean", "norm_std", "whiten_advantages", "reduction", "clip_low", "clip_high"]


@dataclass(frozen=True, kw_only=True)
class AlgorithmSpec:
    """An algorithm's parts, defaults and needs. The defaults are GRPO's; a recipe cannot change `locked` fields."""

    name: str
    norm_mean: Statistic = "group"
    norm_std: Statistic = "group"
    estimator: EstimatorKey | Callable[..., Any] = "broadcast"
    whiten_advantages: bool = False
    objective: ObjectiveKey | Callable[..., Any] = "clip"
    ratio_level: RatioLevel = "token"
    clip_low: float = 0.2
    clip_high: float = 0.2
    reduction: Reduction = "sequence_mean"
    dynamic_sampling: bool = False
    overlong_shaping: bool = False
    needs_critic: bool = False
    needs_teacher: bool = False
    on_policy_only: bool = False
    allows_reward_kl: bool = False
    locked: tuple[Lockable, ...] = ()
    needs_reference: bool = False  # even with no KL term
    top_k: int = 0  # its objective gets the logprobs of this many likeliest tokens
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)  # defaults; if it has any, no other is allowed

    def __post_init__(self) -> None:
        choices = [
            ("norm_mean", self.norm_mean, Statistic),
            ("norm_std", self.norm_std, Statistic),
            ("ratio_level", self.ratio_level, RatioLevel),
            ("reduction", self.reduction, Reduction),
            *[("locked", key, Lockable) for key in self.locked],
            *([] if callable(self.estimator) else [("estimator", self.estimator, EstimatorKey)]),
            *([] if callable(self.objective) else [("objective", self.objective, ObjectiveKey)]),
        ]
        for key, value, allowed in choices:
            if value not in get_args(allowed):
                raise ValueError(f"{self.name}: {key} is {value!r}; choose from {', '.join(get_args(allowed))}")
        if self.estimator == "gae" and not self.needs_critic:
            raise ValueError(f"{self.name}: the gae estimator needs needs_critic=True")
        if self.estimator == "distill" and not self.needs_teacher:
            raise ValueError(f"{self.name}: the distill estimator needs needs_teacher=True")
        if self.allows_reward_kl and not self.reads_token_rewards:
            raise ValueError(f"{self.name}: allows_reward_kl needs an estimator that reads per-token rewards")
        if not isinstance(self.top_k, int) or self.top_k < 0 or (self.top_k and not callable(self.objective)):
            raise ValueError(f"{self.name}: top_k should be a count of tokens, for an objective that is a function")
        if not isinstance(self.options, Mapping):
            raise ValueError(f"{self.name}: options should map each option's name to its default")
        for name, default in self.options.items():
            if not _is_json({name: default}):  # or else the run's config.yaml would not repeat the run
                raise ValueError(
                    f"{self.name}: a recipe cannot hold the option {name}={default!r:.60}; "
                    "use a finite number, text, a boolean, None, or a list or a dict by name of those"
                )

    @property
    def has_functions(self) -> bool:
        """True if its estimator or its objective is a user's function."""
        return callable(self.estimator) or callable(self.objective)

    @property
    def reads_rewards(self) -> bool:
        return self.estimator != "distill"

    @property
    def reads_token_rewards(self) -> bool:
        return self.estimator in ("returns", "gae") or callable(self.estimator)

    @property
    def reads_clip_range(self) -> bool:
        return self.objective not in ("sapo", "reinforce")


def _is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_json, value))
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, str | int | None)


_NORMALIZATION: tuple[Lockable, ...] = ("norm_mean", "norm_std", "whiten_advantages")
_ALL: tuple[Lockable, ...] = (*_NORMALIZATION, "reduction")

ALGORITHMS = {
    spec.name: spec
    for spec in (
        AlgorithmSpec(name="grpo"),
        AlgorithmSpec(name="dr_grpo", norm_std="none", reduction="token_budget", locked=_ALL),
        AlgorithmSpec(name="dapo", clip_high=0.28, reduction="token_mean",
                      dynamic_sampling=True, overlong_shaping=True),
        AlgorithmSpec(name="gspo", ratio_level="sequence", clip_low=3e-4, clip_high=4e-4, locked=("reduction",)),
        AlgorithmSpec(name="sapo", objective="sapo"),
        AlgorithmSpec(name="cispo", objective="cispo", clip_low=1.0, clip_high=5.0, reduction="token_mean"),
        AlgorithmSpec(name="m2po", objective="m2po", clip_low=0.3, clip_high=0.5, reduction="token_mean"),
        AlgorithmSpec(name="rloo", norm_std="none", estimator="leave_one_out", objective="reinforce",
                      reduction="token_mean", on_policy_only=True, locked=_ALL),
        AlgorithmSpec(name="ppo", norm_mean="none", norm_std="none", estimator="gae", whiten_advantages=True,
                      reduction="token_mean", needs_critic=True, allows_reward_kl=True),
        AlgorithmSpec(name="reinforce_plus_plus", norm_mean="none", norm_std="none", estimator="returns",
                      whiten_advantages=True, allows_reward_kl=True, locked=_ALL),
        AlgorithmSpec(name="reinforce_plus_plus_baseline", norm_std="none", whiten_advantages=True, locked=_ALL),
        AlgorithmSpec(name="opd", norm_mean="none", norm_std="none", estimator="distill", clip_high=0.28,
                      reduction="token_mean", needs_teacher=True, locked=_NORMALIZATION),
    )
}  # fmt: skip


_registrars: dict[str, dict[str, Any]] = {}  # the globals of the module that registered each name


def register_algorithm(spec: AlgorithmSpec) -> None:
    """Register an algorithm, so that a recipe can choose it with `algorithm.name`.

    A file or notebook that runs again replaces its own entry. Any other use of a taken name raises ValueError.
    """
    caller = sys._getframe(1).f_globals
    is_own = spec.name in _registrars and _source(_registrars[spec.name]) == _source(caller)
    if is_own or spec.name not in ALGORITHMS:
        ALGORITHMS[spec.name], _registrars[spec.name] = spec, caller
    elif ALGORITHMS[spec.name] != spec:
        raise ValueError(f"an algorithm named {spec.name!r} is already registered; choose another name")


def load_plugin(source: str, key: str) -> None:
    """Import the file or module `source`, so that it registers its algorithms. Errors name the setting `key`.

    Algorithms that only an earlier version of the file registered are removed.
    """
    current = vars(load_module(source, key))
    for name, registrar in list(_registrars.items()):
        if _source(registrar) == _source(current) and registrar is not current:
            ALGORITHMS.pop(name, None)
            del _registrars[name]


def _source(module_globals: dict[str, Any]) -> str | None:
    """Return the file that a module's globals belong to, or the module's name if it has no file."""
    source: str | None = module_globals.get("__file__") or module_globals.get("__name__")
    return source
