"""A reward function in a process of its own, which is killed if it hangs."""

import inspect
import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import closing, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

from reward_server.linux import set_parent_death_signal
from reward_server.protocol import Result
from reward_server.secrets import remember
from rlhf.config.recipe import Recipe
from rlhf.rewards.functions import FunctionLoop, Progress, RewardFunction, Scores, trainer_state
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.forks import close_in_forks
from rlhf.runtime.user_code import load_object
from rlhf.types import Sample, by_group

_LOAD_SECONDS = 600


class _Lost(Exception):
    """The process hung or died."""


class _Answer(NamedTuple):
    """The outcome of one call."""

    samples: list[Sample]
    results: list[Result | None]
    logged: dict[str, float]
    seconds: float | None  # None if the call was lost


class FunctionProcess:
    def __init__(self, name: str, index: int, recipe: Recipe) -> None:
        self._name, self._index, self._recipe = name, index, recipe
        self._timeout, self._lock = recipe.rewards[index].timeout, threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._sample_seconds = 0.0  # what a sample took in the last batch
        self._start()

    def close(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with whatever the function has started
            self._process.wait()
            self._connection.close()
            self._process = None

    def score(self, samples: list[Sample], progress: Progress) -> Scores:
        """Score a batch. A response on which the function hangs or dies gets an error that blames it."""
        with self._lock:
            answers = self._score_batch(samples, progress)
            self._note_pace(answers)
        results: dict[Sample, Result | None] = {}
        logged: dict[str, list[float]] = defaultdict(list)
        for answer in answers:
            results.update(zip(answer.samples, answer.results, strict=True))
            for key, mean in answer.logged.items():
                logged[key] += [mean] * len(answer.samples)
        return [results[sample] for sample in samples], {key: statistics.fmean(means) for key, means in logged.items()}

    def _score_batch(self, samples: list[Sample], progress: Progress) -> list[_Answer]:
        parts = [[sample] for sample in samples] if self._takes_one else by_group(samples)
        # A plain function of one sample gains nothing from a batch, so none of its work need ever be redone.
        if len(parts) > 1 and (self._is_async or not self._takes_one):
            whole = self._call(samples, progress)
            if whole.seconds is not None:
                return [whole]
        answers: list[_Answer] = []
        for part in parts:
            # A function that has failed on every response so far would cost a timeout for each of the others too.
            is_dead = bool(answers) and all(answer.seconds is None for answer in answers)
            answers += [self._call(part, progress)] if is_dead else self._score_group(part, progress)
        return answers

    def _score_group(self, group: list[Sample], progress: Progress) -> list[_Answer]:
        """Score a group. If that is lost, find the responses to blame, and score the others together."""
        whole = self._call(group, progress)
        if whole.seconds is not None or len(group) == 1:
            return [whole]
        singles = [self._call([sample], progress) for sample in group]
        self._note_pace(singles)
        lost = [single for single in singles if single.seconds is None]
        healthy = [single for single in singles if single.seconds is not None]
        if len(healthy) < 2:
            return singles
        return [*lost, self._call([single.samples[0] for single in healthy], progress)]

    def _note_pace(self, answers: list[_Answer]) -> None:
        if timed := [answer for answer in answers if answer.seconds is not None]:
            seconds = sum(answer.seconds or 0.0 for answer in timed)
            self._sample_seconds = seconds / sum(len(answer.samples) for answer in timed)

    def _call(self, samples: list[Sample], progress: Progress) -> _Answer:
        if not self._process:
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
            self._process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        try:
            self._takes_one, self._is_async = self._ask((self._name, self._index, self._recipe), _LOAD_SECONDS)
        except _Lost as lost:
            raise InputError(f"the reward {self._name} did not load: {lost}") from None

    def _ask(self, question: object, seconds: float) -> Any:
        try:
            self._connection.send(question)
            if not self._connection.poll(seconds):
                raise _Lost(f"the function gave no answer within {round(seconds, 1):g} s")
            if isinstance(answer := self._connection.recv(), Exception):
                raise answer
        except BaseException as error:  # after a signal too, as its late answer would be taken for the next one's
            self.close()
            raise _Lost("the function's process died") if isinstance(error, EOFError | OSError) else error from None
        return answer


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    # A child of the function that held the connection would hide this process's death.
    os.set_inheritable(descriptor, False)
    close_in_forks(connection)
    set_parent_death_signal(signal.SIGKILL)
    with closing(FunctionLoop()) as loop, suppress(EOFError):
        name, index, recipe = connection.recv()
        remember(recipe.model_dump(mode="json"))
        entry = recipe.rewards[index]
        try:
            loaded = load_object(entry.function, f"rewards.{index}.function")
            function = RewardFunction(name, loaded, entry.options, recipe, loop)
            if function.takes_trainer_state:
                trainer_state(Progress(0, 0))  # the import takes seconds, which must not count against a call
            connection.send((function.takes_one, inspect.iscoroutinefunction(loaded)))
            while True:
                samples, progress = connection.recv()
                connection.send((function.score(samples, progress), [sample.details for sample in samples]))
        except (InputError, RunError) as error:
            connection.send(error)
