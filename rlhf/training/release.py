"""Frees a job's models when it ends, so that one process can run job after job."""

import gc
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from rlhf.training.allocator import trim_heap

_engines: ContextVar[list[Any]] = ContextVar("engines")


@contextmanager
def releasing_models() -> Iterator[None]:
    """Free every DeepSpeed engine that is made inside the block, with its weights, optimizer and buffers."""
    engines: list[Any] = []
    token = _engines.set(engines)
    try:
        yield
    except BaseException as error:
        _clear_frames(error)
        raise
    finally:
        _engines.reset(token)
        while engines:
            _release(engines.pop())
        gc.collect()  # an engine is full of reference cycles
        torch.cuda.empty_cache()
        trim_heap()


def release_after_job(engine: Any) -> None:
    """Register `engine` with the enclosing `releasing_models`, if there is one."""
    _engines.get([]).append(engine)


def _release(engine: Any) -> None:
    engine.destroy()  # removes the gradient hooks, which hold the engine from C++, where the collector cannot look
    # A traceback that a notebook keeps can still reach the objects, so they are emptied too.
    for parameter in engine.module.parameters():
        parameter.data, parameter.grad = parameter.data.new_empty(0), None
        vars(parameter).clear()
    if optimizer := getattr(engine, "basic_optimizer", None):
        optimizer.state.clear()
        optimizer.param_groups.clear()
    if engine.zero_optimization():
        vars(engine.optimizer).clear()


def _clear_frames(error: BaseException | None) -> None:
    """Drop the local variables, such as activations, of every frame that `error` or its context passed through."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
