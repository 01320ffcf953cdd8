"""Addresses, ports and URLs."""

import contextlib
import os
import socket
from collections.abc import Iterator
from urllib.parse import urlsplit

LOOPBACK = "127.0.0.1"
GLOO_INTERFACE, NCCL_INTERFACE = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"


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


@contextlib.contextmanager
def on_loopback(*variables: str) -> Iterator[None]:
    """Set each unset environment variable in `variables` to "lo" inside the block, if all ranks are on this machine.

    They are unset again afterwards, or a job of several machines that this program launches later would hang.
    """
    unset = [name for name in variables if name not in os.environ and is_one_machine()]
    os.environ.update(dict.fromkeys(unset, "lo"))
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)


def free_ports(count: int, host: str = LOOPBACK) -> list[int]:
    """Return free ports. For a minute, the kernel gives them only to a server that asks for one by its number."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((host, 0), family=family)) for _ in range(count)]
        for listener in listeners:  # the side that closes first stays in TIME_WAIT
            with socket.create_connection(listener.getsockname()[:2]):
                listener.accept()[0].close()
        return [listener.getsockname()[1] for listener in listeners]


def address_toward(host: str, family: int = socket.AF_UNSPEC) -> str:
    """Return the address at which `host` reaches this machine, IPv4 if there is a choice."""
    family, kind, _, _, peer = min(socket.getaddrinfo(host, 1, family, socket.SOCK_DGRAM))
    with socket.socket(family, kind) as route:
        route.connect(peer)  # sends nothing
        address: str = route.getsockname()[0]
    return address


def is_http(url: str) -> bool:
    """Return whether `url` is a well-formed http or https URL, with a host and no whitespace."""
    import httpx  # slow to import, and most recipes have no URL

    if not url.isprintable() or " " in url:
        return False
    try:
        httpx.URL(url)
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except (ValueError, httpx.InvalidURL):
        return False
