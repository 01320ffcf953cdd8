"""Calls a plug-in's estimator and objective, checks what they return, and reports a mistake in one line."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from rlhf.config.algorithm import AlgorithmConfig
from rlhf.runtime.errors import PluginError, first_line

_ABSENT_FIELDS = (
    " `reference` is None without algorithm.kl_coef or needs_reference=True, `teacher` without needs_teacher=True, and "
    "`top_logprobs` without top_k. A sample that is out of the loss has no logprobs or entropy."
)


class Options(Mapping[str, Any]):
    """`algorithm.options` as a plug-in gets it. It notes which are read, so that a misspelt one can be reported."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values, self.unread = dict(values), set(values)

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            raise _MissingOption(name)
        self.unread.discard(name)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


class _MissingOption(KeyError):
    pass


def call_estimator(estimator: Callable[..., Any], trajectory: Any, group: Any, config: AlgorithmConfig) -> Tensor:
    """Return a plug-in's advantages for one trajectory, as a float64 scalar or one entry for each of its tokens."""
    result = _call("estimator", estimator, config, trajectory, group)
    like = torch.empty(trajectory.length, dtype=torch.float64)
    return _per_token(result, like, "estimator", "advantages", config).detach()


def call_objective(
    objective: Callable[..., Any], tokens: Any, config: AlgorithmConfig
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Return a plug-in's loss for each token, whether it clipped that token, and its own per-token metrics by name."""
    # The backward pass and the loss's other terms read these afterwards. PyTorch counts the changes to each tensor.
    shared = {name: getattr(tokens, name) for name in ("ratio", "old", "sampler", "reference")}
    versions = {name: tensor._version for name, tensor in shared.items() if tensor is not None}
    result = _call("objective", objective, config, tokens)
    if changed := next((name for name, version in versions.items() if shared[name]._version != version), None):
        raise _mistake("objective", config, f"changed tokens.{changed} in place. Use torch.where, or change a clone().")
    if not isinstance(result, tuple | list) or len(result) not in (2, 3):
        raise _mistake("objective", config, "should return (losses, clipped) or (losses, clipped, metrics).")
    returned, clipped, metrics = result[0], result[1], result[2] if len(result) == 3 else {}
    if not isinstance(metrics, Mapping):
        raise _mistake("objective", config, f"should return its metrics as a dict, not {type(metrics).__name__}.")
    # One number would be a mean over the micro-batch, and so depend on how the update is split.
    losses = _per_token(returned, tokens.logprobs, "objective", "losses", config, allows_scalar=False)
    if tokens.logprobs.requires_grad and not losses.requires_grad and losses.any():
        advice = "Return one tensor that is computed from tokens.logprobs, ratio, entropy or top_logprobs."
        raise _mistake("objective", config, f"returned losses with no gradient, which train nothing. {advice}")

    def each(value: Any, what: str) -> Tensor:
        return _per_token(value, tokens.logprobs, "objective", what, config).expand_as(tokens.logprobs)

    custom = {f"custom/{name}": each(value, f"the metric {name!r}") for name, value in metrics.items()}
    return losses, each(clipped, "`clipped`"), custom


def _call(role: str, function: Callable[..., Any], config: AlgorithmConfig, *arguments: Any) -> Any:
    try:
        return function(*arguments, config)
    except _MissingOption as error:
        given = f"The recipe has {', '.join(config.options)}." if config.options else "Set it in the recipe."
        raise _mistake(role, config, f"reads algorithm.options.{error.args[0]}, which is not set. {given}") from error
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own = [frame for frame in frames if frame.filename == frames[0].filename]
        place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        advice = _ABSENT_FIELDS if "NoneType" in str(error) else ""
        cause = f"{type(error).__name__}{place}: {first_line(error).rstrip('.')}"
        raise _mistake(role, config, f"raised {cause}.{advice}") from error


def _per_token(
    value: Any, like: Tensor, role: str, what: str, config: AlgorithmConfig, allows_scalar: bool = True
) -> Tensor:
    """Return `value` in the dtype and on the device of `like`, if it has that shape or is an allowed scalar."""
    wanted = f"return {'one number, or one' if allows_scalar else 'one number'} for each token"
    try:
        tensor = torch.as_tensor(value, dtype=like.dtype, device=like.device)
    except (TypeError, ValueError, RuntimeError):
        raise _mistake(role, config, f"returned {type(value).__name__} as {what}; {wanted}.") from None
    if tensor.shape != like.shape and not (allows_scalar and tensor.shape == ()):
        found = f"returned shape {tuple(tensor.shape)} as {what} of {len(like)} tokens"
        raise _mistake(role, config, f"{found}; {wanted}.")
    return tensor


def _mistake(role: str, config: AlgorithmConfig, text: str) -> PluginError:
    return PluginError(f"algorithm.name={config.name}: its {role} {text}")
