"""Where the ranks listen: on loopback if they share a machine, and else on the interface that leads to the others."""

import ipaddress
import os
import socket
from datetime import timedelta

import psutil
import torch.distributed as dist

from rlhf.runtime.errors import RunError
from rlhf.runtime.network import GLOO_INTERFACE, LOOPBACK, address_toward, is_one_machine, local_ranks


def prepare_to_listen(timeout: timedelta) -> dist.Store | None:
    """Choose the interface on which the ranks listen, before the first process group is made.

    It sets environment variables, and returns the rendezvous store if it opened one, or else None. Keep that store
    until the group exists.
    """
    return _stay_on_loopback(timeout) if is_one_machine() else _choose_interface(timeout)


def listen_beside_gloo(backlog: int) -> socket.socket:
    """Open a listening socket on a free port, on the address at which gloo's peers reach this rank."""
    if is_one_machine():
        return socket.create_server((LOOPBACK, 0), backlog=backlog)
    host = socket.gethostname()
    if interface := os.environ.get(GLOO_INTERFACE, "").partition(",")[0]:
        entries = psutil.net_if_addrs()[interface]
        host = next(entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6))
    family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family, backlog=backlog)


def loopback_store(port: int, timeout: timedelta) -> dist.TCPStore:
    """Host a `TCPStore` on `port` of 127.0.0.1, or raise RunError. PyTorch's own would listen on every interface."""
    try:
        listener = socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise RunError(f"The ranks cannot meet on port {port}: {error.strerror}. Choose another master port.") from None
    return dist.TCPStore(
        LOOPBACK, port, is_master=True, timeout=timeout, multi_tenant=True, master_listen_fd=listener.detach()
    )


def _stay_on_loopback(timeout: timedelta) -> dist.Store | None:
    """Host the rendezvous store on loopback, on rank 0. PyTorch then uses it in place of opening its own."""
    has_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"  # torchrun hosts the store itself
    if has_agent or not {"RANK", "MASTER_PORT"} <= os.environ.keys():
        return None
    os.environ["MASTER_ADDR"] = LOOPBACK
    return loopback_store(int(os.environ["MASTER_PORT"]), timeout) if os.environ["RANK"] == "0" else None


def _choose_interface(timeout: timedelta) -> dist.Store | None:
    """Point gloo at the interface that leads to another node, if this machine's host name resolves to loopback."""
    world_size, on_this_machine = int(os.environ["WORLD_SIZE"]), local_ranks()
    if on_this_machine is None:
        return None
    store, rank, _ = next(dist.rendezvous("env://", timeout=timeout))
    # On the first machine MASTER_ADDR may itself mean loopback, so that one looks toward the last.
    if rank == world_size - 1:
        store.set("rlhf/last_address", address_toward(os.environ["MASTER_ADDR"]))
    if GLOO_INTERFACE not in os.environ and not _host_name_is_reachable():
        peer = store.get("rlhf/last_address").decode() if rank < on_this_machine else os.environ["MASTER_ADDR"]
        own = address_toward(peer)
        for name, entries in psutil.net_if_addrs().items():
            if any(entry.address == own for entry in entries):
                os.environ[GLOO_INTERFACE] = name
    return store


def _host_name_is_reachable() -> bool:
    try:
        first = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)[0]
    except OSError:
        return False
    return not ipaddress.ip_address(first[4][0]).is_loopback
