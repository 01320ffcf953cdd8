"""An environment's instance on its way from its episode to the reward functions, which run on rank 0."""

import pickle
from typing import Any

from rlhf.runtime.errors import RunError


class Lease:
    """While it exists, no other episode gets the instance. Pickled, it holds a copy of what can be pickled of that."""

    def __init__(self, instance: Any = None) -> None:
        self.instance = instance  # None if its episode failed

    def __reduce__(self) -> tuple[Any, ...]:
        if self.instance is None:
            return Lease, ()
        state = object.__getstate__(self.instance)
        attributes: Any = (state[0] or {}) | state[1] if isinstance(state, tuple) else state or {}  # with its slots
        return _copy, (_pickled(type(self.instance)), {name: _pickled(value) for name, value in attributes.items()})


def _pickled(value: Any) -> bytes | None:
    try:
        return pickle.dumps(value)
    except Exception:  # a client, a lock or a process, which most reward functions do not read
        return None


def _copy(pickled_kind: bytes | None, attributes: dict[str, bytes | None]) -> Lease:
    kind = pickle.loads(pickled_kind) if pickled_kind else object

    def missing(_: Any, name: str) -> Any:
        if name not in attributes and (pickled_kind or name.startswith("__")):
            raise AttributeError(f"{kind.__name__} has no attribute {name!r}")
        raise RunError(
            f"A reward function reads `{name}` of an environment, which cannot be pickled, and so cannot come from "
            "the rank that played the episode. Keep the result in a plain attribute, or return it from get_reward."
        )

    # A copy must not free what the instance itself still uses.
    members = {"__getattr__": missing, "__del__": lambda _: None}
    is_whole = pickled_kind and None not in attributes.values() and not hasattr(kind, "__del__")
    instance: Any = object.__new__(kind if is_whole else type(kind.__name__, (kind,), members))
    for name, value in attributes.items():
        if value is not None:
            object.__setattr__(instance, name, pickle.loads(value))
    return Lease(instance)
