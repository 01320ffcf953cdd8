"""The vLLM engine: it keeps the servers' weights current, and takes turns with the trainer on shared GPUs."""

import functools
import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from rlhf.config.recipe import Recipe
from rlhf.memory import vllm_budget
from rlhf.memory.vllm_budget import BOTH_MOVE, BUCKET_BYTES, Sharing
from rlhf.models.weight_io import buckets
from rlhf.runtime.event_loop import EventLoop, wait_for
from rlhf.runtime.ranks import Ranks
from rlhf.runtime.topology import Topology
from rlhf.samplers.interface import Episode, Weights
from rlhf.samplers.vllm.checks import Predict, admit_matches, logprob_gaps, probe_new_servers
from rlhf.samplers.vllm.http_client import Server
from rlhf.samplers.vllm.launch import OwnServers
from rlhf.samplers.vllm.router import Router, RouterSampler, open_sessions
from rlhf.samplers.vllm.serve_command import dtype_name
from rlhf.samplers.vllm.streams import Streams
from rlhf.samplers.vllm.transports import IpcHandle, ipc_handle, pack_for_ipc
from rlhf.samplers.vllm.weight_update import Bucket, Updater, WeightUpdate

log = logging.getLogger(__name__)

T = TypeVar("T")


class VllmEngine:
    """Samples on vLLM servers: those in `rollout.urls`, or else ones that it starts at once and stops with the job."""

    def __init__(
        self, recipe: Recipe, ranks: Ranks, weights: Weights, predict: Predict, sharing: Sharing = BOTH_MOVE
    ) -> None:
        """`weights` must come from `ranks.create`. A new server's logprobs are compared with those of `predict`."""
        self._recipe, self._ranks, self._weights, self._predict = recipe, ranks, weights, predict
        self._folder = Path(recipe.output_dir).expanduser().absolute() / "vllm"
        self._dtype = dtype_name(recipe, ranks.topology.device)
        self._own = OwnServers(recipe, ranks, sharing)
        self._offloads = self._own.shared and sharing.trainer_offloads
        self._source = ranks.create(_WeightSource, weights, ranks.topology)
        self._gave_up_gpus = self._loaded_before = False
        self._stream_fits = True
        ranks.cleanup.callback(shutil.rmtree, self._folder / "weights", ignore_errors=True)
        try:
            self._give_up_gpus()
            self._own.start(self._dtype, self._folder)
        except BaseException:  # a Policy outlives this failure, and must still be able to save
            with suppress(Exception):  # a full or broken GPU would hide why the servers failed
                self._take_back_gpus()
            raise
        self._connect(ranks.cleanup)
        self.release()

    def play(self, episodes: Sequence[Episode[T]]) -> Callable[[], list[T]]:
        future = self._loop.submit(self._sampler.play(episodes))

        def wait() -> list[T]:
            try:
                return wait_for(future)
            finally:
                future.cancel()  # after Ctrl-C, the episodes would otherwise go on behind a Policy's next call

        return wait

    def load(self, version: int) -> None:
        self._send_weights(version)
        temperature = self._recipe.rollout.temperature
        if probes := self._loop.call(probe_new_servers, self._router, temperature):
            self.release()  # the trainer may need the servers' memory
            gaps = logprob_gaps(probes, self._predict)
            self._loop.call(admit_matches, self._router, gaps, temperature, self._dtype)
            self._loop.call(self._require_servers)
            if self._own.sleep:
                self._send_weights(version)
        self._loop.call(self._require_servers)
        self._loop.call(self._router.open)
        self._loaded_before = True

    def release(self) -> None:
        if self._gave_up_gpus:
            self._loop.call(self._updater.sleep)
            # A server that failed may still hold the memory that the trainer needs.
            self._own.stop([server.url for server in self._router.servers if server.fault is not None])
            self._take_back_gpus()

    def _connect(self, stack: ExitStack) -> None:
        recipe, key = self._recipe, self._own.key
        self._loop = stack.enter_context(closing(EventLoop("episodes")))
        names = [(url, None) for url in recipe.rollout.urls] + [
            (own.url, f"{own.url} (see {own.log})") for own in self._own.servers
        ]
        client, keep_alive = open_sessions(self._loop, recipe.rollout.vllm.timeout, len(names), stack)
        servers = [Server(url, client, key, name, keep_alive) for url, name in names]
        self._router = self._loop.call(Router, servers)
        self._sampler = RouterSampler(self._router)
        self._updater = Updater(recipe, self._router, self._ranks.topology.device, self._own.shared, self._own.sleep)
        timeout = recipe.rollout.vllm.timeout
        self._streams = Streams(self._ranks, self._loop, self._updater, self._source.bucket, timeout)
        stack.callback(self._loop.call, self._router.close)
        for server in servers:
            self._loop.submit(self._router.watch(server))

    def _give_up_gpus(self, keep_weights: bool = False) -> None:
        """Free the trainer's memory for vLLM on shared GPUs: offload it if so planned, or else empty PyTorch's cache.

        With `keep_weights`, an offload leaves the policy's weights on the GPU.
        """
        self._gave_up_gpus = self._own.sleep  # first, since it may fail on one rank and succeed on the others
        if self._offloads:
            self._ranks.run(self._source.offload, keep_weights)
        elif self._own.sleep:
            self._ranks.run(self._source.free_cached_memory)
        elif self._own.shared:
            self._ranks.run(self._source.free_cached_memory_if_short)

    def _take_back_gpus(self) -> None:
        if self._gave_up_gpus and self._offloads:
            self._ranks.run(self._weights.reload)
        self._gave_up_gpus = False

    def _send_weights(self, version: int) -> None:
        """Send the weights. Sleeping servers wake once the trainer holds no more than a stream needs."""
        self.release()
        self._give_up_gpus(keep_weights=True)
        self._check_that_stream_fits()
        updates = self._loop.call(self._updater.begin, version, self._stream_fits)
        folders = self._write([update for update in updates if not update.streamed], version)
        streams = any(update.streamed for update in updates)
        if not streams:
            self._give_up_gpus()
        self._loop.call(self._updater.prepare)
        self._streams.connect()
        self._loop.call(self._updater.zero_new_servers)
        for update in updates:
            if update.streamed:
                self._stream(update)
            else:
                self._read(update, folders[update])
        if streams:
            self._give_up_gpus()
        self._loop.call(self._updater.resume)

    def _check_that_stream_fits(self) -> None:
        """Turn to folders for the rest of the run if a shared GPU cannot hold both sides' weights at once."""
        if not (self._offloads and self._stream_fits and self._recipe.rollout.weight_sync == "auto"):
            return
        if free := [memory.free for memory in self._ranks.run(self._source.measure_gpu) if memory]:
            self._stream_fits = min(free) >= self._bytes_to_stream
        if not self._stream_fits:
            log.warning(
                "The GPU cannot hold the trainer's weights beside vLLM's, so whole weights go through %s, which is "
                "slower than a stream.",
                self._folder / "weights",
            )

    @functools.cached_property
    def _bytes_to_stream(self) -> int:
        sizes = self._ranks.run(self._source.tensor_bytes)[0]
        return vllm_budget.bytes_to_stream(sizes, self._recipe.rollout.vllm.tensor_parallel, BUCKET_BYTES)

    def _stream(self, update: WeightUpdate) -> None:
        """Send the weights to the servers a bucket at a time, over a collective library or by CUDA IPC."""
        ranks, source = self._ranks, self._source
        self._loop.call(self._updater.post, update, "/start_weight_update")
        ranks.run(source.begin_stream, update)
        while ranks.run(source.gather_next_bucket)[0]:
            self._streams.wait()  # on a CPU, the last bucket was sent while this one was gathered
            self._streams.start_sending(update, self._share_bucket(update) if self._own.shared else [])
            if ranks.topology.device.type == "cuda":  # a broadcast to a dead server would block the next gather
                self._streams.wait()
        self._streams.wait()
        self._loop.call(self._updater.post, update, "/finish_weight_update")

    def _share_bucket(self, update: WeightUpdate) -> list[IpcHandle]:
        """Return an IPC handle to the current bucket from each GPU whose server is listening.

        A buffer that no server opens is never freed, so the other GPUs make none.
        """
        urls = {server.url for server in self._loop.call(self._updater.receivers, update)}
        listening = {rank for server in self._own.servers if server.url in urls for rank in server.ranks}
        calls = (functools.partial(self._source.share_bucket, rank in listening) for rank in range(len(self._ranks)))
        return [handle for handle in self._ranks.run_each(calls) if handle]

    def _write(self, updates: list[WeightUpdate], version: int) -> dict[WeightUpdate, Path]:
        """Write a folder of weights for each update that is not streamed."""
        folders = {update: self._folder / "weights" / f"{update.name}-{version}" for update in updates}
        if folders:  # a killed run may have left files of another shape
            shutil.rmtree(self._folder / "weights", ignore_errors=True)
        for update, folder in folders.items():
            self._ranks.run(self._source.write, update, folder)
        return folders

    def _read(self, update: WeightUpdate, folder: Path) -> None:
        self._loop.call(self._updater.read_folder, update, folder)
        if update.content != "adapter":  # vLLM reads an adapter again if its cache evicts it
            shutil.rmtree(folder, ignore_errors=True)

    def _require_servers(self) -> None:
        router = self._router
        if (
            not self._loaded_before and router.alive != router.servers
        ):  # at the start, a fault is a mistake in the set-up
            raise router.failure("Not every vLLM server could take the trainer's weights.")
        if not router.alive:
            raise router.failure("No vLLM server could take the new weights.")


class _WeightSource:
    """One rank's part in a weight update: it joins the gathers, and holds the bucket that is being sent."""

    def __init__(self, weights: Weights, topology: Topology) -> None:
        self._weights, self._device = weights, topology.device
        self._on_gpu = self._device.type == "cuda"
        self._buckets: Iterator[Bucket] = iter(())
        self._bucket: Bucket = []
        self._shared_buffer: Tensor | None = None  # must outlive the servers' reading of it

    def offload(self, keep_weights: bool) -> None:
        self._weights.offload(keep_weights)
        self.free_cached_memory()

    def free_cached_memory(self) -> None:
        """Return to the GPU what PyTorch holds and no tensor uses, so that a server can take it."""
        if self._on_gpu:
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()

    def free_cached_memory_if_short(self) -> None:
        """Free cached memory only if PyTorch has grown into the headroom, since the next step must allocate it anew."""
        if (memory := self.measure_gpu()) and memory.free < vllm_budget.AWAKE_HEADROOM_BYTES:
            self.free_cached_memory()

    def measure_gpu(self) -> vllm_budget.GpuMemory | None:
        return vllm_budget.measure(self._device)

    def tensor_bytes(self) -> list[int]:
        return [tensor.nbytes for _, tensor in self._weights.named_weights(merge_adapter=False)]

    def write(self, update: WeightUpdate, folder: Path) -> None:
        if update.content == "adapter":
            self._weights.save_adapter(folder)
        else:
            self._weights_for(update).save(folder, merge_adapter=update.content == "merged")

    def begin_stream(self, update: WeightUpdate) -> None:
        weights = self._weights_for(update).named_weights(merge_adapter=update.content == "merged")
        self._buckets = iter(buckets(weights, BUCKET_BYTES))

    def gather_next_bucket(self) -> bool:
        """Replace the bucket by the next few whole tensors, and return whether there were any."""
        self._bucket, self._shared_buffer = [], None
        self._bucket = [(name, tensor.detach()) for name, tensor in next(self._buckets, [])]
        return bool(self._bucket)

    def bucket(self) -> Bucket:
        return self._bucket

    def share_bucket(self, is_wanted: bool) -> IpcHandle | None:
        """Copy the bucket into one GPU buffer, and return its CUDA IPC handle. None on a CPU, or unless wanted."""
        if not (is_wanted and self._on_gpu):
            return None
        self._shared_buffer = pack_for_ipc([tensor for _, tensor in self._bucket], self._device)
        return ipc_handle(self._shared_buffer)

    def _weights_for(self, update: WeightUpdate) -> Weights:
        return self._weights.in_bfloat16() if update.as_bfloat16 else self._weights
