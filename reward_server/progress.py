"""A reply that shows its client that the queue moves: JSON may start with spaces, so one is sent for each advance."""

import asyncio
from collections.abc import AsyncIterator, Callable

from starlette.responses import StreamingResponse

from reward_server.protocol import Result, ScoreReply

TICK_SECONDS = 0.2


def reply_with_progress(scoring: asyncio.Task[list[Result]], finished: Callable[[], int]) -> StreamingResponse:
    """`finished` counts the items that the verifier has judged for all clients."""

    async def chunks() -> AsyncIterator[str]:
        try:
            while not scoring.done():
                before = finished()
                await asyncio.wait([scoring], timeout=TICK_SECONDS)
                if finished() > before:
                    yield " "
            yield ScoreReply(results=scoring.result()).model_dump_json()
        finally:
            scoring.cancel()

    # The header keeps nginx from holding the spaces back.
    return StreamingResponse(chunks(), media_type="application/json", headers={"X-Accel-Buffering": "no"})
