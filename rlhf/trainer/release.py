"""Frees a job's models when it ends, so that one process can run job after job."""

import gc
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch

from rlhf.trainer.allocator import trim_heap

_HOLD_TENSORS = ("rlhf", "torch", "deepspeed", "transformers", "peft")
_engines: ContextVar[list[Any]] = ContextVar("engines")


@contextmanager
def releasing_models() -> Iterator[None]:
    """Free every DeepSpeed engine that is made inside the block, with its weights, optimizer and buffers."""
    engines: list[Any] = []
    token, earlier_error = _engines.set(engines), sys.exception()
    try:
        yield
    except BaseException as error:
        link: BaseException | None = error
        while link and link is not earlier_error:
            clear_frames(link)
            link = link.__context__
        with suppress(RuntimeError):  # after a fault on the GPU every CUDA call raises, which would hide the cause
            _free(engines)
        raise
    else:
        _free(engines)
    finally:
        _engines.reset(token)


def release_after_job(engine: Any) -> None:
    """Register `engine` with the enclosing `releasing_models`, if there is one."""
    _engines.get([]).append(engine)


def clear_frames(error: BaseException) -> None:
    """Drop the tensors that a traceback holds. The user's own frames keep their variables, for a debugger."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").partition(".")[0] in _HOLD_TENSORS:
            with suppress(RuntimeError):  # it is still running
                frame.clear()


def _free(engines: list[Any]) -> None:
    while engines:
        _release(engines.pop())
    gc.collect()  # an engine is full of reference cycles
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()  # the pinned memory of offloading
    trim_heap()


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
