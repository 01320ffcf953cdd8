"""The run's own servers on all its nodes. The first rank of each node keeps that node's processes."""

import logging
import os
import secrets
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from rlhf.config.recipe import Recipe
from rlhf.config.vllm import split_credentials
from rlhf.memory import vllm_budget
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.network import free_ports
from rlhf.runtime.topology import Topology
from rlhf.samplers.vllm.fleet import ServerProcess, serve_command, serve_environment, still_starting
from rlhf.samplers.vllm.placement import find_nodes, place_on_nodes

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class OwnServer:
    url: str
    log: Path
    ranks: list[int]  # those that share its GPUs


class Cluster:
    """Every rank makes the same calls."""

    def __init__(self, recipe: Recipe, topology: Topology) -> None:
        self._recipe, self._topology = recipe, topology
        nodes = find_nodes(topology)
        placements = place_on_nodes(recipe, nodes)
        index = next(index for index, node in enumerate(nodes) if topology.rank in node.gpus)
        self._node = nodes[index]
        self._own_gpus = placements[index].servers if topology.rank == min(self._node.gpus) else []
        self._first_number = sum(len(placement.servers) for placement in placements[:index])
        self._where = f"On {self._node.name} (node {index}): " if len(nodes) > 1 else ""
        self._processes: list[ServerProcess] = []
        self.shared = placements[0].shared
        self.servers: list[OwnServer] = []
        self._credentials = split_credentials(recipe.rollout.vllm.args)[0]
        self.key = self._credentials.get("VLLM_API_KEY") or os.environ.get("VLLM_API_KEY")
        if not recipe.rollout.urls:
            self.key = topology.from_lead(lambda: self.key or secrets.token_urlsafe())
            idle = [node.name for node, placement in zip(nodes, placements, strict=True) if not placement.servers]
            if idle and topology.is_lead:
                log.warning(
                    "No vLLM server starts on %s, whose trainer has other GPUs than the first node's, so that "
                    "rollout.vllm.gpus, servers or tensor_parallel does not fit there.",
                    ", ".join(idle),
                )

    def start(self, dtype: str, folder: Path, stack: ExitStack) -> None:
        """Returns once all answer. `stack` ends this node's."""
        memory = self._topology.gather(vllm_budget.measure(self._topology.device))
        launched = self._on_every_rank(lambda: self._launch(dtype, folder, stack, memory))
        self.servers = [server for servers in launched for server in servers]
        began, timeout = time.monotonic(), self._recipe.rollout.vllm.start_timeout
        try:
            while any(self._on_every_rank(lambda: still_starting(self._processes, began, timeout))):
                time.sleep(0.25)
        except RunError as error:  # vLLM may have been chosen only because it is installed
            raise RunError(f"{error}\nrollout.engine=local generates without vLLM.") from None
        self._on_every_rank(self._require_guards)

    def stop(self, urls: Collection[str]) -> None:
        if urls:
            self._on_every_rank(lambda: self._stop_own(urls))

    def _launch(
        self, dtype: str, folder: Path, stack: ExitStack, memory_by_rank: list[vllm_budget.GpuMemory | None]
    ) -> list[OwnServer]:
        host, servers = self._node.address, []
        ports = free_ports(len(self._own_gpus), host)
        for number, (gpus, port) in enumerate(zip(self._own_gpus, ports, strict=True), self._first_number):
            ranks = [rank for rank, gpu in self._node.gpus.items() if gpu in gpus]
            shares = [vllm_budget.shared_utilization(memory) for rank in ranks if (memory := memory_by_rank[rank])]
            utilization = min(shares, default=vllm_budget.OWN_GPU_UTILIZATION)
            command = serve_command(self._recipe, dtype, bool(gpus), self.shared, utilization)
            environment = serve_environment(command[0], gpus, self.shared, dtype)
            environment |= self._credentials | {"VLLM_API_KEY": self.key or ""}
            folder.mkdir(parents=True, exist_ok=True)
            process = ServerProcess(command, environment, folder / f"server-{number}.log", port, host)
            stack.callback(process.stop)
            self._processes.append(process)
            servers.append(OwnServer(process.url, process.log, ranks))
        return servers

    def _require_guards(self) -> None:
        for process in self._processes:
            if not process.asks_for_a_key():
                raise process.failure(
                    "did not refuse a request that had no key, so its --middleware may have no effect"
                )

    def _stop_own(self, urls: Collection[str]) -> None:
        for process in self._processes:
            if process.url in urls:
                process.stop()

    def _on_every_rank(self, work: Callable[[], T]) -> list[T]:
        """One node's failure reaches all at once, so that none waits for its own servers in vain."""
        results: list[T] = []
        failure: Exception | None = None
        try:
            results.append(work())
        except (InputError, RunError) as error:
            failure = type(error)(f"{self._where}{error}")
        outcomes = self._topology.gather((results, failure))
        for _, failure in outcomes:
            if failure:
                raise failure
        return [result for [result], _ in outcomes]
