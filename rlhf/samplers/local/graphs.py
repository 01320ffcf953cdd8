"""Decoding steps as CUDA graphs, so that the host launches one graph for a token and not thousands of kernels."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import torch
from torch import Tensor

from rlhf.runtime.errors import first_line
from rlhf.samplers.local.step import Step

log = logging.getLogger(__name__)


class Recorder(Protocol):
    """Records the kernels that a function launches, with their tensors' addresses, and launches them again."""

    def record(self, function: Callable[[], Tensor]) -> None:
        """Replace the recording by one of `function`, which must have run before on tensors of the same shapes."""

    def replay(self) -> Tensor:
        """Run the recording, and return its result. The next replay overwrites that."""

    def clear(self) -> None:
        """Free the recording and its workspace."""


class StepGraphs:
    """Runs decoding steps by replaying a CUDA graph, which it records anew when their tensors move or change shape.

    A recording is used only if it gives the eager step's result bit for bit. So the fallback to eager steps changes no
    sample, and ranks need not agree on it.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._signature: object = None
        self.fault: str | None = None  # why steps run eagerly from now on

    def run(self, step: Step) -> Tensor:
        """Run `step`, and return its result, which is valid until the next call."""
        if self.fault:
            return step.run()
        if (signature := step.signature()) == self._signature:
            return self._recorder.replay()
        self._signature = signature
        return self._record(step)

    def clear(self) -> None:
        """Drop the recording. It holds the weights' addresses, so call this before they may change."""
        self._signature = None
        self._recorder.clear()

    def _record(self, step: Step) -> Tensor:
        """Run `step` eagerly, which also loads its kernels, and then record it and check one replay."""
        saved = [tensor.clone() for tensor in step.overwritten()]

        def rewind() -> None:
            for tensor, before in zip(step.overwritten(), saved, strict=True):
                tensor.copy_(before)

        expected = step.run()
        try:
            self._recorder.record(step.run)
            rewind()
            if torch.allclose(self._recorder.replay(), expected, rtol=0, atol=0, equal_nan=True):
                return expected
            self.fault = "a graph's tokens or logprobs differ from eager PyTorch's"
        except RuntimeError as error:  # such as a layer that reads a tensor on the host
            self.fault = f"a step cannot be captured: {first_line(error)}"
        log.warning("The local engine decodes without CUDA graphs, which is much slower, because %s", self.fault)
        self.clear()
        rewind()
        return step.run()


class CudaRecorder:
    """The `Recorder` of a GPU. Until it is cleared, each graph takes over the memory pool of the one before it."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)  # the default stream cannot be captured
        self._graph: Any = None
        self._result: Any = None

    def record(self, function: Callable[[], Tensor]) -> None:
        self._result = None
        pool = self._graph.pool() if self._graph else torch.cuda.graph_pool_handle()
        torch.cuda.synchronize(self._stream.device)
        torch.cuda.empty_cache()  # a graph's pool cannot use cached memory, and none can be freed during a capture
        try:
            self._graph, self._result = self._capture(function, pool)
        except RuntimeError:
            # A capture that CUDA aborts can leave PyTorch's allocator and random generator in their capturing state.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._stream.device_index, pool)
            with suppress(RuntimeError):
                self._capture(lambda: torch.zeros(1, device=self._stream.device), torch.cuda.graph_pool_handle())
            raise

    def replay(self) -> Tensor:
        self._graph.replay()
        return self._result

    def clear(self) -> None:
        self._result = self._graph = None

    def _capture(self, function: Callable[[], Tensor], pool: Any) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """Capture `function`. Unlike `torch.cuda.graph`, this restores the current stream if the capture fails."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            # By default a CUDA call in any other thread, such as NCCL's watchdog or a tool, would abort the capture.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                return graph, function()
            finally:
                graph.capture_end()


def graphs_for(device: torch.device) -> StepGraphs | None:
    """Return new `StepGraphs` for a GPU, and None for a CPU, which gains nothing from them."""
    return StepGraphs(CudaRecorder(device)) if device.type == "cuda" else None
