"""The run's own servers on all its nodes. The first rank of each node keeps that node's processes."""

import functools
import itertools
import logging
import os
import secrets
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from rlhf.config.recipe import Recipe, split_credentials
from rlhf.memory import vllm_budget
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.network import LOOPBACK, free_ports
from rlhf.runtime.ranks import Ranks
from rlhf.runtime.topology import Topology
from rlhf.samplers.vllm.fleet import ServerProcess, serve_command, serve_environment, still_starting
from rlhf.samplers.vllm.placement import Node, find_nodes, place_on_nodes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OwnServer:
    """A server that the run has started."""

    url: str
    log: Path
    ranks: list[int]  # those that share its GPUs


@dataclass(frozen=True)
class _Order:
    """One server for a node to start."""

    number: int  # among all the run's servers
    gpus: list[str]
    ranks: list[int]  # those that share these GPUs
    utilization: float  # the share of each GPU's memory that it may take


class Cluster:
    """Starts and stops the run's own vLLM servers, on all its nodes."""

    def __init__(self, recipe: Recipe, ranks: Ranks) -> None:
        self._recipe, self._ranks, self._nodes = recipe, ranks, find_nodes(ranks)
        self._placements = place_on_nodes(recipe, self._nodes)
        self.shared = self._placements[0].shared  # the servers take turns with the trainer on its GPUs
        self.servers: list[OwnServer] = []
        self._credentials = split_credentials(recipe.rollout.vllm.args)[0]
        self.key = self._credentials.get("VLLM_API_KEY") or os.environ.get("VLLM_API_KEY")
        if not recipe.rollout.urls:
            self.key = self.key or secrets.token_urlsafe()
            placed = zip(self._nodes, self._placements, strict=True)
            if idle := [node.name for node, placement in placed if not placement.servers]:
                log.warning(
                    "No vLLM server starts on %s, whose trainer has other GPUs than the first node's, so that "
                    "rollout.vllm.gpus, servers or tensor_parallel does not fit there.",
                    ", ".join(idle),
                )

    def start(self, dtype: str, folder: Path) -> None:
        """Start the servers, with their logs in `folder`, and wait until all answer. They end with the job."""
        ranks, variables = self._ranks, self._credentials | {"VLLM_API_KEY": self.key or ""}
        self._keeper = ranks.create(_ServerKeeper, self._recipe, dtype, self.shared, variables, folder)
        launches: list[Callable[[], list[OwnServer]]] = [self._keeper.launch] * len(ranks)
        for index, (node, orders) in enumerate(zip(self._nodes, self._orders(), strict=True)):
            where = f"On {node.name} (node {index}): " if len(self._nodes) > 1 else ""
            launches[min(node.gpus)] = functools.partial(self._keeper.launch, orders, node.address, where)
        self.servers = [server for servers in ranks.run_each(launches) for server in servers]
        try:
            while any(ranks.run(self._keeper.is_starting)):
                time.sleep(0.25)
        except RunError as error:  # vLLM may have been chosen only because it is installed
            raise RunError(f"{error}\nrollout.engine=local generates without vLLM.") from None
        ranks.run(self._keeper.require_guards)

    def stop(self, urls: Collection[str]) -> None:
        """End those of the run's servers that have these URLs."""
        if urls:
            self._ranks.run(self._keeper.stop, urls)

    def _orders(self) -> Iterator[list[_Order]]:
        """Yield the servers that each node is to start."""
        memory = self._ranks.run(_measure_gpu, self._ranks.topology)
        number = itertools.count()

        def order(node: Node, gpus: list[str]) -> _Order:
            ranks = [rank for rank, gpu in node.gpus.items() if gpu in gpus]
            shares = [vllm_budget.shared_utilization(own) for rank in ranks if (own := memory[rank])]
            return _Order(next(number), gpus, ranks, min(shares, default=vllm_budget.OWN_GPU_UTILIZATION))

        for node, placement in zip(self._nodes, self._placements, strict=True):
            yield [order(node, gpus) for gpus in placement.servers]


class _ServerKeeper:
    """The server processes that one rank has started. Only the first rank of each node starts any."""

    def __init__(self, recipe: Recipe, dtype: str, shared: bool, variables: dict[str, str], folder: Path) -> None:
        self._recipe, self._dtype, self._shared, self._variables, self._folder = (
            recipe,
            dtype,
            shared,
            variables,
            folder,
        )
        self._processes: list[ServerProcess] = []
        self._cleanup = ExitStack()
        self._where, self._began = "", time.monotonic()

    def launch(self, orders: Sequence[_Order] = (), host: str = LOOPBACK, where: str = "") -> list[OwnServer]:
        """Start servers on this machine, without waiting for them. `where` names the machine in errors."""
        self._where, servers = where, []
        with self._naming_the_node():
            for order, port in zip(orders, free_ports(len(orders), host), strict=True):
                command = serve_command(self._recipe, self._dtype, bool(order.gpus), self._shared, order.utilization)
                environment = serve_environment(command[0], order.gpus, self._shared, self._dtype) | self._variables
                self._folder.mkdir(parents=True, exist_ok=True)
                process = ServerProcess(command, environment, self._folder / f"server-{order.number}.log", port, host)
                self._cleanup.callback(process.stop)
                self._processes.append(process)
                servers.append(OwnServer(process.url, process.log, order.ranks))
        return servers

    def is_starting(self) -> bool:
        with self._naming_the_node():
            return still_starting(self._processes, self._began, self._recipe.rollout.vllm.start_timeout)

    def require_guards(self) -> None:
        """Raise RunError if a server answers a request that has no key."""
        with self._naming_the_node():
            for process in self._processes:
                if not process.asks_for_a_key():
                    raise process.failure(
                        "did not refuse a request that had no key, so its --middleware may have no effect"
                    )

    def stop(self, urls: Collection[str]) -> None:
        for process in self._processes:
            if process.url in urls:
                process.stop()

    def close(self) -> None:
        self._cleanup.close()

    @contextmanager
    def _naming_the_node(self) -> Iterator[None]:
        try:
            yield
        except (InputError, RunError) as error:
            raise type(error)(f"{self._where}{error}") from None


def _measure_gpu(topology: Topology) -> vllm_budget.GpuMemory | None:
    return vllm_budget.measure(topology.device)
