"""The HTTP client of one vLLM server: its routes, its settings, and whether it may be given prompts."""

import asyncio
import errno
import logging
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Any, TypeVar

import aiohttp
import anyio
import msgspec
import numpy as np
import orjson
from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, wait_fixed

from reward_server.secrets import redact
from rlhf.runtime.errors import RunError
from rlhf.samplers.interface import Completion, Request

log = logging.getLogger(__name__)

T = TypeVar("T")


COMPLETIONS = "/v1/completions"
ADAPTER = "rlhf-policy"
NOT_VLLM = "it does not answer as vLLM 0.35 does"
ATTEMPTS = 3  # on one server, so that a dropped connection does not cost a run its only one
HANDSHAKE_TIMEOUT = 10.0  # a server that stays down is asked at every step, and must not hold each up for long
ANSWERS_READ_AT_ONCE = 4  # from one server. An answer takes ten times the memory of its arrays; others wait in sockets.


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float]


class _Span(msgspec.Struct):
    version: str


class _Choice(msgspec.Struct):
    index: int
    finish_reason: str | None
    token_ids: list[int]
    logprobs: _Logprobs
    weight_versions: list[_Span]


class _Answer(msgspec.Struct):
    choices: list[_Choice]


# Two thirds of an answer are each token's name, offset and top logprobs. The decoder makes no object of those.
_decoder = msgspec.json.Decoder(_Answer)


def _read_choices(body: bytes) -> list[_Choice]:
    """Decode an answer of /v1/completions into its samples, in order. Raises msgspec.DecodeError."""
    return sorted(_decoder.decode(body).choices, key=lambda choice: choice.index)


def _request_body(request: Request, count: int, model: str | None) -> bytes:
    # The model's generation_config.json fills in whatever is left out.
    fields = {
        "model": model,
        "prompt": request.tokens,
        "n": count,
        "seed": request.seed,
        "max_tokens": request.max_tokens,
        "min_tokens": 0,
        "temperature": request.temperature,
        "top_k": request.top_k or 0,
        "top_p": request.top_p,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "watermarking": False,
        "stop_token_ids": sorted(request.stop_tokens),
        "ignore_eos": True,  # or the server's own end tokens would stop a sample too
        "logprobs": 0,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "return_weight_versions": True,
    }
    return orjson.dumps(fields, option=orjson.OPT_SERIALIZE_NUMPY)


class ServerFault(Exception):
    """A failure of one server, whose work another may do."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(redact(message))
        self.status = status


@dataclass(frozen=True, kw_only=True)
class ServerInfo:
    """How a server was started."""

    backend: str | None  # of weight transfer
    workers: int
    adapter_rank: int  # the highest that it can load while running; 0 if none
    dtype: str
    logprobs_mode: str
    max_tokens: int
    has_tower: bool  # for images or audio


class _WorkerResults(msgspec.Struct):
    results: list[str | None]


def open_session(timeout: float, keep_alive: bool = False) -> aiohttp.ClientSession:
    """Open an HTTP session with no limit on its connections. Call it on the event loop that will use it."""
    # vLLM closes a connection after an error or 5 idle seconds, and a request that reused it would look like a death.
    connector = aiohttp.TCPConnector(limit=0, force_close=not keep_alive, keepalive_timeout=2 if keep_alive else None)
    headers = {"Content-Type": "application/json"}
    return aiohttp.ClientSession(connector=connector, headers=headers, timeout=aiohttp.ClientTimeout(timeout))


def _error_message(body: bytes) -> str:
    try:
        return str(msgspec.json.decode(body)["error"]["message"])[:1000]
    except (ValueError, msgspec.DecodeError, KeyError, TypeError):
        return repr(body[:200].decode(errors="replace"))


async def with_retries(call: Callable[..., Awaitable[T]], *arguments: Any, attempts: int = ATTEMPTS) -> T:
    """Return `await call(*arguments)`, with up to `attempts` tries in all if it raises ServerFault.

    A timeout is not retried. The last fault is raised.
    """
    is_transient = retry_if_exception(
        lambda error: isinstance(error, ServerFault) and error.status != HTTPStatus.REQUEST_TIMEOUT
    )
    retrying = AsyncRetrying(retry=is_transient, stop=stop_after_attempt(attempts), wait=wait_fixed(0.2), reraise=True)
    return await retrying(call, *arguments)


class Server:
    """One vLLM server, as the trainer sees it. It gets prompts between `admit` and `drop`."""

    info: ServerInfo  # set by `handshake`

    def __init__(
        self,
        url: str,
        client: aiohttp.ClientSession,
        key: str | None,
        name: str | None = None,
        keep_alive: aiohttp.ClientSession | None = None,
    ) -> None:
        """The `keep_alive` session makes a prompt's first attempt. `client`, which connects anew, does all else."""
        self.url = url.strip().rstrip("/").removesuffix("/v1")
        self.name = redact(name or self.url)
        self.ready = False  # it holds the current weights
        self.fault: str | None = None  # why it was dropped
        self.model: str | None = None  # the adapter to sample from, if any
        self.samples_in_flight = 0
        self.warns = False  # before the first prompt a fault is an error, and after the last it is no news
        self._last_warning = ""
        self._client, self._keep_alive = client, keep_alive
        self._confirming: asyncio.Task[None] | None = None
        self._headers = {"Authorization": f"Bearer {key}"} if key and "@" not in url else {}  # a URL's password wins
        self._reading = asyncio.Semaphore(ANSWERS_READ_AT_ONCE)
        self._stamp = ""  # starts the label of all the weights that it got since `handshake`
        self._scopes: set[anyio.CancelScope] = set()

    @property
    def max_tokens(self) -> int:
        return self.info.max_tokens

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Catch a ServerFault in the block, and `drop` the server instead of raising.

        A drop from anywhere cancels every block under this server's guard, and the code after the block goes on.
        """
        with anyio.CancelScope() as scope:
            self._scopes.add(scope)
            if self.fault is not None:
                scope.cancel()
            try:
                yield
            except ServerFault as fault:
                self.drop(str(fault))
            finally:
                self._scopes.remove(scope)

    def drop(self, reason: str) -> None:
        """Stop giving the server prompts, note `reason` in `fault`, and cancel its guarded calls. It keeps running."""
        if self.warns and self.fault is None and reason != self._last_warning:
            log.warning("Leaving out the vLLM server %s: %s.", self.name, reason)
            self._last_warning = reason
        self.ready, self.fault = False, self.fault or reason
        for scope in self._scopes:
            scope.cancel()

    def admit(self) -> None:
        """Mark the server as holding the current weights, so that it gets prompts."""
        if self.warns:
            log.warning("The vLLM server %s is back, with the current weights.", self.name)
        self.ready, self._last_warning = True, ""

    async def get(self, route: str, **options: Any) -> Any:
        try:
            return msgspec.json.decode(await self._call("GET", route, **options))
        except (ValueError, msgspec.DecodeError):
            raise ServerFault(NOT_VLLM) from None

    async def post(self, route: str, **body: Any) -> None:
        await self._call("POST", route, data=msgspec.json.encode(body))

    async def ask_workers(self, method: str) -> list[str | None]:
        """Call a method of every worker. vLLM sends each result as text."""
        body = await self._call("POST", "/collective_rpc", data=msgspec.json.encode({"method": method}))
        try:
            return msgspec.json.decode(body, type=_WorkerResults).results
        except msgspec.DecodeError:
            raise ServerFault(NOT_VLLM) from None

    async def _call(
        self, method: str, route: str, client: aiohttp.ClientSession | None = None, **options: Any
    ) -> bytes:
        try:
            request = (client or self._client).request(
                method, self.url + route, headers=self._headers, allow_redirects=False, **options
            )
            async with request as response, self._reading if route == COMPLETIONS else nullcontext():
                body = await response.content.read()
        except TimeoutError:
            raise ServerFault(f"{route} got no answer in time", HTTPStatus.REQUEST_TIMEOUT) from None
        except (aiohttp.ClientError, OSError) as error:
            if isinstance(error, OSError) and error.errno == errno.EMFILE:  # ours, and no fault of the server's
                raise RunError(
                    "The trainer has too many open files to reach a vLLM server. Raise `ulimit -n`, or have tools, "
                    "environments and rewards close theirs."
                ) from None
            raise ServerFault(f"{route} failed: {str(error) or type(error).__name__}") from None
        if response.status // 100 != 2:
            raise ServerFault(f"{route} answered {response.status}: {_error_message(body)}", response.status)
        return body

    async def handshake(self) -> None:
        """Read the server's settings into `info`, and stop trusting any weights that it got before."""
        self._stamp, self.model = uuid.uuid4().hex[:8], None
        try:
            await self._get_quickly("/weight_info")
            settings = await self.get("/server_info?config_format=json")
            config = settings["vllm_config"]
            model, lora = config["model_config"], config["lora_config"]
            loads_adapters = lora and settings["vllm_env"]["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]
            multimodal = model.get("multimodal_config")
            self.info = ServerInfo(
                backend=(config["weight_transfer_config"] or {}).get("backend"),
                workers=(await self.get("/get_world_size"))["world_size"],
                adapter_rank=lora["max_lora_rank"] if loads_adapters and lora["target_modules"] is None else 0,
                dtype=model["dtype"].removeprefix("torch."),
                logprobs_mode=model["logprobs_mode"],
                max_tokens=model["max_model_len"],
                has_tower=bool(multimodal) and not multimodal["language_model_only"],
            )
        except (KeyError, TypeError):
            raise ServerFault(NOT_VLLM) from None
        except ServerFault as fault:
            if fault.status == HTTPStatus.NOT_FOUND:
                raise ServerFault("it has no routes for weights. Start vLLM with VLLM_SERVER_DEV_MODE=1") from None
            raise

    async def _get_quickly(self, route: str) -> Any:
        timeout = min(HANDSHAKE_TIMEOUT, self._client.timeout.total or HANDSHAKE_TIMEOUT)
        return await self.get(route, timeout=aiohttp.ClientTimeout(timeout))

    async def label(self, version: int) -> None:
        """Set the weight version that the server reports to `version`, with a random prefix. No weights are sent.

        `confirm` later notices a restart, or another run's weights, by the missing prefix.
        """
        await self.post("/update_weight_version", new_version=f"{self._stamp}-{version}")

    async def confirm(self) -> None:
        """Raise ServerFault unless the server's engine answers and still holds this run's weights."""
        self._check_label((await self.get("/weight_info"))["weight_version"])

    async def _confirm_together(self) -> None:
        """Share one `confirm` among all requests that wait for it, since thousands may begin in a second."""
        if not self._confirming or self._confirming.done():
            self._confirming = asyncio.create_task(self.confirm())
            self._confirming.add_done_callback(lambda task: task.cancelled() or task.exception())  # or asyncio logs it
        await asyncio.shield(self._confirming)

    def _check_label(self, label: str) -> None:
        if not label.startswith(f"{self._stamp}-"):
            raise ServerFault(f"it holds weights labelled {label!r}, so it was restarted or another run uses it")

    async def complete(self, request: Request, count: int) -> list[Completion]:
        """Sample `count` completions, the i-th with seed `request.seed + i`, cut off at the server's context."""
        if (tokens_left := self.max_tokens - len(request.tokens)) < request.max_tokens:
            request = replace(request, max_tokens=tokens_left)
        if request.max_tokens < 1:
            return [
                Completion(tokens=np.zeros(0, np.int32), logprobs=np.zeros(0, np.float32), finish_reason="length")
            ] * count
        distinct = count if request.temperature else 1  # vLLM refuses to repeat a greedy sample
        self.samples_in_flight += count
        try:
            if self._keep_alive:
                try:
                    return await self._complete(request, distinct, self._keep_alive) * (count // distinct)
                except ServerFault as fault:
                    if fault.status == HTTPStatus.REQUEST_TIMEOUT:
                        raise
            left = ATTEMPTS - 1 if self._keep_alive else ATTEMPTS
            completions = await with_retries(self._complete, request, distinct, self._client, attempts=left)
            return completions * (count // distinct)
        finally:
            self.samples_in_flight -= count

    async def _complete(self, request: Request, count: int, client: aiohttp.ClientSession) -> list[Completion]:
        await self._confirm_together()
        timeout = aiohttp.ClientTimeout(connect=self._client.timeout.total)  # the router's heartbeat notices a hang
        body = _request_body(request, count, self.model)
        try:
            choices = _read_choices(await self._call("POST", COMPLETIONS, client, data=body, timeout=timeout))
        except msgspec.DecodeError as error:
            raise ServerFault(f"{NOT_VLLM}: {error}") from None
        except ServerFault as fault:
            if fault.status == HTTPStatus.BAD_REQUEST:  # any server would say the same
                raise RunError(f"The vLLM server {self.name} refused a prompt: {fault}") from None
            raise
        if len(choices) != count:
            raise ServerFault(f"it sent {len(choices)} of {count} samples")
        return [self._completion(choice, request) for choice in choices]

    def _completion(self, choice: _Choice, request: Request) -> Completion:
        tokens, logprobs = np.array(choice.token_ids, np.int32), np.array(choice.logprobs.token_logprobs, np.float32)
        if choice.finish_reason not in ("stop", "length"):
            raise ServerFault(f"it ended a sample with {choice.finish_reason!r}")
        for span in choice.weight_versions:
            self._check_label(span.version)
        if not 0 < len(tokens) == len(logprobs):
            raise ServerFault(f"it sent {len(tokens)} tokens with {len(logprobs)} logprobs")
        stopped = choice.token_ids[-1] in request.stop_tokens
        if not stopped and len(tokens) < request.max_tokens:
            raise RunError(
                f"The vLLM server {self.name} cut a sample at {len(tokens)} of {request.max_tokens} tokens, within its "
                "context. Start it with --generation-config vllm, and with no max_new_tokens of its own."
            )
        return Completion(tokens=tokens, logprobs=logprobs, finish_reason="stop" if stopped else "length")
