"""Spreads the weight streams to vLLM's servers over the trainer's ranks.

Every rank holds each gathered bucket, so any of them can send it. Rank 0 makes all the HTTP calls, and each server
gets its broadcasts from one rank. One group for all servers would be simpler, but vLLM's workers wait in NCCL without a
timeout, so one server's death would hang the others for good.
"""

import functools
import ipaddress
import socket
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent import futures
from typing import Any

import httpx
import torch

from rlhf.runtime.event_loop import EventLoop, start_thread, wait_for
from rlhf.runtime.network import address_toward
from rlhf.runtime.ranks import Ranks
from rlhf.runtime.topology import Topology
from rlhf.samplers.vllm.http_client import Server, ServerFault, ServerInfo
from rlhf.samplers.vllm.launch import find_nodes
from rlhf.samplers.vllm.transports import IPC_INIT_INFO, Channel, GlooChannel, IpcHandle, NcclChannel
from rlhf.samplers.vllm.weight_update import Bucket, Updater, WeightUpdate

POLL_SECONDS = 1.0  # between two looks for broken broadcasts, while a server has not answered
CONNECT_SECONDS = 2.0  # for another node to find out whether it reaches a server


class Streams:
    """Rank 0's handle on all the streams. Its methods command the ranks, so they run on the main thread."""

    def __init__(
        self, ranks: Ranks, loop: EventLoop, updater: Updater, bucket: Callable[[], Bucket], timeout: float
    ) -> None:
        """`bucket` returns the tensors to send. It must be a method of an object from `ranks.create`."""
        self._ranks, self._loop, self._updater, self._bucket = ranks, loop, updater, bucket
        self._nodes = find_nodes(ranks)
        self._sender = ranks.create(_Sender, ranks.topology, bucket, timeout)
        self._rank_of: dict[Server, int] = {}
        self._answers: futures.Future[None] | None = None  # to the HTTP calls that go with the running transfers

    def connect(self) -> None:
        """Open a stream to each server that is new or has returned. A server to which none opens is dropped."""
        self._close([server for server in self._rank_of if not server.ready])
        init_infos = {}
        for server in self._loop.call(self._updater.unconnected):
            try:
                init_infos[server] = self._open(server)
            except ServerFault as fault:
                self._loop.call(server.drop, str(fault))
        if init_infos:
            self._ranks.run(self._sender.start_joining, [server.url for server in init_infos])
            self._answers = self._loop.submit(self._updater.connect(init_infos))
            self.wait()

    def start_sending(self, update: WeightUpdate, handles: Sequence[IpcHandle]) -> None:
        """Begin to send the current bucket to the update's receivers. Call `wait` before sending another."""
        receivers = self._loop.call(self._updater.receivers, update)
        if urls := [server.url for server in receivers if server in self._rank_of]:
            self._ranks.run(self._sender.start_sending, urls)
        self._answers = self._loop.submit(self._updater.send(update, self._bucket(), handles))

    def wait(self) -> None:
        """Wait until each server has what is being sent to it, or has been dropped."""
        answers, self._answers = self._answers, None
        if answers is None:
            return
        errors: dict[str, str] = {}
        while not futures.wait([answers], POLL_SECONDS).done and not answers.cancelled():
            self._drop(errors)  # one poll late, because the server's own answer, if one comes, says more
            errors = self._collect(self._sender.errors)
        wait_for(answers)
        self._drop(errors)
        self._drop(self._collect(self._sender.finish))

    def _open(self, server: Server) -> dict[str, Any]:
        """Open the trainer's end of a stream, and return what the server needs to open its own."""
        if server.info.backend == "ipc":
            return IPC_INIT_INFO
        rank = self._choose_rank(server)
        init_info = self._ranks.run(self._sender.open, rank, server.url, server.info)[rank]
        self._rank_of[server] = rank
        return init_info

    def _choose_rank(self, server: Server) -> int:
        """Return the rank with the fewest streams among those that may send to `server`, on the least busy node."""
        streams = Counter(self._rank_of.values())
        streams_of_node = {rank: sum(streams[each] for each in node.gpus) for node in self._nodes for rank in node.gpus}
        return min(self._possible_senders(server), key=lambda rank: (streams[rank], streams_of_node[rank]))

    def _possible_senders(self, server: Server) -> list[int]:
        """Return the ranks of the server's node if it is on one, or else those of the first and all that reach it."""
        for node in self._nodes:
            if node.address == httpx.URL(server.url).host:
                return list(node.gpus)
        reaches = self._ranks.run(_reaches_over_network, server.url)
        return [rank for rank in range(len(self._ranks)) if reaches[rank] or rank in self._nodes[0].gpus]

    def _collect(self, errors: Callable[[], dict[str, str]]) -> dict[str, str]:
        """Call `errors` on every rank, and merge the results."""
        if not self._rank_of:
            return {}
        return {url: error for found in self._ranks.run(errors) for url, error in found.items()}

    def _drop(self, errors: dict[str, str]) -> None:
        """Drop the servers whose URLs are in `errors`, and close the streams of all that have been dropped.

        A broadcast that waits for a dropped server would stall its sender's GPU.
        """
        for server, rank in self._rank_of.items():
            if server.url in errors:
                self._loop.call(server.drop, f"the weight stream from rank {rank} broke: {errors[server.url]}")
        self._close([server for server in self._rank_of if server.fault is not None])

    def _close(self, servers: list[Server]) -> None:
        if servers:
            self._ranks.run(self._sender.disconnect, [server.url for server in servers])
        for server in servers:
            del self._rank_of[server]


class _Sender:
    """One rank's channels, by their servers' URLs. Transfers run on threads, so the rank still takes commands."""

    def __init__(self, topology: Topology, bucket: Callable[[], Bucket], timeout: float) -> None:
        self._rank, self._device, self._bucket, self._timeout = topology.rank, topology.device, bucket, timeout
        self._channels: dict[str, Channel] = {}
        self._transfers: dict[str, futures.Future[None]] = {}

    def open(self, rank: int, url: str, info: ServerInfo) -> dict[str, Any]:
        """Open a channel on `rank`, and return its `init_info`. The other ranks do nothing."""
        if rank != self._rank:
            return {}
        try:
            if info.backend == "nccl":
                self._channels[url] = NcclChannel(info.workers, self._device)
            else:
                self._channels[url] = GlooChannel(url, info.workers, self._timeout)
        except (OSError, RuntimeError) as error:
            raise ServerFault(f"no weight stream can be opened: {error}. Try rollout.weight_sync=folder") from None
        return self._channels[url].init_info

    def start_joining(self, urls: Collection[str]) -> None:
        self._transfers = {url: start_thread(channel.join) for url, channel in self._channels.items() if url in urls}

    def start_sending(self, urls: Collection[str]) -> None:
        if not (channels := {url: channel for url, channel in self._channels.items() if url in urls}):
            return
        tensors = [tensor.contiguous() for _, tensor in self._bucket()]  # one copy serves all the channels
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # channels read the tensors on streams of their own
        self._transfers = {url: start_thread(functools.partial(each.send, tensors)) for url, each in channels.items()}

    def errors(self) -> dict[str, str]:
        """Return the error of each transfer that has failed so far."""
        errors = {}
        for url, transfer in self._transfers.items():
            try:
                if transfer.done():
                    transfer.result()
            except RuntimeError as error:
                errors[url] = str(error)
        return errors

    def finish(self) -> dict[str, str]:
        """Wait for the transfers, and return the error of each that has failed or has not ended in time."""
        futures.wait(self._transfers.values(), self._timeout)
        late = [url for url, transfer in self._transfers.items() if not transfer.done()]
        errors = dict.fromkeys(late, f"no answer within {self._timeout:g} s") | self.errors()
        self._transfers = {}
        return errors

    def disconnect(self, urls: Collection[str]) -> None:
        for url in urls:
            self._transfers.pop(url, None)
            if channel := self._channels.pop(url, None):
                channel.close()

    def close(self) -> None:
        self.disconnect(list(self._channels))


def _reaches_over_network(url: str) -> bool:
    """Return whether this node can connect to the server. False for a loopback URL, which only rank 0's can use."""
    parts = httpx.URL(url)
    try:
        if ipaddress.ip_address(address_toward(parts.host)).is_loopback:
            return False
        port = parts.port or {"http": 80, "https": 443}[parts.scheme]
        socket.create_connection((parts.host, port), CONNECT_SECONDS).close()
    except OSError:
        return False
    return True
