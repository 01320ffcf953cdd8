"""A reward function in a process of its own, which is killed if it hangs."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import closing, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from reward_server.linux import set_parent_death_signal
from reward_server.protocol import Result
from rlhf.config.recipe import Recipe
from rlhf.rewards.functions import FunctionLoop, Progress, RewardFunction, Scores
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.user_code import load_object
from rlhf.samples import Sample, by_group

_LOAD_SECONDS = 600


class _Lost(Exception):
    """The process hung or died."""


class FunctionProcess:
    def __init__(self, name: str, index: int, recipe: Recipe) -> None:
        self._name, self._index, self._recipe = name, index, recipe
        self._timeout, self._lock = recipe.rewards[index].timeout, threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._start()

    def close(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with whatever the function has started
            self._process.wait()
            self._connection.close()
            self._process = None

    def score(self, samples: list[Sample], progress: Progress) -> Scores:
        """If the whole batch is lost, its parts are tried alone, so that one bad response costs little."""
        with self._lock:
            with suppress(_Lost):
                return self._score(samples, progress)
            results: dict[Sample, Result | None] = {}
            for part in [[sample] for sample in samples] if self._takes_one else by_group(samples):
                try:
                    results.update(zip(part, self._score(part, progress)[0], strict=True))
                except _Lost as lost:
                    results |= dict.fromkeys(part, Result.error(str(lost)))
            return [results[sample] for sample in samples], {}

    def _score(self, samples: list[Sample], progress: Progress) -> Scores:
        if not self._process:
            self._start()
        scores, details = self._ask((samples, progress), self._timeout)
        for sample, own in zip(samples, details, strict=True):
            sample.details |= own
        return scores

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"]
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
            self._process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        try:
            self._takes_one = self._ask((self._name, self._index, self._recipe), _LOAD_SECONDS)
        except _Lost as lost:
            raise InputError(f"the reward {self._name} did not load: {lost}") from None

    def _ask(self, question: object, seconds: float) -> Any:
        try:
            self._connection.send(question)
            if not self._connection.poll(seconds):
                raise _Lost(f"the function gave no answer within {seconds:g} s")
            if isinstance(answer := self._connection.recv(), Exception):
                raise answer
        except BaseException as error:  # after a signal too, as its late answer would be taken for the next one's
            self.close()
            raise _Lost("the function's process died") if isinstance(error, EOFError | OSError) else error from None
        return answer


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    set_parent_death_signal(signal.SIGKILL)
    with closing(FunctionLoop()) as loop, suppress(EOFError):
        name, index, recipe = connection.recv()
        entry = recipe.rewards[index]
        try:
            loaded = load_object(entry.function, f"rewards.{index}.function")
            function = RewardFunction(name, loaded, entry.options, recipe, loop)
            connection.send(function.takes_one)
            while True:
                samples, progress = connection.recv()
                connection.send((function.score(samples, progress), [sample.details for sample in samples]))
        except (InputError, RunError) as error:
            connection.send(error)
