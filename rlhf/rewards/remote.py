"""The HTTP client for verifiers: batching, retries, load balancing, and the detection of an outage."""

import asyncio
import contextlib
import logging
import math
import random
import socket
import time
from collections import deque
from dataclasses import dataclass, field
from urllib.parse import quote

import httpx
from pydantic import ValidationError
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_exponential

from reward_server.protocol import BAD_STEPS, MAX_BODY_BYTES, TOKEN_VARIABLE, Result, VerifierList, read_steps
from reward_server.secrets import redact
from rlhf.config.rewards import RewardConfig
from rlhf.rewards.balancing import ON_BYTES, BalancingTransport
from rlhf.rewards.items import QueuedItem, RequestBody
from rlhf.runtime.errors import InputError, RunError

log = logging.getLogger(__name__)

BATCH_ITEMS = 16  # small, so that replies keep coming and a slow item holds few others back
BATCH_BYTES = 4 * 2**20  # both sides hold every batch in flight, the service several times over
_GATHER_SECONDS = 0.005
_CHECK_SECONDS = 10
_BACKOFF = wait_exponential(multiplier=0.1, max=5)
_MAX_REPLICA_COOLDOWN = 30  # seconds for which a failed replica is asked only if the others fail too
_MIN_ERRORS_FOR_OUTAGE = 16
_SINGLE_ITEM_SECONDS = 15  # at the default timeout, a dead service still stops the run within two minutes
# Detects a host that has vanished without closing its connections, in 25 s.
_KEEP_ALIVE = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
]


class _Unavailable(Exception):
    """A temporary failure of a request, which is worth a retry."""

    def __init__(self, reason: str, retry_after: float = 0.0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class _Split(Exception):
    """A signal to abandon a batch and to send its items one by one."""


@dataclass(eq=False)
class _Replica:
    """One URL of a verifier, with its client, load and health. Times are `time.monotonic()`."""

    client: httpx.AsyncClient
    transport: BalancingTransport
    url: str  # without a password
    in_flight: int = 0
    failures: int = 0  # since its last answer
    answered_at: float = 0.0  # its last reply or progress signal
    newest_served: float = 0.0  # when the newest request that it has answered was sent
    avoid_until: float = 0.0
    went_silent: bool = False  # a request timed out, and it has not answered since


@dataclass(eq=False)
class _Post:
    """One copy of a batch, sent to one replica."""

    replica: _Replica
    sent_at: float
    heard_at: float  # the last progress signal, or else `sent_at`
    items: int
    task: asyncio.Task[httpx.Response] = field(init=False)

    def note_progress(self) -> None:
        self.heard_at = self.replica.answered_at = time.monotonic()


class RemoteVerifier:
    """The HTTP client of one verifier. It batches items, retries across replicas, and detects an outage.

    All its methods must run on the same event loop.
    """

    def __init__(self, verifier: str, urls: list[str], token: str | None, config: RewardConfig) -> None:
        self._verifier, self._config = verifier, config
        self._replicas = [_connect(url, token) for url in urls]
        self._waiting: deque[tuple[QueuedItem, asyncio.Future[Result]]] = deque()
        self._senders: set[asyncio.Task[None]] = set()
        self._failure: Exception | None = None
        self._errors, self._errors_since = 0, 0.0
        self._open_batches = 0  # of several items
        self._split_at = 0.0  # when the open batches were last given up

    async def check(self, key: str) -> None:
        """Raise InputError, naming the recipe key `key`, unless every replica answers and serves this verifier."""
        for replica in self._replicas:
            try:
                reply = await replica.client.get("/v1/verifiers", timeout=min(_CHECK_SECONDS, self._config.timeout))
            except httpx.HTTPError as error:
                raise InputError(
                    f"{key}.url: nothing answers at {replica.url} ({_describe(error)}). "
                    "Start reward-server there, or remove the url and the run starts its own."
                ) from None
            try:
                served = VerifierList.model_validate_json(reply.content).verifiers
            except ValidationError:
                hint = f"Set {TOKEN_VARIABLE} to its token." if reply.status_code == 401 else "Is it a reward-server?"
                raise InputError(f"{key}.url: {replica.url} answers {_status_and_body(reply)}. {hint}") from None
            if self._verifier not in served:
                raise InputError(f"{key}.verifier: {replica.url} does not serve {self._verifier!r}, only {served}.")

    async def score(self, item: QueuedItem) -> Result:
        """Queue one item for the next batch, and return its result. Raises RunError in an outage."""
        if self._failure:
            raise self._failure
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, result))
        if len(self._waiting) % BATCH_ITEMS == 1:  # it starts a batch
            self._add_sender()
        return await result

    async def close(self) -> None:
        """Cancel the requests in flight, and close the connections."""
        for sender in self._senders:
            sender.cancel()
        await asyncio.gather(*self._senders, return_exceptions=True)
        for replica in self._replicas:
            await replica.client.aclose()

    def _add_sender(self) -> None:
        """Start one more task that sends batches, if the reward's `concurrency` allows it."""
        if len(self._senders) < self._config.concurrency * len(self._replicas):
            self._senders.add(asyncio.create_task(self._drain_queue()))

    def _take_batch(self) -> list[tuple[QueuedItem, asyncio.Future[Result]]]:
        """Remove the next items from the queue: as many as `BATCH_ITEMS` and `BATCH_BYTES` allow, and at least one."""
        batch = [self._waiting.popleft()]
        size = batch[0][0].size
        while self._waiting and len(batch) < BATCH_ITEMS:
            size += self._waiting[0][0].size
            if size > BATCH_BYTES:
                self._add_sender()  # `score` started one only for each full batch
                break
            batch.append(self._waiting.popleft())
        return batch

    async def _drain_queue(self) -> None:
        """Send the queued items in batches until none is left. Items whose caller has cancelled are not sent."""
        await asyncio.sleep(_GATHER_SECONDS)
        while self._waiting:
            batch = [(item, future) for item, future in self._take_batch() if not future.cancelled()]
            if not batch:
                continue
            results: list[Result] = []
            try:
                results = await self._score_batch([item for item, _ in batch], time.monotonic())
                self._check_error_streak(results)
            except Exception as error:  # reaches every caller, now and later
                self._failure = self._failure or error
            for index, (_, future) in enumerate(batch):
                if future.done():
                    continue
                if self._failure:
                    future.set_exception(self._failure)
                else:
                    future.set_result(results[index])
        self._senders.discard(asyncio.current_task())

    async def _score_batch(self, items: list[QueuedItem], began: float) -> list[Result]:
        """Score items in one request, or one by one if the batch is too large or too slow for the service."""
        body = RequestBody(items)
        reply = None
        if body.size <= MAX_BODY_BYTES and (len(items) == 1 or not self._is_splitting):
            with contextlib.suppress(_Split):
                reply = await self._post_until_answered(body, began)
        if reply and reply.status_code != 413:
            return _parse_results(reply, len(items))
        if len(items) == 1:
            return [Result.error(f"the item has {body.size} bytes, which is more than the service takes")]
        return [result for item in items for result in await self._score_batch([item], began)]

    async def _post_until_answered(self, body: RequestBody, began: float) -> httpx.Response:
        """Send a batch, and further copies if it fails or is slow, and return the first reply to any of them.

        `body` was first sent at the monotonic time `began`. A slow copy stays open, so that it keeps its place in a
        queue. Raises _Split if the items must be sent singly, and RunError at the deadline.
        """

        def pause(state: RetryCallState) -> float:
            jitter = random.SystemRandom().uniform(0.5, 1)  # leaves the run's seeded generator alone
            error = state.outcome and state.outcome.exception()
            assert isinstance(error, _Unavailable)
            return min(max(_BACKOFF(state) * jitter, error.retry_after), self._deadline(began) - time.monotonic())

        posts: list[_Post] = []
        retrying = AsyncRetrying(retry=retry_if_exception_type(_Unavailable), wait=pause)
        batches = 1 if len(body.items) > 1 else 0
        self._open_batches += batches
        try:
            return await retrying(self._post_to_best_replica, body, began, posts)
        finally:
            self._open_batches -= batches
            for post in posts:
                post.task.cancel()

    async def _post_to_best_replica(self, body: RequestBody, began: float, posts: list[_Post]) -> httpx.Response:
        """Send one more copy of a batch to the healthiest, least busy replica, and wait for any copy's reply."""
        if self._failure:
            raise self._failure
        if reply := _first_reply(posts):
            return reply
        now = time.monotonic()
        candidates = self._without_a_copy(posts) or self._replicas
        replica = min(candidates, key=lambda r: (max(r.avoid_until, now), r.in_flight, r.answered_at))
        replica.in_flight += 1
        post = _Post(replica, sent_at=now, heard_at=now, items=len(body.items))
        post.task = asyncio.create_task(self._post(post, body))
        post.task.add_done_callback(lambda _: setattr(replica, "in_flight", replica.in_flight - 1))
        posts.append(post)
        try:
            return await self._wait_for_reply(posts, began)
        except _Unavailable as error:
            self._note_failure(replica, error, began)
            raise

    async def _wait_for_reply(self, posts: list[_Post], began: float) -> httpx.Response:
        """Return the first reply to any copy. Raises _Unavailable if the newest one fails or is overdue."""
        newest = posts[-1]
        while not (reply := _first_reply(posts)):
            if newest.task.done():
                return newest.task.result()  # raises its failure
            self._split_if_overdue(began)
            if newest.items > 1 and posts[0].sent_at < self._split_at:
                raise _Split
            limit = max(min(self._next_copy_at(posts), self._deadline(began)), newest.sent_at + 1)
            if (left := limit - time.monotonic()) <= 0:
                newest.replica.went_silent = True
                raise _Unavailable("timed out")
            waiting = [post.task for post in posts if not post.task.done()]
            tick = min(left, self._config.timeout / 20, 1)  # to notice a split that another batch has begun
            await asyncio.wait(waiting, timeout=tick, return_when=asyncio.FIRST_COMPLETED)
        return reply

    def _split_if_overdue(self, began: float) -> None:
        """At the deadline, have all open batches resent as single items, since a silent service may only be slow.

        All are split at once, or a single item would wait in the service's queue behind a batch that stayed.
        """
        if self._open_batches and not self._is_splitting and (now := time.monotonic()) >= self._deadline(began):
            self._split_at = now

    @property
    def _is_splitting(self) -> bool:
        """Return whether items go one by one, which they do from a split until the service's next answer."""
        return self._split_at > max(replica.answered_at for replica in self._replicas)

    def _next_copy_at(self, posts: list[_Post]) -> float:
        """Return the monotonic time at which to resend an unanswered batch, or inf if a copy would only queue.

        `posts` are the copies sent so far.
        """
        post, timeout = posts[-1], self._config.timeout
        replica, others = post.replica, self._without_a_copy(posts)
        if replica.newest_served > post.sent_at:  # a later request has overtaken it, so it may be lost
            return post.heard_at + timeout / 2
        silent_since = max(post.heard_at, replica.answered_at)
        if replica.went_silent and any(not other.went_silent for other in others):
            return silent_since + timeout / 10
        if others or replica.transport.has_several_addresses:
            return silent_since + timeout / 2
        return math.inf

    def _without_a_copy(self, posts: list[_Post]) -> list[_Replica]:
        """Return the replicas that hold no unanswered copy of this batch."""
        holders = [post.replica for post in posts if not post.task.done()]
        return [replica for replica in self._replicas if replica not in holders]

    def _note_failure(self, replica: _Replica, error: _Unavailable, began: float) -> None:
        """Avoid a failed replica for a while, or raise RunError if the batch's deadline has passed."""
        now = time.monotonic()
        if replica.went_silent:
            self._split_if_overdue(began)
        if now >= self._deadline(began):
            raise RunError(
                f"the verifier {self._verifier!r} at {self._urls} has answered nothing for "
                f"{self._config.timeout:g} s ({error}). If it is only slow, raise the reward's timeout."
            )
        if not replica.failures and not error.retry_after:
            log.warning("the verifier %r at %s failed (%s); trying again", self._verifier, replica.url, error)
        replica.failures += 1
        cooldown = _MAX_REPLICA_COOLDOWN if replica.went_silent else min(replica.failures, _MAX_REPLICA_COOLDOWN)
        replica.avoid_until = now + cooldown

    def _deadline(self, began: float) -> float:
        """Return the time at which a batch first sent at `began` is given up.

        Any answer extends it, so a request may wait in the service's queue as long as others are being answered.
        """
        timeout = self._config.timeout
        deadline = max(began, *(replica.answered_at for replica in self._replicas)) + timeout
        if self._is_splitting:
            return max(deadline, self._split_at + min(timeout / 2, max(timeout / 8, _SINGLE_ITEM_SECONDS)))
        return deadline

    async def _post(self, post: _Post, body: RequestBody) -> httpx.Response:
        """Make one HTTP request. Raises _Unavailable for a temporary failure, and RunError for a refusal."""
        replica = post.replica
        try:
            reply = await replica.client.post(
                f"/v1/verifiers/{quote(self._verifier)}/score",
                content=body,
                headers={"Prefer": "progress", "Content-Length": str(body.size)},
                extensions={ON_BYTES: post.note_progress},
            )
        except httpx.HTTPError as error:
            raise _Unavailable(_describe(error)) from None
        if reply.status_code in (408, 429) or reply.is_server_error:
            retry_after = reply.headers.get("Retry-After", "")
            raise _Unavailable(_status_and_body(reply), float(retry_after) if retry_after.isdecimal() else 0.0)
        if not reply.is_success and reply.status_code != 413:
            raise RunError(f"the verifier {self._verifier!r} at {replica.url} answers {_status_and_body(reply)}")
        replica.failures, replica.avoid_until, replica.went_silent = 0, 0.0, False
        replica.answered_at, replica.newest_served = time.monotonic(), max(replica.newest_served, post.sent_at)
        return reply

    def _check_error_streak(self, results: list[Result]) -> None:
        """Count a batch's errors, and raise RunError once 16 or more in a row have lasted for the reward's timeout."""
        if any(result.status != "error" for result in results):
            self._errors = 0
            return
        if not self._errors:
            self._errors_since = time.monotonic()
        self._errors += len(results)
        if self._errors >= _MIN_ERRORS_FOR_OUTAGE and time.monotonic() - self._errors_since >= self._config.timeout:
            raise RunError(
                f"the verifier {self._verifier!r} at {self._urls} has failed on every item for "
                f"{self._config.timeout:g} s: {redact(results[-1].detail)!r}"
            )

    @property
    def _urls(self) -> str:
        return ", ".join(replica.url for replica in self._replicas)


def _connect(text: str, token: str | None) -> _Replica:
    url = httpx.URL(text)
    bare = url.copy_with(userinfo=b"")
    transport = BalancingTransport(socket_options=_KEEP_ALIVE, limits=httpx.Limits(max_connections=None))
    client = httpx.AsyncClient(
        base_url=bare,
        auth=(url.username, url.password) if url.userinfo else None,
        headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {}),
        timeout=httpx.Timeout(None, connect=_CHECK_SECONDS),
        transport=transport,
    )
    return _Replica(client, transport, str(bare))


def _first_reply(posts: list[_Post]) -> httpx.Response | None:
    return next((post.task.result() for post in posts if post.task.done() and not post.task.exception()), None)


def _parse_results(reply: httpx.Response, count: int) -> list[Result]:
    """Return the `count` results in a reply. A malformed reply gives that many error results."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if isinstance(results := reply.json()["results"], list) and len(results) == count:
            return [_parse_result(result) for result in results]
    return [Result.error(f"the reply does not hold {count} results: {redact(reply.text)[:200]}")] * count


def _parse_result(raw: object) -> Result:
    if isinstance(raw, dict) and "steps" in raw:
        try:
            raw = raw | {"steps": read_steps(raw["steps"])}
        except ValueError as error:
            return Result.error(redact(f"{BAD_STEPS}{error}"))
    with contextlib.suppress(ValidationError):
        result = Result.model_validate(raw)
        if result.status in ("error", "invalid_reference"):
            return result.model_copy(update={"reward": None, "detail": redact(result.detail)})
        if result.reward is not None:
            return result
    return Result.error(f"the reply holds no finite reward: {redact(str(raw))}")


def _describe(error: httpx.HTTPError) -> str:
    return redact(f"{type(error).__name__}: {error}".removesuffix(": "))


def _status_and_body(reply: httpx.Response) -> str:
    return f"{reply.status_code} {redact(reply.text)[:300]!r}"
