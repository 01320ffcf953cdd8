"""This machine's addresses and ports."""

import contextlib
import os
import socket

LOOPBACK, LOOPBACK_INTERFACE = "127.0.0.1", "lo"


def local_ranks() -> int | None:
    """Return the number of ranks on this machine, if the launcher says."""
    count = os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE")
    return int(count) if count else None


def is_one_machine() -> bool:
    """True if all the run's ranks are on this machine."""
    world_size = int(os.environ.get("WORLD_SIZE", "1"))
    if local_ranks() is None:
        return world_size == 1 or os.environ.get("MASTER_ADDR") in (LOOPBACK, "localhost")
    return local_ranks() == world_size


def free_ports(count: int, host: str = LOOPBACK) -> list[int]:
    """For servers that take a while to start. For a minute the kernel gives these ports only to who asks by number."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((host, 0), family=family)) for _ in range(count)]
        for listener in listeners:  # the side that closes first stays in TIME_WAIT
            with socket.create_connection(listener.getsockname()[:2]):
                listener.accept()[0].close()
        return [listener.getsockname()[1] for listener in listeners]


def address_toward(host: str, family: int = socket.AF_UNSPEC) -> str:
    """Ours, as `host` reaches it; IPv4 if there is a choice. Our own host name may resolve to loopback."""
    family, kind, _, _, peer = min(socket.getaddrinfo(host, 1, family, socket.SOCK_DGRAM))
    with socket.socket(family, kind) as route:
        route.connect(peer)  # sends nothing
        address: str = route.getsockname()[0]
    return address
