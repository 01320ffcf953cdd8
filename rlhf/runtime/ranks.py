"""One controller: a job is plain Python on rank 0, and it makes the other ranks work through `Ranks`.

def job(ranks):
    model = ranks.create(load_model, name)  # every rank builds its own, and rank 0's is returned
    return ranks.run(model.step, 0.1)  # every rank calls its own model; the results come in rank order

run_job(job)
"""

import functools
import io
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, ParamSpec, TypeVar

import cloudpickle
import torch

from rlhf.runtime.accelerator import ON_GPU
from rlhf.runtime.command_loop import Controller, Worker, join_ranks
from rlhf.runtime.errors import InputError
from rlhf.runtime.interrupts import ignoring_sigterm_if, interruptibly
from rlhf.runtime.launcher import WorkerProcesses, follow_launcher, setting_variables
from rlhf.runtime.network import GLOO_INTERFACE, on_loopback
from rlhf.runtime.topology import Topology, connect, disconnect, require_divisible, restoring_local_rank

P = ParamSpec("P")
T = TypeVar("T")

_objects: dict[int, Any] = {}  # this rank's own instance of everything that `Ranks.create` made, by its number
_numbers = itertools.count()
_loop: Controller | Worker | None = None  # None in a world of one
_workers: WorkerProcesses | None = None  # if this process started the other ranks itself


class Ranks:
    """Rank 0's handle on all the ranks of a job, itself included."""

    def __init__(self, controller: Controller | None, sequence_parallel: int, cleanup: ExitStack) -> None:
        self.cleanup = cleanup  # unwinds as the job ends
        self._controller = controller
        self.topology: Topology = self.create(connect, sequence_parallel)

    def __len__(self) -> int:
        return self.topology.world_size

    @property
    def are_alive(self) -> bool:
        """False once a rank has died, frozen, or failed inside a collective. No command can run after that."""
        return self._controller is None or self._controller.has_workers

    def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Call `function` on every rank, and return the results in rank order. An error on any rank is raised here.

        The call is pickled. An object from `create` is not copied: on each rank it stands for that rank's own.
        """
        call = functools.partial(function, *args, **kwargs)
        if self._controller is None:
            return [call()]
        workers = self._controller.worker_count
        return self._controller.run(call, [_pickle_call(call)] * workers, is_independent=False)

    def run_each(self, calls: Iterable[Callable[[], T]], *, independent: bool = False) -> list[T]:
        """Run the i-th of `calls` on rank i, and return the results in rank order. An error on any rank is raised here.

        `independent` calls use no collective. They are abandoned at a stop signal, or when one of them fails.
        """
        remaining = iter(calls)
        own_call = next(remaining)
        if self._controller is None:
            return [interruptibly(own_call) if independent else own_call()]
        # All are pickled before any is sent, so that one that cannot be leaves no rank waiting.
        return self._controller.run(own_call, [_pickle_call(call) for call in remaining], independent)

    def create(self, factory: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Build an object on every rank, and return rank 0's. If it has a `close`, that is called as the job ends."""
        number = next(_numbers)
        self.at_exit(_close_object, number)
        self.run(_create_object, number, functools.partial(factory, *args, **kwargs))
        return _objects[number]

    def enter(self, context: Callable[[], AbstractContextManager[Any]]) -> None:
        """Enter the context manager that `context` makes on every rank, and leave it as the job ends."""
        self.create(_entered, context)

    def at_exit(self, function: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Register `function` to be called on every rank when the job ends, or only on rank 0 if any rank was lost."""

        def call_everywhere(kind: object, error: BaseException | None, traceback: object) -> None:
            # After a fault on the GPU every CUDA call raises, which would hide the cause.
            with suppress(*([Exception] if error else [])):
                if self.are_alive:
                    self.run(function, *args, **kwargs)
                else:
                    function(*args, **kwargs)

        self.cleanup.push(call_everywhere)


def run_job(job: Callable[[Ranks], T], sequence_parallel: int = 1) -> T:
    """Run `job` on rank 0 while the other ranks serve its commands. Every rank returns its result, or raises its error.

    Under a launcher every rank calls this. Without one, this process is the only rank.
    """
    require_divisible(sequence_parallel)
    with _joined() as loop:
        if isinstance(loop, Worker):
            return loop.serve_one_job()
        outcome: list[T] = []
        # A launcher terminates every rank once one has died, and rank 0 has yet to say which.
        surviving = ignoring_sigterm_if(lambda: not loop.has_workers) if loop else nullcontext()
        with surviving, _controlling(loop, sequence_parallel, outcome) as ranks:
            outcome.append(job(ranks))
        return outcome[0]


@contextmanager
def open_ranks(sequence_parallel: int = 1, gpus: int | None = None) -> Iterator[Ranks]:
    """Yield a `Ranks` on rank 0. The other ranks never enter the block: they run rank 0's commands, and then exit.

    With `gpus`, this process becomes rank 0 of that many, and starts and ends the others itself.
    """
    require_divisible(sequence_parallel, gpus)
    with _starting_workers(gpus), _joined() as loop:
        if isinstance(loop, Worker):
            loop.serve_until_exit()
        with _controlling(loop, sequence_parallel, []) as ranks:
            yield ranks


def serve_parent() -> None:
    """Serve the process that started this one with `open_ranks(gpus=...)`. It is the whole program of such a rank."""
    WorkerProcesses.report_ready()
    with open_ranks():
        pass


@contextmanager
def _joined() -> Iterator[Controller | Worker | None]:
    """Join the other ranks, if this process has not yet, and yield its side of the command loop."""
    global _loop
    follow_launcher()
    with restoring_local_rank(), on_loopback(GLOO_INTERFACE):
        if _loop is None and (topology := connect(1)).world_size > 1:
            _loop = join_ranks(topology)
        yield _loop


@contextmanager
def _controlling(controller: Controller | None, sequence_parallel: int, outcome: list[Any]) -> Iterator[Ranks]:
    """Open a job on rank 0. As it ends, the workers are told its error, or its result if `outcome` then holds one."""
    if controller:
        controller.begin_job()
    try:
        with ExitStack() as cleanup:
            yield Ranks(controller, sequence_parallel, cleanup)
    except BaseException as error:
        if controller:
            controller.end_job(None, error)
        raise
    if controller:
        controller.end_job(outcome[0] if outcome else None, None)


@contextmanager
def _starting_workers(gpus: int | None) -> Iterator[None]:
    """Make this process rank 0 of `gpus` ranks, unless it is already. The last job to end also ends the others."""
    world_size = len(_workers) + 1 if _workers else int(os.environ.get("WORLD_SIZE", "1"))
    try:
        if gpus not in (None, world_size):
            assert gpus
            if "RANK" in os.environ:
                raise InputError(f"gpus={gpus}, but the launcher has started {world_size}. Leave the argument out.")
            if _objects:
                raise InputError(f"gpus={gpus}, but a Policy on {world_size} is still open. Close that one first.")
            _start_workers(gpus)
        yield
    finally:
        if _workers and not _objects:
            _end_workers()


def _start_workers(gpus: int) -> None:
    global _workers
    if ON_GPU and gpus > (found := torch.cuda.device_count()):
        raise InputError(f"gpus={gpus}, but PyTorch sees {found}.")
    _workers = WorkerProcesses(gpus, f"import {__name__}; {__name__}.serve_parent()")
    _workers.wait_until_ready()
    disconnect()  # an earlier job may have left a world of one
    with setting_variables(_workers.variables(rank=0)), _joined() as loop:
        assert isinstance(loop, Controller)
        loop.kill_workers = _workers.kill


def _end_workers() -> None:
    global _loop, _workers
    assert _workers
    if isinstance(_loop, Controller):
        _loop.close()
    try:
        disconnect()
    finally:
        _workers.close()
        _loop = _workers = None


class _CallPickler(cloudpickle.Pickler):
    """Pickles each object that `Ranks.create` made as its number."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._numbers = {id(instance): number for number, instance in _objects.items()}

    def reducer_override(self, instance: Any) -> Any:
        if id(instance) in self._numbers:
            return _own_object, (self._numbers[id(instance)],)
        return super().reducer_override(instance)


def _pickle_call(call: Callable[[], Any]) -> bytes:
    file = io.BytesIO()
    _CallPickler(file).dump(call)
    return file.getvalue()


def _own_object(number: int) -> Any:
    return _objects[number]


def _create_object(number: int, factory: Callable[[], Any]) -> None:
    _objects[number] = factory()


def _entered(context: Callable[[], AbstractContextManager[Any]]) -> ExitStack:
    stack = ExitStack()
    stack.enter_context(context())
    return stack


def _close_object(number: int) -> None:
    if close := getattr(_objects.pop(number, None), "close", None):
        close()
