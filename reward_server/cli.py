"""The `reward-server` command."""

import argparse
import asyncio
import contextlib
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
from typing import NoReturn

import uvicorn
import uvloop

from reward_server.app import create_app
from reward_server.connections import KEEP_ALIVE_SECONDS, ConnectionDeadlines, raise_descriptor_limit
from reward_server.errors import SetupError
from reward_server.protocol import TOKEN_VARIABLE
from reward_server.registry import BUILT_IN, parse_specs
from reward_server.secrets import REFERENCE, masked_arguments, redact, remember, rewrite_arguments
from reward_server.service import Service

log = logging.getLogger(__name__)

SHUTDOWN_SECONDS = 30


class _Parser(argparse.ArgumentParser):
    """An argument parser that prints each error as one line, with secrets masked."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {' '.join(redact(message).split())}\n")


def _positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _build_parser() -> _Parser:
    parser = _Parser(
        prog="reward-server",
        description="Serves verifiers over HTTP.",
        epilog=f"With {TOKEN_VARIABLE} set, every route but /health needs it as a bearer token.",
    )
    add = parser.add_argument
    add("--host", default="127.0.0.1", help=f"default: %(default)s; any but loopback needs {TOKEN_VARIABLE}")
    add("--port", type=int, default=8000, help="default: %(default)s")
    choices = f"{', '.join(BUILT_IN)}, NAME=file.py:function or NAME=module:function"
    add("--verifiers", default="math", metavar="A,B", help=f"any of {choices}; default: %(default)s")
    add(
        "--option",
        action="append",
        default=[],
        metavar="VERIFIER.KEY=VALUE",
        help="a verifier's setting, in which ${env:NAME} reads a variable; repeatable",
    )
    cores = len(os.sched_getaffinity(0))
    add(
        "--workers",
        type=_positive_integer,
        default=cores,
        metavar="N",
        help="processes per verifier; default: one per core",
    )
    add(
        "--max-queue",
        type=_positive_integer,
        default=4096,
        metavar="N",
        help="pending items per verifier; default: %(default)s",
    )
    add("--fd", type=int, metavar="N", help="serve on this inherited, listening socket")
    add("--exit-with-stdin", action="store_true", help="shut down when standard input is closed")
    add("--access-log", action="store_true", help="log every request")
    return parser


def main() -> None:
    """Run the `reward-server` command: parse its arguments, start the verifiers and serve until stopped."""
    rewrite_arguments(masked_arguments)
    remember(sys.argv[1:])
    parser = _build_parser()
    args = parser.parse_args()
    logging.basicConfig(format="reward-server: %(message)s")
    log.setLevel(logging.INFO)
    if args.exit_with_stdin:
        threading.Thread(target=_terminate_at_end_of_stdin, daemon=True).start()
    try:
        specs = parse_specs(args.verifiers, list(map(_expand_variables, args.option)))
        service = Service(specs, args.workers, args.max_queue)
        with contextlib.suppress(KeyboardInterrupt):
            uvloop.run(_serve(service, _open_listener(args), args.access_log))
    except SetupError as error:
        parser.error(str(error))


def _expand_variables(option: str) -> str:
    """Replace each `${env:NAME}` in an `--option` by that variable's value."""
    for name in REFERENCE.findall(option):
        if name not in os.environ:
            raise SetupError(f"--option {option.partition('=')[0]} reads the variable {name}, which is not set")
    return REFERENCE.sub(lambda match: os.environ[match[1]], option)


def _open_listener(args: argparse.Namespace) -> socket.socket:
    """Return the socket to serve on. Raise SetupError if other machines could reach it and no token is set."""
    place = f"{args.host}:{args.port}" if args.fd is None else f"--fd {args.fd}"
    try:
        if args.fd is not None:
            listener = socket.socket(fileno=args.fd)
        else:
            family = socket.AF_INET6 if ":" in args.host else socket.AF_INET
            listener = socket.create_server((args.host, args.port), family=family)
    except (OSError, OverflowError, ValueError) as error:
        raise SetupError(f"cannot listen on {place}: {error}") from error
    is_local = listener.family == socket.AF_UNIX or ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    if not is_local and not os.environ.get(TOKEN_VARIABLE, "").strip():
        listener.close()
        raise SetupError(
            f"other machines can reach {place}, and could have programs run here. Set {TOKEN_VARIABLE} to a secret, "
            "here and for the trainer, or listen on 127.0.0.1"
        )
    return listener


async def _serve(service: Service, listener: socket.socket, access_log: bool) -> None:
    """Start the verifiers, and serve HTTP on `listener` until SIGINT or SIGTERM."""
    connections = ConnectionDeadlines(raise_descriptor_limit())
    token = os.environ.get(TOKEN_VARIABLE, "")
    config = uvicorn.Config(
        create_app(service, token),
        http=connections.protocol(),
        lifespan="off",
        ws="none",
        log_level="info" if access_log else "warning",
        access_log=access_log,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)
    async with service.running():
        # uvicorn raises the signal again once it has drained; by default that would skip closing the workers.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        _announce(service, listener, needs_token=bool(token))
        clock = asyncio.create_task(connections.count_down())
        await server.serve([listener])
        clock.cancel()


def _announce(service: Service, listener: socket.socket, needs_token: bool) -> None:
    """Log the served verifiers, the address and whether a token is needed."""
    names = [spec.name if spec.name == spec.source else f"{spec.name}={spec.source}" for spec in service.specs]
    place = listener.getsockname()
    if listener.family != socket.AF_UNIX:
        place = f"http://[{place[0]}]:{place[1]}" if ":" in place[0] else f"http://{place[0]}:{place[1]}"
    if needs_token:
        access = f"requests need the token in {TOKEN_VARIABLE}"
    else:
        access = f"requests need no token, because {TOKEN_VARIABLE} is not set"
    log.info("serving %s at %s; %s", ", ".join(names), place, access)


def _terminate_at_end_of_stdin() -> None:
    while os.read(sys.stdin.fileno(), 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
