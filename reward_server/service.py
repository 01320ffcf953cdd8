"""The served verifiers, each behind a bounded queue and counted for `/metrics`."""

import asyncio
import logging
from collections import Counter as Tally
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from fastapi import HTTPException
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from reward_server.pool import WorkerPool
from reward_server.protocol import Item, Result
from reward_server.registry import Spec, load
from reward_server.secrets import redact, remember
from reward_server.verifiers.base import Scorer

log = logging.getLogger(__name__)


class Service:
    def __init__(self, specs: list[Spec], workers: int, max_queue: int) -> None:
        self.specs = specs
        remember([spec.options for spec in specs])
        self._scorers: dict[str, Scorer] = {
            spec.name: WorkerPool(spec, workers) if spec.needs_workers else load(spec) for spec in specs
        }
        self._max_queue = max_queue
        self._pending = dict.fromkeys(self._scorers, 0)
        self.metrics = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._items = Counter("reward_items", "Items answered", ["verifier", "status"], registry=registry)
        self._refused = Counter("reward_refused_requests", "Requests answered 429", ["verifier"], registry=registry)
        self._queued = Gauge("reward_pending_items", "Items waiting or being judged", ["verifier"], registry=registry)
        self._seconds = Histogram("reward_request_seconds", "Time to score a request", ["verifier"], registry=registry)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Enters once every verifier is warm."""
        async with AsyncExitStack() as stack:
            for scorer in self._scorers.values():
                stack.push_async_callback(scorer.close)
            await asyncio.gather(*(scorer.start() for scorer in self._scorers.values()))
            yield

    async def faults(self) -> dict[str, str]:
        """Returns the verifiers that cannot judge an item now, each with the reason."""
        pools = {name: scorer for name, scorer in self._scorers.items() if isinstance(scorer, WorkerPool)}
        reasons = await asyncio.gather(*(pool.fault() for pool in pools.values()))
        return {name: redact(reason) for name, reason in zip(pools, reasons, strict=True) if reason}

    def finished(self, name: str) -> int:
        """Return how many items a verifier has judged, those of unfinished requests included."""
        return self._scorers[name].finished

    async def score(self, name: str, items: list[Item]) -> list[Result]:
        if name not in self._scorers:
            raise HTTPException(404, f"no verifier {name!r} here; this service has {', '.join(self._scorers)}")
        # An empty queue takes any request, or one larger than the queue would be refused for ever.
        if self._pending[name] and self._pending[name] + len(items) > self._max_queue:
            self._refused.labels(name).inc()
            raise HTTPException(429, f"the queue of {name!r} is full", headers={"Retry-After": "1"})
        self._add_pending(name, len(items))
        try:
            with self._seconds.labels(name).time():
                results = await self._scorers[name].score(items)
        finally:
            self._add_pending(name, -len(items))
        for result in results:
            result.detail = redact(result.detail)
        for status, count in Tally(result.status for result in results).items():
            self._items.labels(name, status).inc(count)
        if errors := [result.detail for result in results if result.status == "error"]:
            log.error("%s failed on %d of %d items: %r", name, len(errors), len(items), errors[0])
        return results

    def _add_pending(self, name: str, count: int) -> None:
        self._pending[name] += count
        self._queued.labels(name).set(self._pending[name])
