"""Episodes as the local engine meets them: a bounded number at once, whose requests it takes in a fixed order."""

import asyncio
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Generic, TypeVar

from rlhf.runtime.event_loop import EventLoop, wait_for
from rlhf.samplers.interface import Completion, Episode, Request

T = TypeVar("T")


class Lane(Generic[T]):
    """One episode, which runs on the loop and is waited for on the engine's thread. Its parallel requests queue."""

    def __init__(self, episode: Episode[T], loop: EventLoop) -> None:
        self.requests: SimpleQueue[tuple[Request, Future[Completion]] | None] = SimpleQueue()  # None once it has ended
        self.completion: Future[Completion]  # of the request that is being decoded
        self.result = loop.submit(episode(self))
        self.result.add_done_callback(lambda _: self.requests.put(None))

    async def sample(self, request: Request) -> Completion:
        completion: Future[Completion] = Future()
        self.requests.put((request, completion))
        return await asyncio.wrap_future(completion)


class Lanes(Generic[T]):
    """Nothing here asks whether an episode is ready, so how long a tool takes cannot change a batch."""

    def __init__(self, episodes: Sequence[Episode[T]], width: int, loop: EventLoop) -> None:
        self._unstarted, self._loop = deque(episodes), loop
        self._started: list[Lane[T]] = []
        self.idle: deque[Lane[T]] = deque()  # each owes its next request, or its end
        for _ in range(width):
            self._start_next()

    def take_requests(self) -> list[tuple[Lane[T], Request]]:
        """Waits for every idle lane. An episode that has ended leaves its place to a new one."""
        taken = []
        while self.idle:
            lane = self.idle.popleft()
            if asked := lane.requests.get():
                request, lane.completion = asked
                if lane.completion.set_running_or_notify_cancel():  # an agent may give a request up
                    taken.append((lane, request))
                else:
                    self.idle.appendleft(lane)
            else:
                wait_for(lane.result)  # raises its error
                self._start_next()
        return taken

    def answer(self, lane: Lane[T], completion: Completion) -> None:
        lane.completion.set_result(completion)
        self.idle.append(lane)

    def results(self) -> list[T]:
        return [wait_for(lane.result) for lane in self._started]

    def close(self) -> None:
        for lane in self._started:
            lane.result.cancel()

    def _start_next(self) -> None:
        if self._unstarted:
            self._started.append(Lane(self._unstarted.popleft(), self._loop))
            self.idle.append(self._started[-1])
