"""Calls reward functions that were written for TRL or verl, as those trainers call them."""

import asyncio
import copy
import inspect
import math
import statistics
import threading
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from reward_server.protocol import Result
from reward_server.secrets import redact
from reward_server.signatures import signature
from rlhf.config.recipe import Recipe
from rlhf.data.formats import fold
from rlhf.data.layout import answer_keys
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.event_loop import EventLoop, as_error
from rlhf.runtime.forks import ending_forks
from rlhf.runtime.process_settings import OwnSettings
from rlhf.types import Sample

_NOT_COLUMNS = ("prompt", "completion", "completion_ids")

Logged = dict[str, list[float]]
Scores = tuple[list[Result | None], dict[str, float]]  # None where a reward does not apply; the means of what it logged


class Progress(NamedTuple):
    step: int
    last_step: int


class FunctionLoop:
    """Runs `async` functions on the main thread, so that signals work, unless a notebook's loop has that thread."""

    def __init__(self) -> None:
        self._main, self._beside = asyncio.new_event_loop(), EventLoop("reward-functions")

    def gather(self, values: list[Awaitable[Any]]) -> list[Any]:
        if threading.current_thread() is not threading.main_thread() or asyncio._get_running_loop():
            return self._beside.call(_gather, values)
        return self._main.run_until_complete(_gather(values))

    def close(self) -> None:
        self._beside.close()
        self._main.close()


class RewardFunction:
    def __init__(
        self, name: str, function: Callable[..., Any], options: dict[str, Any], recipe: Recipe, loop: FunctionLoop
    ) -> None:
        self._name, self._function, self._options, self._recipe, self._loop = name, function, options, recipe, loop
        self._lock = threading.Lock()  # users' functions do not expect to be called from two threads at once
        self._settings = OwnSettings(getattr(getattr(function, "func", function), "__module__", None))
        try:
            self._parameters = signature(function).parameters
        except (TypeError, ValueError):
            raise InputError(f"the reward {name} is not a Python function") from None
        self._required = [
            name
            for name, parameter in self._parameters.items()
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        ]
        # In a mix of sources, a batch may hold no row of the one that has the column.
        self._columns = dict.fromkeys(self._required if len(recipe.data.train) > 1 else ())
        self._takes_anything = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        if unknown := [key for key in options if key not in self._parameters and not self._takes_anything]:
            raise InputError(f"the reward {name} has no parameter {unknown[0]!r}, which its options give")
        if not self._takes_anything and not self._parameters.keys() & {
            *("completions", "completion_ids", "solution_str", "solution_strs")
        }:
            raise InputError(
                f"the reward {name} should look like TRL's f(completions, **kwargs) "
                "or verl's compute_score(data_source, solution_str, ground_truth, extra_info)"
            )

    @property
    def takes_one(self) -> bool:
        """True if the function is called for each sample, as verl's are."""
        return "solution_str" in self._parameters

    @property
    def takes_trainer_state(self) -> bool:
        is_trl = not self._parameters.keys() & {"solution_str", "solution_strs"}
        return is_trl and (self._takes_anything or "trainer_state" in map(fold, self._parameters))

    def score(self, samples: list[Sample], progress: Progress) -> Scores:
        logged: Logged = defaultdict(list)
        if self.takes_one:
            values = self._call([_verl_arguments(sample) | _about(sample) for sample in samples], samples)
        elif "solution_strs" in self._parameters:
            rows = [{f"{key}s": value for key, value in _verl_arguments(one).items()} | _about(one) for one in samples]
            [values] = self._call([{key: [row[key] for row in rows] for key in rows[0]}])
        else:
            [values] = self._call([self._trl_arguments(samples, progress, logged)])
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(samples):
            raise RunError(f"the reward {self._name} should return a list of {len(samples)}, not {values!r:.100}")
        results = [self._result(value, logged) for value in values]
        return results, {key: statistics.fmean(numbers) for key, numbers in logged.items()}

    def _call(self, calls: list[dict[str, Any]], samples: Sequence[Sample] = ()) -> list[Any]:
        """Call the function with each set of arguments. `samples` has each call's sample, if it has only one."""
        calls = [self._accepted(arguments | self._options) for arguments in calls]
        values: list[Any] = []
        try:
            # In the caller's thread, because a function that sets an alarm works only in the main one.
            with self._lock, self._settings.applied(), ending_forks():
                for arguments in calls:
                    values.append(self._function(**arguments))
                return self._loop.gather(values) if inspect.isawaitable(values[0]) else values
        except RunError:
            raise
        except SystemExit as error:
            raise RunError(redact(f"the reward {self._name} called sys.exit({error.code!r})")) from None
        except Exception as error:
            trace = "".join(traceback.format_exception(error, limit=-3)[1:]).rstrip()
            if len(values) < len(samples):
                sample = samples[len(values)]
                trace += f"\nIt was scoring the response {sample.response!r:.200} to {sample.prompt.origin or 'a row'}."
            raise RunError(redact(f"the reward {self._name} failed:\n{trace}")) from None  # the cause is not masked

    def _accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        arguments = {name: arguments[fold(name)] for name in self._parameters if fold(name) in arguments} | arguments
        if missing := [name for name in self._required if name not in arguments]:
            raise InputError(f"the reward {self._name} takes {missing[0]!r}, but there is only {list(arguments)}")
        return {key: value for key, value in arguments.items() if self._takes_anything or key in self._parameters}

    def _trl_arguments(self, samples: list[Sample], progress: Progress, logged: Logged) -> dict[str, Any]:
        def log_extra(column: str, values: list[Any]) -> None:
            for sample, value in zip(samples, values, strict=False):
                sample.details[f"{self._name}/{column}"] = redact(str(value))

        wants_ids = self._takes_anything or "completion_ids" in map(fold, self._parameters)
        data = self._recipe.data
        settings = [data.answer_key, *(source.answer_key for source in (*data.train, *data.eval.values()))]
        answers = [key.split(".")[-1] for setting in settings if setting for key in answer_keys(setting)]
        rows = [dict.fromkeys(answers, sample.prompt.reference) | sample.prompt.metadata for sample in samples]
        rows = [{fold(key): value for key, value in row.items()} | row for row in copy.deepcopy(rows)]
        rows = [_about(sample) | row for sample, row in zip(samples, rows, strict=True)]
        self._columns = self._columns | dict.fromkeys(key for row in rows for key in row if key not in _NOT_COLUMNS)
        return (
            {key: [row.get(key, row.get(fold(key))) for row in rows] for key in self._columns}
            | {
                "prompts": copy.deepcopy([sample.prompt.content for sample in samples]),
                "completions": [_completion(sample) for sample in samples],
                "completion_ids": _token_lists(samples) if wants_ids else None,
                "trainer_state": trainer_state(progress) if self.takes_trainer_state else None,
                "log_metric": lambda name, value: _log(logged, name, value),
                "log_extra": log_extra,
            }
            | ({"environments": [sample.environment.instance for sample in samples]} if samples[0].environment else {})
        )

    def _result(self, value: Any, logged: Logged) -> Result | None:
        extracted = None
        if isinstance(value, dict) and "score" in value:
            if "pred" in value:  # verl's name for the answer that a function extracted
                extracted = "" if value["pred"] is None else str(value["pred"]).strip()
            for key in value.keys() - {"score"}:
                _log(logged, key, value[key])
            value = value["score"]
        if value is None:
            return None
        if (number := _number(value)) is None:
            raise RunError(f"the reward {self._name} should give a number, None or a 'score', not {_shown(value)}")
        if not math.isfinite(number):
            return Result.error(f"the function returned {number}")
        return Result.ok(number, extracted=extracted)


def trainer_state(progress: Progress) -> Any:
    from transformers import TrainerState

    # TRL counts the steps that are done, so the first batch is scored at 0.
    return TrainerState(global_step=max(progress.step - 1, 0), max_steps=progress.last_step)


def _about(sample: Sample) -> dict[str, Any]:
    """Return the columns that describe the sample and not its row."""
    return {"truncated": sample.truncated, "group": sample.group}


async def _gather(values: list[Awaitable[Any]]) -> list[Any]:
    async def guarded(value: Awaitable[Any]) -> Any:
        try:
            return await value
        except SystemExit as error:  # a task would raise it through the loop
            raise as_error(error) from None

    return await asyncio.gather(*map(guarded, values))


def _log(logged: Logged, name: str, value: Any) -> None:
    if (number := _number(value)) is not None and math.isfinite(number):
        logged[name].append(number)


def _number(value: Any) -> float | None:
    try:
        return float(value) if hasattr(value, "__float__") and not isinstance(value, str) else None
    except (TypeError, ValueError, OverflowError, RuntimeError):  # such as a tensor of two elements
        return None


def _shown(value: Any) -> str:
    return f"an integer of {value.bit_length()} bits" if isinstance(value, int) else f"{value!r:.100}"


def _token_lists(samples: list[Sample]) -> list[list[int]]:
    """Return the responses' token ids. Equal ids share one object, so that each takes 8 bytes and not 40."""
    responses = [
        np.concatenate([part.response_tokens for part in sample.parts])
        if sample.later_parts
        else sample.response_tokens
        for sample in samples
    ]
    vocabulary = 1 + max(int(tokens.max(initial=0)) for tokens in responses)
    if vocabulary > sum(map(len, responses)):
        return [tokens.tolist() for tokens in responses]
    objects = np.arange(vocabulary).astype(object)
    return [objects[tokens].tolist() for tokens in responses]


def _completion(sample: Sample) -> Any:
    if sample.messages and (sample.activity or not isinstance(sample.prompt.content, str)):
        return copy.deepcopy(sample.messages)
    is_text = isinstance(sample.prompt.content, str)
    return sample.response if is_text else [{"role": "assistant", "content": sample.response}]


def _verl_arguments(sample: Sample) -> dict[str, Any]:
    metadata = copy.deepcopy(sample.prompt.metadata)
    extra_info = metadata.get("extra_info")
    return {
        "data_source": metadata.get("data_source"),
        "solution_str": sample.response,
        "ground_truth": copy.deepcopy(sample.prompt.reference),
        # verl counts the prompt and every message after it.
        "extra_info": (extra_info if isinstance(extra_info, dict) else {})
        | {"num_turns": 1 + max(len(sample.messages), 1), "rollout_reward_scores": {}},
    }
