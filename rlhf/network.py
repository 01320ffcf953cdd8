"""This machine's addresses."""

import socket

LOOPBACK = "127.0.0.1"


def address_toward(host: str, family: int = socket.AF_UNSPEC) -> str:
    """Ours, as `host` reaches it; IPv4 if there is a choice. Our own host name may resolve to loopback."""
    family, kind, _, _, peer = min(socket.getaddrinfo(host, 1, family, socket.SOCK_DGRAM))
    with socket.socket(family, kind) as route:
        route.connect(peer)  # sends nothing
        address: str = route.getsockname()[0]
    return address
