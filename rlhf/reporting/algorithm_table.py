"""The registered algorithms as a Markdown table, for `rlhf algorithms` and the manual."""

from collections.abc import Callable
from typing import Any

from rlhf.config.algorithm import METHODS
from rlhf.config.registry import ALGORITHMS, AlgorithmSpec

_OFFLINE = f"These train on a data set, with no rollouts: {', '.join(METHODS)}."
_HEADINGS = ("name", "mean/std", "estimator", "whiten", "objective", "clip", "reduction", "other")
_FLAGS = ("needs_critic", "needs_teacher", "on_policy_only", "allows_reward_kl", "dynamic_sampling", "overlong_shaping")


def algorithm_table() -> str:
    """Return a Markdown table with one row of default settings for each registered algorithm."""
    rows = [_HEADINGS, *map(_row, ALGORITHMS.values())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))
    lines = [
        "| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |" for row in rows
    ]
    return "\n".join([*lines, "", "A recipe cannot change a setting marked with !.", _OFFLINE])


def _row(spec: AlgorithmSpec) -> tuple[str, ...]:
    def setting(key: str) -> str:
        mark = "!" if key in spec.locked else ""
        return str(getattr(spec, key)).lower() + mark

    other = [flag for flag in _FLAGS if getattr(spec, flag)]
    if spec.ratio_level == "sequence":
        other.append("sequence ratio")
    return (
        spec.name,
        f"{setting('norm_mean')}/{setting('norm_std')}",
        _name(spec.estimator),
        setting("whiten_advantages"),
        _name(spec.objective),
        f"{setting('clip_low')}, {setting('clip_high')}" if spec.reads_clip_range else "",
        setting("reduction"),
        ", ".join(other),
    )


def _name(part: str | Callable[..., Any]) -> str:
    return part if isinstance(part, str) else getattr(part, "__name__", "custom")
