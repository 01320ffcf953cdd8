"""Starts and stops the run's own vLLM servers, and decides which nodes and GPUs they get.

The first rank of each node owns that node's server processes.
"""

import functools
import itertools
import logging
import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import httpx

from rlhf.config.recipe import Recipe, split_credentials
from rlhf.memory import vllm_budget
from rlhf.memory.vllm_budget import BOTH_MOVE, Sharing
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.network import LOOPBACK, address_toward, free_ports
from rlhf.runtime.processes import ChildProcess
from rlhf.runtime.ranks import Ranks
from rlhf.runtime.topology import Topology
from rlhf.samplers.vllm.serve_command import serve_command, serve_environment

log = logging.getLogger(__name__)

T = TypeVar("T")


_RAISED = re.compile(r"(?:^|[])] )([\w.]+Error: .*)")  # the last line of a traceback, after any log prefix


@dataclass(frozen=True)
class Placement:
    """The plan of one node's vLLM servers: which GPUs each is to get."""

    servers: list[list[str]]  # each one's GPUs, as CUDA_VISIBLE_DEVICES names them; none on a CPU
    shared: bool = False  # the trainer uses the same GPUs


@dataclass(frozen=True)
class Node:
    """One machine of the run."""

    name: str
    address: str  # at which rank 0 reaches it
    gpus: dict[int, str | None]  # each of its ranks' GPU; None on a CPU


def find_nodes(ranks: Ranks) -> list[Node]:
    """Group the ranks by machine, rank 0's first. Containers may share a host name, so the address counts too."""
    nodes: dict[tuple[str, str], Node] = {}
    for rank, (name, address, gpu) in enumerate(ranks.run(_locate, ranks.topology)):
        node = nodes.setdefault((name, address), Node(name, address if nodes else LOOPBACK, {}))
        node.gpus[rank] = gpu
    return list(nodes.values())


def _locate(topology: Topology) -> tuple[str, str, str | None]:
    """Return this rank's host name, its address, and its GPU."""
    gpu = None
    if topology.device.type == "cuda":
        visible, index = os.environ.get("CUDA_VISIBLE_DEVICES"), topology.device.index
        gpu = visible.split(",")[index].strip() if visible else str(index)
    address = address_toward(os.environ.get("MASTER_ADDR", LOOPBACK)) if topology.world_size > 1 else LOOPBACK
    return socket.gethostname(), address, gpu


def place_on_nodes(recipe: Recipe, nodes: list[Node]) -> list[Placement]:
    """Plan each node's vLLM servers, without starting any.

    Raise InputError if the settings do not fit the first node. Another node that they do not fit gets no server.
    """
    first, *others = ([gpu for gpu in node.gpus.values() if gpu is not None] for node in nodes)
    placements = [place(recipe, first)]
    for trainer in others:
        try:
            placement = place(recipe, trainer)
        except InputError:
            placement = Placement([])
        placements.append(placement if placement.shared == placements[0].shared else Placement([]))
    return placements


def place(recipe: Recipe, trainer: list[str]) -> Placement:
    """Plan which GPUs each vLLM server gets on a node whose trainer has the GPUs `trainer`. Nothing is started.

    With `rollout.urls` the plan is empty. Raise InputError if the settings do not fit.
    """
    config, size = recipe.rollout.vllm, recipe.rollout.vllm.tensor_parallel
    if recipe.rollout.urls:
        return Placement([])
    gpus = [str(gpu) for gpu in config.gpus] if config.gpus else trainer
    if not gpus:
        return Placement([[] for _ in range(config.servers or 1)])
    count = config.servers or max(len(gpus) // size, 1)
    if count * size > len(gpus):
        raise InputError(
            f"rollout.vllm.servers × rollout.vllm.tensor_parallel is {count} × {size}, but the trainer has "
            f"{len(gpus)} GPUs on this machine. Lower them, or name other GPUs in rollout.vllm.gpus."
        )
    shared = set(gpus) <= set(trainer)
    if not shared and set(gpus) & set(trainer):
        raise InputError(
            f"rollout.vllm.gpus={config.gpus} must be all among the trainer's GPUs ({', '.join(trainer)}), "
            "or all apart from them."
        )
    if shared and recipe.rollout.max_staleness:
        raise InputError(
            f"rollout.max_staleness={recipe.rollout.max_staleness} generates while the trainer works, so the two "
            "cannot share GPUs. Name others in rollout.vllm.gpus, or set rollout.max_staleness=0."
        )
    return Placement([gpus[start : start + size] for start in range(0, count * size, size)], shared)


class ServerProcess:
    """A `vllm serve` process and its children. The constructor starts it, logging to `log`, and does not wait."""

    def __init__(
        self, command: list[str], environment: dict[str, str], log: Path, port: int, host: str = LOOPBACK
    ) -> None:
        self.url, self.log = str(httpx.URL(scheme="http", host=host, port=port)), log
        self._was_up = False
        with log.open("wb") as output:
            try:
                command = [*command, f"--host={host}", f"--port={port}"]
                self._child = ChildProcess(command, env=environment, stdout=output, stderr=output)
            except OSError as error:
                raise RunError(f"{command[0]} cannot be run: {error.strerror}.") from None
        self.process = self._child.process

    def is_up(self) -> bool:
        """Return whether the server has answered /health yet. Raise RunError if it has exited."""
        if self.process.poll() is not None:
            raise self.failure(f"exited with status {self.process.returncode} as it started")
        self._was_up = self._was_up or self._status("/health", 1) == httpx.codes.OK
        return self._was_up

    def asks_for_a_key(self) -> bool:
        return self._status("/weight_info", 60) == httpx.codes.UNAUTHORIZED

    def _status(self, route: str, timeout: float) -> int | None:
        try:
            return httpx.get(self.url + route, timeout=timeout, trust_env=False, verify=False).status_code
        except httpx.TransportError:
            return None

    def failure(self, what: str) -> RunError:
        """Return an error that says `what` the server did, with the exceptions and the last lines of its log."""
        # The cause is often raised in a worker, far above the tracebacks of the processes that waited for it.
        lines = self.log.read_text(encoding="utf-8", errors="replace").splitlines()
        raised = (match[1] for line in lines[:-10] if (match := _RAISED.search(line)))
        causes = list(dict.fromkeys(raised))[-6:]  # each process first logs the same harmless failed imports
        return RunError("\n  ".join([f"A vLLM server {what}. From {self.log}:", *causes, *lines[-10:]]))

    def stop(self) -> None:
        self._child.stop(grace_seconds=10)  # lets it remove its sockets and shared memory


def still_starting(servers: list[ServerProcess], began: float, timeout: float) -> bool:
    """Return whether any server is not up yet, without waiting for it.

    Raise RunError if one has exited, or is not up `timeout` seconds after `began`, a `time.monotonic()`.
    """
    late = [server for server in servers if not server.is_up()]
    if late and time.monotonic() > began + timeout:
        raise late[0].failure(f"did not start within rollout.vllm.start_timeout={timeout:g} seconds")
    return bool(late)


@dataclass(frozen=True)
class OwnServer:
    """The URL and log file of a vLLM server that the run has started. Its process is held elsewhere."""

    url: str
    log: Path
    ranks: list[int]  # those that share its GPUs


@dataclass(frozen=True)
class _ServerSpec:
    """One server for a node to start."""

    number: int  # among all the run's servers
    gpus: list[str]
    ranks: list[int]  # those that share these GPUs
    utilization: float  # the share of each GPU's memory that it may take
    sleeps: bool  # while the trainer works


class OwnServers:
    """Starts and stops the run's own vLLM servers, on all its nodes."""

    def __init__(self, recipe: Recipe, ranks: Ranks, sharing: Sharing = BOTH_MOVE) -> None:
        self._recipe, self._ranks, self._nodes = recipe, ranks, find_nodes(ranks)
        self._placements = place_on_nodes(recipe, self._nodes)
        self.shared = self._placements[0].shared  # the servers take turns with the trainer on its GPUs
        self.sleep = self.shared and sharing.vllm_sleeps  # they free their memory while the trainer works
        self._server_bytes = sharing.server_bytes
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
        self._node_servers = ranks.create(_NodeServers, self._recipe, dtype, self.shared, variables, folder)
        try:
            self._launch_and_wait()
        except BaseException:  # a Policy outlives this failure, and needs its GPUs back
            with suppress(RunError):  # the other ranks are lost, and their servers with them
                ranks.run(self._node_servers.close)
            raise

    def _launch_and_wait(self) -> None:
        ranks = self._ranks
        launches: list[Callable[[], list[OwnServer]]] = [self._node_servers.launch] * len(ranks)
        for index, (node, specs) in enumerate(zip(self._nodes, self._specs_by_node(), strict=True)):
            where = f"On {node.name} (node {index}): " if len(self._nodes) > 1 else ""
            launches[min(node.gpus)] = functools.partial(self._node_servers.launch, specs, node.address, where)
        self.servers = [server for servers in ranks.run_each(launches) for server in servers]
        try:
            while any(self._ask_nodes(self._node_servers.is_starting)):
                time.sleep(0.25)
        except RunError as error:  # vLLM may have been chosen only because it is installed
            raise RunError(f"{error}\nrollout.engine=local generates without vLLM.") from None
        self._ask_nodes(self._node_servers.require_guards)

    def _ask_nodes(self, question: Callable[[], T]) -> list[T]:
        """Call `question` on every rank. One node's failure, or a stop signal, ends the wait for the others."""
        return self._ranks.run_each([question] * len(self._ranks), independent=True)

    def stop(self, urls: Collection[str]) -> None:
        """End those of the run's servers that have these URLs."""
        if urls:
            self._ranks.run(self._node_servers.stop, urls)

    def _specs_by_node(self) -> Iterator[list[_ServerSpec]]:
        """Yield the servers that each node is to start."""
        memory = self._ranks.run(_measure_gpu, self._ranks.topology)
        number = itertools.count()

        def share(gpu: vllm_budget.GpuMemory) -> float:
            if self._server_bytes:
                return round(min(self._server_bytes / gpu.total, 1), 3)
            return vllm_budget.shared_utilization(gpu)

        def spec(node: Node, gpus: list[str]) -> _ServerSpec:
            ranks = [rank for rank, gpu in node.gpus.items() if gpu in gpus]
            shares = [share(own) for rank in ranks if (own := memory[rank])]
            utilization = min(shares, default=vllm_budget.OWN_GPU_UTILIZATION)
            return _ServerSpec(next(number), gpus, ranks, utilization, self.sleep)

        for node, placement in zip(self._nodes, self._placements, strict=True):
            yield [spec(node, gpus) for gpus in placement.servers]


class _NodeServers:
    """The server processes that one rank has started. Only the first rank of each node starts any."""

    def __init__(self, recipe: Recipe, dtype: str, shared: bool, variables: dict[str, str], folder: Path) -> None:
        self._recipe, self._dtype, self._shared = recipe, dtype, shared
        self._variables, self._folder = variables, folder
        self._processes: list[ServerProcess] = []
        self._cleanup = ExitStack()
        self._where, self._began = "", time.monotonic()

    def launch(self, specs: Sequence[_ServerSpec] = (), host: str = LOOPBACK, where: str = "") -> list[OwnServer]:
        """Start servers on this machine, without waiting for them. `where` names the machine in errors."""
        self._where, servers = where, []
        with self._naming_the_node():
            for spec, port in zip(specs, free_ports(len(specs), host), strict=True):
                command = serve_command(
                    self._recipe, self._dtype, bool(spec.gpus), self._shared, spec.utilization, spec.sleeps
                )
                environment = serve_environment(command[0], spec.gpus, self._shared, self._dtype) | self._variables
                self._folder.mkdir(parents=True, exist_ok=True)
                process = ServerProcess(command, environment, self._folder / f"server-{spec.number}.log", port, host)
                self._cleanup.callback(process.stop)
                self._processes.append(process)
                servers.append(OwnServer(process.url, process.log, spec.ranks))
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
