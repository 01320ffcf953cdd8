"""Reward functions that were written for TRL or verl, called in this process or in a process of their own."""

import asyncio
import copy
import inspect
import itertools
import logging
import math
import os
import statistics
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

import numpy as np

from reward_server.protocol import Result, is_list
from reward_server.secrets import redact, remember
from reward_server.signatures import signature
from rlhf.config.recipe import Recipe
from rlhf.data.layout import answer_keys
from rlhf.data.rows import normalize_name
from rlhf.rewards.copies import RowCopies
from rlhf.rewards.process import as_float, bad_process_rewards, with_process_rewards
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.event_loop import EventLoop, as_error
from rlhf.runtime.processes import ChildProcess, close_in_forks, ending_forks
from rlhf.runtime.user_code import UserSettings, load_object
from rlhf.types import Sample, by_group

log = logging.getLogger(__name__)

_NOT_COLUMNS = ("prompt", "completion", "completion_ids")
_RESPONSE_PARAMETERS = {"completions", "completion_ids", "solution_str", "solution_strs"}
_LOAD_SECONDS = 600  # for a function's own process to import it

Logged = dict[str, list[float]]
# One result per sample, None where the reward does not apply; and the mean of each metric that the reward logged.
Scores = tuple[list[Result | None], dict[str, float]]


class Progress(NamedTuple):
    """The current and the final training step, for a function that takes `trainer_state`."""

    step: int
    last_step: int


class FunctionLoop:
    """The event loop for `async` reward functions.

    It runs on the main thread, so that signals work. From another thread, or under a notebook's own loop, a background
    loop is used instead.
    """

    def __init__(self) -> None:
        self._main, self._background = asyncio.new_event_loop(), EventLoop("reward-functions")

    def gather(self, values: list[Awaitable[Any]]) -> list[Any]:
        """Run the awaitables concurrently, and block until all their results are there."""
        if threading.current_thread() is not threading.main_thread() or asyncio._get_running_loop():
            return self._background.call(_gather, values)
        return self._main.run_until_complete(_gather(values))

    def close(self) -> None:
        self._background.close()
        self._main.close()


class RewardFunction:
    """A user's reward function, called with the arguments of TRL or verl according to its signature."""

    def __init__(
        self, name: str, function: Callable[..., Any], options: dict[str, Any], recipe: Recipe, loop: FunctionLoop
    ) -> None:
        self._name, self._function, self._options, self._recipe, self._loop = name, function, options, recipe, loop
        self._lock = threading.Lock()  # users' functions do not expect to be called from two threads at once
        self._settings = UserSettings(getattr(getattr(function, "func", function), "__module__", None))
        try:
            self._parameters = signature(function).parameters
        except (TypeError, ValueError):
            raise InputError(f"the reward {name} is not a Python function") from None
        self._shares_large_values = not self.is_per_sample  # concurrent calls would see one another's passing changes
        self._required = [
            name
            for name, parameter in self._parameters.items()
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        ]
        # The columns seen so far. In a mix of sources, a batch may lack a required column, which is then all None.
        self._columns = dict.fromkeys(self._required if len(recipe.data.train) > 1 else ())
        self._takes_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        if unknown := [key for key in options if key not in self._parameters and not self._takes_kwargs]:
            raise InputError(f"the reward {name} has no parameter {unknown[0]!r}, which its options give")
        if not self._takes_kwargs and not self._parameters.keys() & _RESPONSE_PARAMETERS:
            raise InputError(
                f"the reward {name} should look like TRL's f(completions, **kwargs) "
                "or verl's compute_score(data_source, solution_str, ground_truth, extra_info)"
            )

    @property
    def is_per_sample(self) -> bool:
        """Return whether the function is called once per sample, as verl's are, and not once per batch."""
        return "solution_str" in self._parameters

    @property
    def _is_trl(self) -> bool:
        return not self._parameters.keys() & {"solution_str", "solution_strs"}

    @property
    def takes_trainer_state(self) -> bool:
        return self._is_trl and (self._takes_kwargs or "trainer_state" in map(normalize_name, self._parameters))

    def score(self, samples: list[Sample], progress: Progress) -> Scores:
        """Call the function on `samples`, and return (a result for each, the mean of each metric that it logged).

        A result is None where the function returned None. Raises RunError if it fails or returns a wrong type, and
        InputError if it requires an argument that the rows lack.
        """
        copies = RowCopies(self._shares_large_values)
        try:
            scores = self._score(samples, progress, copies)
            if not copies.were_changed():
                return scores
        except RunError:
            if not copies.were_changed():
                raise
        # One sample may have been scored against what the function had changed for another.
        self._shares_large_values = False
        log.warning(
            "The reward %s changes a large argument, so it is called again, and each sample now gets its own copy. "
            "That takes memory for every sample. To avoid it, have the function copy what it changes.",
            self._name,
        )
        return self.score(samples, progress)

    def _score(self, samples: list[Sample], progress: Progress, copies: RowCopies) -> Scores:
        """Do the work of `score`, with the rows' values as `copies` gives them."""
        logged: Logged = defaultdict(list)
        if self.is_per_sample:
            calls = (_verl_arguments(sample, copies) | _sample_columns(sample) for sample in samples)
            values = self._call(calls, samples)
        elif "solution_strs" in self._parameters:
            rows = [
                {f"{key}s": value for key, value in _verl_arguments(sample, copies).items()} | _sample_columns(sample)
                for sample in samples
            ]
            [values] = self._call([{key: [row[key] for row in rows] for key in rows[0]}])
        else:
            [values] = self._call([self._trl_arguments(samples, progress, logged, copies)])
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(samples):
            raise RunError(f"the reward {self._name} should return a list of {len(samples)}, not {values!r:.100}")
        results = [self._to_result(value, sample, logged) for value, sample in zip(values, samples, strict=True)]
        return results, {key: statistics.fmean(numbers) for key, numbers in logged.items()}

    def _call(self, calls: Iterable[dict[str, Any]], samples: Sequence[Sample] = ()) -> list[Any]:
        """Call the function with each dict of arguments in `calls`, and return the list of its awaited results.

        Raises RunError if it fails. For per-sample calls, `samples` lets the message name the one that failed.
        """
        selected: Iterator[dict[str, Any]]
        selected = (self._select_arguments(arguments | self._options) for arguments in calls)
        # The calls take the same arguments, so a missing one shows here, and not as a failure of the function.
        selected = itertools.chain([next(selected)], selected)
        values: list[Any] = []
        try:
            # In the caller's thread, because a function that sets an alarm works only in the main one.
            with self._lock, self._settings.applied(), ending_forks():
                for arguments in selected:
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

    def _select_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments that the function accepts. Raises InputError if a required one is missing."""
        arguments = {
            name: arguments[normalize_name(name)] for name in self._parameters if normalize_name(name) in arguments
        } | arguments
        if missing := [name for name in self._required if name not in arguments]:
            raise InputError(f"the reward {self._name} takes {missing[0]!r}, but there is only {list(arguments)}")
        return {key: value for key, value in arguments.items() if self._takes_kwargs or key in self._parameters}

    def _trl_arguments(
        self, samples: list[Sample], progress: Progress, logged: Logged, copies: RowCopies
    ) -> dict[str, Any]:
        """Return the keyword arguments that TRL passes: prompts, completions, and a list for each data column."""

        def log_extra(column: str, values: list[Any]) -> None:
            for sample, value in zip(samples, values, strict=False):
                sample.details[f"{self._name}/{column}"] = redact(str(value))

        wants_ids = self._takes_kwargs or "completion_ids" in map(normalize_name, self._parameters)
        answers = answer_columns(self._recipe)
        rows = [dict.fromkeys(answers, sample.prompt.reference) | sample.prompt.metadata for sample in samples]
        rows = [
            {key: copies.of(value, sample) for key, value in row.items()}
            for sample, row in zip(samples, rows, strict=True)
        ]
        rows = [{normalize_name(key): value for key, value in row.items()} | row for row in rows]
        rows = [_sample_columns(sample) | row for sample, row in zip(samples, rows, strict=True)]
        self._columns = self._columns | dict.fromkeys(key for row in rows for key in row if key not in _NOT_COLUMNS)
        columns = {key: [row.get(key, row.get(normalize_name(key))) for row in rows] for key in self._columns}
        arguments: dict[str, Any] = columns | {
            "prompts": [copies.of(sample.prompt.content, sample) for sample in samples],
            "completions": [_completion(sample) for sample in samples],
            "completion_ids": _token_lists(samples) if wants_ids else None,
            "trainer_state": _trainer_state(progress) if self.takes_trainer_state else None,
            "log_metric": lambda name, value: _log(logged, name, value),
            "log_extra": log_extra,
        }
        if "action_masks" in self._parameters:  # as long as the tokens, so only for a function that names it
            arguments["action_masks"] = list(map(_action_mask, samples))
        if any(sample.environment for sample in samples):  # in a mix, only some sources may have one
            arguments["environments"] = [sample.environment and sample.environment.instance for sample in samples]
        return arguments

    def _to_result(self, value: Any, sample: Sample, logged: Logged) -> Result | None:
        """Convert one sample's returned number, or dict with a `score`, `steps` or `tokens`, to a result.

        None stays None. A dict's other numbers are appended to `logged`. A score of NaN or infinity gives an error
        result. Any other type, and malformed `steps` or `tokens`, raise RunError.
        """
        extracted, lists = None, {}
        if isinstance(value, dict):
            lists = {key: value[key] for key in ("steps", "tokens") if is_list(value.get(key))}
        if isinstance(value, dict) and ("score" in value or lists):
            if "pred" in value:  # verl's name for the answer that a function extracted
                extracted = "" if value["pred"] is None else str(value["pred"]).strip()
            for key in value.keys() - {"score", *lists}:
                _log(logged, key, value[key])
            value = value.get("score", 0.0)
        if value is None:
            return None
        if (number := as_float(value)) is None:
            raise RunError(f"the reward {self._name} should give a number, None or a 'score', not {_shown(value)}")
        if not math.isfinite(number):
            return Result.error(f"the function returned {number}")
        result = Result.ok(number, extracted=extracted)
        if not lists:
            return result
        try:
            return with_process_rewards(result, sample, self._is_trl and _is_given_as_messages(sample), **lists)
        except ValueError as error:
            raise bad_process_rewards(self._name, sample, error) from None


def answer_columns(recipe: Recipe) -> list[str]:
    """Return the names in every `answer_key`, of `data` and of each training and held-out source. `a.b` gives `b`."""
    data = recipe.data
    settings = [data.answer_key, *(source.answer_key for source in (*data.train, *data.eval.values()))]
    return [key.split(".")[-1] for setting in settings if setting for key in answer_keys(setting)]


def _trainer_state(progress: Progress) -> Any:
    from transformers import TrainerState

    # TRL counts the steps that are done, so the first batch is scored at 0.
    return TrainerState(global_step=max(progress.step - 1, 0), max_steps=progress.last_step)


def _sample_columns(sample: Sample) -> dict[str, Any]:
    """Return the extra columns that describe a sample and not its data row."""
    return {"truncated": sample.truncated, "group": sample.group}


async def _gather(values: list[Awaitable[Any]]) -> list[Any]:
    async def guarded(value: Awaitable[Any]) -> Any:
        try:
            return await value
        except SystemExit as error:  # a task would raise it through the loop
            raise as_error(error) from None

    return await asyncio.gather(*map(guarded, values))


def _log(logged: Logged, name: str, value: Any) -> None:
    if (number := as_float(value)) is not None and math.isfinite(number):
        logged[name].append(number)


def _shown(value: Any) -> str:
    return f"an integer of {value.bit_length()} bits" if isinstance(value, int) else f"{value!r:.100}"


def _token_lists(samples: list[Sample]) -> list[list[int]]:
    """Return the responses' token ids. Equal ids share one object, so that each takes 8 bytes and not 40."""
    responses = [np.concatenate([sequence.response for sequence in sample.sequences]) for sample in samples]
    vocabulary = 1 + max(int(tokens.max(initial=0)) for tokens in responses)
    if vocabulary > sum(map(len, responses)):
        return [tokens.tolist() for tokens in responses]
    objects = np.arange(vocabulary).astype(object)
    return [objects[tokens].tolist() for tokens in responses]


def _action_mask(sample: Sample) -> list[bool]:
    """Return, for each of a sample's `completion_ids`, whether the policy sampled it."""
    masks = [np.isin(np.arange(len(sequence.response)), sequence.actions) for sequence in sample.sequences]
    return np.concatenate(masks).tolist()


def _is_given_as_messages(sample: Sample) -> bool:
    """Return whether a TRL function gets the parsed messages of a sample, and not the text of its `response`."""
    return bool(sample.messages and (sample.activity or not isinstance(sample.prompt.content, str)))


def _completion(sample: Sample) -> Any:
    """Return a response as TRL passes it: text for a text prompt, and messages for a chat or a multi-turn episode."""
    if _is_given_as_messages(sample):
        return copy.deepcopy(sample.messages)
    is_text = isinstance(sample.prompt.content, str)
    return sample.response if is_text else [{"role": "assistant", "content": sample.response}]


def _verl_arguments(sample: Sample, copies: RowCopies) -> dict[str, Any]:
    """Return the keyword arguments that verl passes to `compute_score` for one sample."""
    metadata = sample.prompt.metadata
    extra_info = copies.of(metadata.get("extra_info"), sample)
    return {
        "data_source": copies.of(metadata.get("data_source"), sample),
        "solution_str": sample.response,
        "ground_truth": copies.of(sample.prompt.reference, sample),
        # verl counts the prompt and every message after it.
        "extra_info": (extra_info if isinstance(extra_info, dict) else {})
        | {"num_turns": 1 + max(len(sample.messages), 1), "rollout_reward_scores": {}},
    }


class _Lost(Exception):
    """A function's process hung or died during a call."""


class _Answer(NamedTuple):
    """The outcome of one call to a function's process."""

    samples: list[Sample]
    results: list[Result | None]
    logged: dict[str, float]
    seconds: float | None  # None if the process hung or died


class FunctionProcess:
    """A reward function in a child process, which is killed and restarted if the function hangs or dies."""

    def __init__(self, name: str, index: int, recipe: Recipe) -> None:
        self._name, self._index, self._recipe = name, index, recipe
        self._timeout, self._lock = recipe.rewards[index].timeout, threading.Lock()
        self._child: ChildProcess | None = None
        self._sample_seconds = 0.0  # the mean time per sample in the last batch
        self._start()

    def close(self) -> None:
        """Kill the process, with whatever the function has started."""
        if self._child:
            self._child.stop()
            self._connection.close()
            self._child = None

    def score(self, samples: list[Sample], progress: Progress) -> Scores:
        """Score a batch, and return (a result or None for each sample, the mean of each metric that was logged).

        A response on which the function hangs or dies gets an error result with `caused_by_response`. An exception in
        the function raises RunError.
        """
        with self._lock:
            answers = self._score_batch(samples, progress)
            self._update_sample_seconds(answers)
        results: dict[Sample, Result | None] = {}
        logged: dict[str, list[float]] = defaultdict(list)
        for answer in answers:
            results.update(zip(answer.samples, answer.results, strict=True))
            for key, mean in answer.logged.items():
                logged[key] += [mean] * len(answer.samples)
        return [results[sample] for sample in samples], {key: statistics.fmean(means) for key, means in logged.items()}

    def _score_batch(self, samples: list[Sample], progress: Progress) -> list[_Answer]:
        """Score all samples in one call. If that hangs or dies, score each group or sample separately.

        A synchronous per-sample function is called for each sample separately from the start.
        """
        parts = [[sample] for sample in samples] if self._is_per_sample else by_group(samples)
        # A plain function of one sample gains nothing from a batch, so none of its work need ever be redone.
        if len(parts) > 1 and (self._is_async or not self._is_per_sample):
            whole = self._call(samples, progress)
            if whole.seconds is not None:
                return [whole]
        answers: list[_Answer] = []
        for part in parts:
            # A function that has failed on every response so far would cost a timeout for each of the others too.
            if answers and all(answer.seconds is None for answer in answers):
                answers.append(self._call(part, progress))
            else:
                answers += self._score_group(part, progress)
        return answers

    def _score_group(self, group: list[Sample], progress: Progress) -> list[_Answer]:
        """Score a group in one call. If that hangs or dies, find the responses to blame, and rescore the rest."""
        whole = self._call(group, progress)
        if whole.seconds is not None or len(group) == 1:
            return [whole]
        singles = [self._call([sample], progress) for sample in group]
        self._update_sample_seconds(singles)
        lost = [single for single in singles if single.seconds is None]
        healthy = [single for single in singles if single.seconds is not None]
        if len(healthy) < 2:
            return singles
        return [*lost, self._call([single.samples[0] for single in healthy], progress)]

    def _update_sample_seconds(self, answers: list[_Answer]) -> None:
        if timed := [answer for answer in answers if answer.seconds is not None]:
            seconds = sum(answer.seconds or 0.0 for answer in timed)
            self._sample_seconds = seconds / sum(len(answer.samples) for answer in timed)

    def _call(self, samples: list[Sample], progress: Progress) -> _Answer:
        """Score samples in one call, under a timeout. If the process hangs or dies, each sample gets an error."""
        if not self._child:
            self._start()
        # A batch is not hung just because it is large, so its further samples get twice their usual time.
        limit = self._timeout + 2 * self._sample_seconds * (len(samples) - 1)
        began = time.monotonic()
        try:
            (results, logged), details = self._ask((samples, progress), limit)
        except _Lost as lost:
            return _Answer(samples, [Result.failed_on_response(str(lost))] * len(samples), {}, None)
        for sample, own in zip(samples, details, strict=True):
            sample.details |= own
        return _Answer(samples, results, logged, time.monotonic() - began)

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        close_in_forks(self._connection)
        with theirs:
            # Unbuffered, or the kill would lose what the function has printed.
            command = [sys.executable, "-u", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"]
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
            self._child = ChildProcess(command, env=environment, pass_fds=[theirs.fileno()])
        try:
            self._is_per_sample, self._is_async = self._ask((self._name, self._index, self._recipe), _LOAD_SECONDS)
        except _Lost as lost:
            raise InputError(f"the reward {self._name} did not load: {lost}") from None

    def _ask(self, question: object, seconds: float) -> Any:
        """Send the process a message, and return its answer. Raises _Lost if it dies or takes over `seconds`."""
        try:
            self._connection.send(question)
            if not self._connection.poll(seconds):
                raise _Lost(f"the function gave no answer within {round(seconds, 1):g} s")
            if isinstance(answer := self._connection.recv(), Exception):
                raise answer
        except BaseException as error:  # after a signal too, as its late answer would be taken for the next one's
            self.close()
            if isinstance(error, EOFError | OSError):
                raise _Lost("the function's process died") from None
            raise
        return answer


def serve(descriptor: int) -> None:
    """Run the child side of a `FunctionProcess`: load the function, then score each batch from the pipe."""
    connection = Connection(descriptor)
    # A child of the function that held the connection would hide this process's death.
    os.set_inheritable(descriptor, False)
    close_in_forks(connection)
    with closing(FunctionLoop()) as loop, suppress(EOFError):
        name, index, recipe = connection.recv()
        remember(recipe.model_dump(mode="json"))
        entry = recipe.rewards[index]
        try:
            loaded = load_object(entry.function, f"rewards.{index}.function")
            function = RewardFunction(name, loaded, entry.options, recipe, loop)
            if function.takes_trainer_state:
                _trainer_state(Progress(0, 0))  # the import takes seconds, which must not count against a call
            connection.send((function.is_per_sample, inspect.iscoroutinefunction(loaded)))
            while True:
                samples, progress = connection.recv()
                connection.send((function.score(samples, progress), [sample.details for sample in samples]))
        except (InputError, RunError) as error:
            connection.send(error)
