"""The engine as every rank sees it. Ranks gather weights together; rank 0 alone talks to the servers."""

import functools
import logging
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self, TypeVar

import aiohttp
import torch

from rlhf.config.recipe import Recipe
from rlhf.memory import vllm_budget
from rlhf.memory.vllm_budget import BUCKET_BYTES
from rlhf.models.precision import compute_dtype
from rlhf.models.weight_io import buckets
from rlhf.runtime.errors import RunError
from rlhf.runtime.event_loop import EventLoop, wait_for
from rlhf.runtime.topology import Topology
from rlhf.samplers.interface import Episode, Weights
from rlhf.samplers.vllm import ipc, probe
from rlhf.samplers.vllm.cluster import Cluster
from rlhf.samplers.vllm.dispatch import EPISODES_A_SERVER, Dispatcher, max_requests
from rlhf.samplers.vllm.pool import Pool
from rlhf.samplers.vllm.server import Server, http_client
from rlhf.samplers.vllm.update import Bucket, Updater, WeightUpdate

log = logging.getLogger(__name__)

T = TypeVar("T")


def open_clients(
    loop: EventLoop, timeout: float, servers: int, stack: ExitStack
) -> tuple[aiohttp.ClientSession, aiohttp.ClientSession | None]:
    """One that connects afresh for each request and, if there is room, one that keeps its connections."""
    client, reusing = loop.call(http_client, timeout), None
    stack.callback(loop.call, client.close)
    if max_requests() >= EPISODES_A_SERVER * servers:  # idle connections hold descriptors too
        reusing = loop.call(http_client, timeout, True)
        stack.callback(loop.call, reusing.close)
    return client, reusing


class VllmEngine:
    """A context manager for every rank. `play` is for rank 0, from any thread."""

    def __init__(self, recipe: Recipe, topology: Topology, weights: Weights) -> None:
        self._recipe, self._topology, self._weights = recipe, topology, weights
        self._folder = Path(recipe.output_dir).expanduser().absolute() / "vllm"
        self._on_gpu = topology.device.type == "cuda"
        self._dtype = str(compute_dtype(recipe, topology.device)).removeprefix("torch.")
        self._cluster = Cluster(recipe, topology)
        self._offloaded = False
        self._loaded_before = False
        self._stream_fits = True
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._give_up_gpus()
            if self._topology.is_lead:
                stack.callback(shutil.rmtree, self._folder / "weights", ignore_errors=True)
            self._cluster.start(self._dtype, self._folder, stack)
            self._from_lead(functools.partial(self._connect, stack))
            self.release()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def _connect(self, stack: ExitStack) -> None:
        recipe, key = self._recipe, self._cluster.key
        self._loop = stack.enter_context(closing(EventLoop("episodes")))
        names = [(url, None) for url in recipe.rollout.urls] + [
            (own.url, f"{own.url} (see {own.log})") for own in self._cluster.servers
        ]
        client, reusing = open_clients(self._loop, recipe.rollout.vllm.timeout, len(names), stack)
        servers = [Server(url, client, key, name, reusing) for url, name in names]
        self._pool = self._loop.call(Pool, servers)
        self._dispatcher = Dispatcher(self._pool)
        self._updater = Updater(recipe, self._pool, self._topology.device, self._cluster.shared)
        stack.callback(self._updater.disconnect, servers)
        stack.callback(self._loop.call, self._pool.close)
        for server in servers:
            self._loop.submit(self._pool.watch(server))

    def _from_lead(self, compute: Callable[[], T]) -> T:
        """A RunError reaches every rank, so that none is left waiting for rank 0."""

        def outcome() -> T | RunError:
            try:
                return compute()
            except RunError as error:
                return error

        result = self._topology.from_lead(outcome)
        if isinstance(result, RunError):
            raise result
        return result

    def _on_loop(self, call: Callable[[], Any]) -> Any:
        """Runs `call` on rank 0's event loop, awaits what it returns, and gives every rank the result."""
        return self._from_lead(lambda: self._loop.call(call))

    def play(self, episodes: Sequence[Episode[T]]) -> Callable[[], list[T]]:
        return functools.partial(wait_for, self._loop.submit(self._dispatcher.play(episodes)))

    def load(self, version: int) -> None:
        self._push(version)
        temperature = self._recipe.rollout.temperature
        samples = self._on_loop(lambda: probe.draw_from_newcomers(self._pool, temperature))
        if samples:
            self.release()  # on shared GPUs the trainer can only predict while the servers sleep
            predicted = self._weights.predict(samples)
            self._on_loop(lambda: probe.admit_matches(self._pool, samples, predicted, temperature, self._dtype))
            self._on_loop(self._require_servers)
            if self._cluster.shared:
                self._push(version)
        self._on_loop(self._require_servers)
        self._on_loop(lambda: self._pool.open())
        self._loaded_before = True

    def release(self) -> None:
        if self._offloaded:
            self._on_loop(lambda: self._updater.sleep())
            # One that failed may still hold the memory that the trainer needs.
            self._cluster.stop(self._from_lead(self._failed_urls))
            self._weights.reload()
            self._offloaded = False

    def _failed_urls(self) -> list[str]:
        return [server.url for server in self._pool.servers if server.fault is not None]

    def _give_up_gpus(self, keep_weights: bool = False) -> None:
        if self._cluster.shared:
            self._weights.offload(keep_weights)
            self._offloaded = True
            self._free_cached_memory()

    def _free_cached_memory(self) -> None:
        if self._on_gpu:
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()
        self._topology.gather(None)  # no server may wake until every rank has done so

    def _push(self, version: int) -> None:
        """Send the weights. On shared GPUs, servers wake once the trainer holds no more than a stream needs."""
        self.release()
        self._give_up_gpus(keep_weights=True)
        self._check_that_stream_fits()
        updates = self._on_loop(lambda: self._updater.begin(version, self._stream_fits))
        folders = self._write([update for update in updates if not update.streamed], version)
        streams = any(update.streamed for update in updates)
        if not streams:
            self._give_up_gpus()
        self._on_loop(lambda: self._updater.prepare())
        for update in updates:
            if update.streamed:
                self._stream(update)
            else:
                self._read(update, folders[update])
        if streams:
            self._give_up_gpus()
        self._on_loop(lambda: self._updater.resume())

    def _check_that_stream_fits(self) -> None:
        """Turn to folders for the rest of the run if a shared GPU cannot hold both sides' weights at once."""
        if not (self._cluster.shared and self._stream_fits and self._recipe.rollout.weight_sync == "auto"):
            return
        memory = vllm_budget.measure(self._topology.device)
        if memory is None:
            return
        self._stream_fits = min(self._topology.gather(memory.free)) >= self._bytes_to_stream
        if not self._stream_fits and self._topology.is_lead:
            log.warning(
                "The GPU cannot hold the trainer's weights beside vLLM's, so whole weights go through %s, which is "
                "slower than a stream.",
                self._folder / "weights",
            )

    @functools.cached_property
    def _bytes_to_stream(self) -> int:
        sizes = (tensor.nbytes for _, tensor in self._weights.named_weights(merge_adapter=False))
        return vllm_budget.bytes_to_stream(sizes, self._recipe.rollout.vllm.tensor_parallel, BUCKET_BYTES)

    def _weights_for(self, update: WeightUpdate) -> Weights:
        return self._weights.in_bfloat16() if update.narrowed else self._weights

    def _stream(self, update: WeightUpdate) -> None:
        self._on_loop(lambda: self._updater.post(update, "/start_weight_update"))
        weights = self._weights_for(update).named_weights(merge_adapter=update.content == "merged")
        for bucket in buckets(weights, BUCKET_BYTES):
            self._send(update, [(name, tensor.detach()) for name, tensor in bucket])
        self._on_loop(lambda: self._updater.post(update, "/finish_weight_update"))

    def _send(self, update: WeightUpdate, bucket: Bucket) -> None:
        handles: list[ipc.Handle] = []
        if self._on_gpu and self._cluster.shared:
            # A buffer that no worker opens is never freed, so only GPUs with a listening server make one.
            handle = None
            if self._topology.rank in self._on_loop(lambda: self._listening_ranks(update)):
                buffer = ipc.pack([tensor for _, tensor in bucket], self._topology.device)
                handle = ipc.share(buffer)
            handles = [handle for handle in self._topology.gather(handle) if handle]
        elif self._on_gpu:
            torch.cuda.synchronize(self._topology.device)  # channels read the bucket on streams of their own
        self._on_loop(lambda: self._updater.send(update, bucket, handles))

    def _listening_ranks(self, update: WeightUpdate) -> list[int]:
        urls = {server.url for server in self._updater.receivers(update)}
        return [rank for server in self._cluster.servers if server.url in urls for rank in server.ranks]

    def _write(self, updates: list[WeightUpdate], version: int) -> dict[WeightUpdate, Path]:
        folders = {update: self._folder / "weights" / f"{update.name}-{version}" for update in updates}
        if folders:
            self._remove(self._folder / "weights")  # a killed run may have left files of another shape
        for update, folder in folders.items():
            if update.content == "adapter":
                self._weights.save_adapter(folder)
            else:
                self._weights_for(update).save(folder, merge_adapter=update.content == "merged")
        return folders

    def _read(self, update: WeightUpdate, folder: Path) -> None:
        self._on_loop(lambda: self._updater.read_folder(update, folder))
        if update.content != "adapter":  # vLLM reads an adapter again if its cache evicts it
            self._remove(folder)

    def _remove(self, folder: Path) -> None:
        self._from_lead(lambda: shutil.rmtree(folder, ignore_errors=True))

    def _require_servers(self) -> None:
        pool = self._pool
        if not self._loaded_before and pool.alive != pool.servers:  # at the start, a fault is a mistake in the set-up
            raise pool.failure("Not every vLLM server could take the trainer's weights.")
        if not pool.alive:
            raise pool.failure("No vLLM server could take the new weights.")
