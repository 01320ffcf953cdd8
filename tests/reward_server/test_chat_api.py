import asyncio

import httpx
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from reward_server.chat_api import ChatApi, pause_before_retry


def test_requests_run_side_by_side_on_connections_that_are_used_again():
    peers, cookies, at_once = [], [], 40

    async def main():
        together = asyncio.Barrier(at_once)

        async def answer(request):
            peers.append(request.transport.get_extra_info("peername"))
            cookies.append(request.cookies.get("replica"))
            body = await request.json()
            await together.wait()
            return web.json_response(body, headers={"Set-Cookie": f"replica={body['number']}"})

        async with RawTestServer(answer) as server:
            api = ChatApi(str(server.make_url("/v1")), "", httpx.Timeout(30))
            for _ in range(3):
                calls = (api.request_completion({"number": number}, 1, pause_before_retry) for number in range(at_once))
                assert [reply.json()["number"] for reply in await asyncio.gather(*calls)] == list(range(at_once))
            await api.close()

    asyncio.run(main())
    assert len(peers) == 3 * at_once and len(set(peers)) == at_once
    assert len(set(cookies[-at_once:])) == 1 and cookies[-1] is not None  # all connections share one session
