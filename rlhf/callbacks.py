"""A Python program's callbacks: functions of an `Event`, and transformers' `TrainerCallback`s."""

import inspect
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

from reward_server.signatures import signature
from rlhf.config.recipe import AnyRecipe
from rlhf.runtime.errors import InputError

log = logging.getLogger(__name__)

_HOOKS = ("on_train_begin", "on_step_end", "on_log", "on_evaluate", "on_train_end")


@dataclass(frozen=True)
class Event:
    """A finished step or evaluation, as it is passed to a callback. The callback stops the run by returning True."""

    kind: Literal["step", "evaluation"]
    step: int  # how many steps are finished
    metrics: dict[str, float]  # the row of metrics.jsonl, or the held-out figures as `eval/SET/MODE/FIGURE`
    folder: Path
    headline: float | None = None  # for an evaluation: `eval.metric`, or minus the held-out loss


class CallbackActions(NamedTuple):
    """What the callbacks ask the loop to do after an event."""

    stop: bool = False
    save: bool = False
    evaluate: bool = False


class Callbacks:
    """Passes the loop's events to a program's callbacks: functions of an `Event`, and `TrainerCallback`s."""

    def __init__(self, callbacks: Any, recipe: AnyRecipe) -> None:
        """`callbacks` is one callback, a collection of them, or None. A `TrainerCallback` may be a class."""
        if callable(callbacks) or isinstance(callbacks, str) or not isinstance(callbacks, Iterable | None):
            callbacks = [callbacks]
        given = [one() if isinstance(one, type) and _has_hooks(one) else one for one in callbacks or ()]
        self._functions = [_require_event_function(one) for one in given if not _has_hooks(one)]
        hooked = list(filter(_has_hooks, given))
        self._hooks = _TrainerHooks(hooked, recipe) if hooked else None

    def __bool__(self) -> bool:
        return bool(self._functions or self._hooks)

    def begin(self, step: int, last_step: int, best: float | None) -> None:
        """Call each `TrainerCallback`'s `on_train_begin`. `step` steps are already done, and `best` is the best score.

        That is the highest `Event.headline` of the evaluations so far, or None. Plain functions are not called.
        """
        if self._hooks:
            self._hooks.begin(step, last_step, best)

    def notify(self, event: Event) -> CallbackActions:
        """Pass the event to every callback, and return what they ask for."""
        answers = [function(event) for function in self._functions]
        # Only a boolean counts, NumPy's included, because a lambda may return something else by accident.
        stop = any(type(answer).__name__ in ("bool", "bool_") and answer for answer in answers)
        actions = self._hooks.notify(event) if self._hooks else CallbackActions()
        return actions._replace(stop=stop or actions.stop)

    def end(self) -> None:
        """Call each `TrainerCallback`'s `on_train_end`. Plain functions are not called."""
        if self._hooks:
            self._hooks.call("on_train_end")


class _TrainerHooks:
    """Calls `TrainerCallback`s with the arguments that transformers' Trainer would pass, except for the model."""

    def __init__(self, callbacks: list[Any], recipe: AnyRecipe) -> None:
        from transformers import IntervalStrategy, TrainerCallback, TrainerControl, TrainerState

        self._callbacks, self._state, self._control = callbacks, TrainerState(), TrainerControl()
        self._args = SimpleNamespace(
            output_dir=recipe.output_dir, seed=recipe.seed, learning_rate=recipe.optimizer.lr,
            metric_for_best_model="eval_headline", greater_is_better=True, load_best_model_at_end=True,
            eval_strategy=IntervalStrategy.STEPS if recipe.data.eval else IntervalStrategy.NO,
        )  # fmt: skip
        for kind in map(type, callbacks):
            overridden = [name for name in dir(kind) if getattr(kind, name) is not getattr(TrainerCallback, name, None)]
            if uncalled := [name for name in overridden if name.startswith("on_") and name not in _HOOKS]:
                log.warning("%s.%s is never called. These are: %s.", kind.__name__, uncalled[0], ", ".join(_HOOKS))

    def begin(self, step: int, last_step: int, best: float | None) -> None:
        self._state.global_step, self._state.max_steps, self._state.best_metric = step, last_step, best
        self.call("on_train_begin")

    def notify(self, event: Event) -> CallbackActions:
        state, control = self._state, self._control
        state.global_step, control.should_save, control.should_evaluate = event.step, False, False
        state.epoch = event.metrics.get("epoch", event.metrics.get("data/epoch", state.epoch))
        metrics = event.metrics | ({} if event.headline is None else {"eval_headline": event.headline})
        if event.kind == "step":
            self.call("on_step_end")
        state.log_history.append(metrics | {"step": event.step})
        self.call("on_log", logs=metrics)
        if event.kind == "evaluation":
            self.call("on_evaluate", metrics=metrics)
        if event.headline is not None and (state.best_metric is None or event.headline > state.best_metric):
            state.best_metric, state.best_global_step = event.headline, event.step
        return CallbackActions(
            self._control.should_training_stop, self._control.should_save, self._control.should_evaluate
        )

    def call(self, hook: str, **keywords: Any) -> None:
        """Call the method named `hook` on each callback that has it."""
        for callback in (one for one in self._callbacks if hasattr(one, hook)):
            self._control = getattr(callback, hook)(self._args, self._state, self._control, **keywords) or self._control


def _has_hooks(callback: Any) -> bool:
    """Return whether `callback` is a `TrainerCallback`, judging by its methods."""
    return any(hasattr(callback, hook) for hook in _HOOKS)


def _require_event_function(callback: Any) -> Callable[[Event], Any]:
    """Return `callback`, or raise InputError unless it is a synchronous function of one argument."""
    try:
        signature(callback).bind(None)
    except TypeError:
        raise InputError(
            f"callbacks: {callback!r:.80} should be a function of one rlhf.Event, or a transformers.TrainerCallback"
        ) from None
    except ValueError:  # a built-in with no signature, such as `print`
        pass
    if inspect.iscoroutinefunction(callback):
        raise InputError(f"callbacks: {callback.__name__} is async, and nothing would await it. Make it synchronous.")
    return callback
