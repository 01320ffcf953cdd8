"""A user's Python function as a verifier."""

import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any

from pydantic import create_model

from reward_server.errors import SetupError
from reward_server.protocol import Item, Result
from reward_server.signatures import signature
from reward_server.verifiers.base import Verifier


def verifier_class(function: Callable[..., Any]) -> type[Verifier]:
    """The function gets the item's fields that it names, or all with `**kwargs`. Other parameters become options."""
    parameters = signature(function).parameters
    if inspect.iscoroutinefunction(function) or "response" not in parameters:
        raise SetupError("a verifier is a plain function with a parameter `response`, such as f(response, reference)")
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    fields = [name for name in Item.model_fields if takes_all or name in parameters]
    options: dict[str, Any] = {
        name: (Any, ... if parameter.default is parameter.empty else parameter.default)
        for name, parameter in parameters.items()
        if name not in fields and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }

    class FunctionVerifier(Verifier):
        def judge(self, item: Item) -> Result:
            item.metadata = item.metadata or {}
            arguments = {name: getattr(item, name) for name in fields} | {name: getattr(self, name) for name in options}
            return _as_result(function(**arguments))

    return create_model("FunctionVerifier", __base__=FunctionVerifier, **options)


def _as_result(returned: Any) -> Result:
    reward, detail = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, "")
    if hasattr(reward, "item"):  # a NumPy or torch scalar
        reward = reward.item()
    if not isinstance(reward, numbers.Real) or not math.isfinite(reward):
        return Result.error(f"the verifier returned {reward!r}, not a finite number")
    return Result.ok(float(reward), str(detail))
