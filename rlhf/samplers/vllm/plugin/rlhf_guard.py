"""Makes every route but /health ask for VLLM_API_KEY. vLLM's own check leaves out those that load weights and run code.

This runs inside vLLM and imports nothing of rlhf. With its folder on PYTHONPATH:

    VLLM_API_KEY=... vllm serve MODEL --middleware rlhf_guard.Guard
"""

import hmac
import os

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

if not os.environ.get("VLLM_API_KEY"):  # on import, because middleware is built only once the port is open
    raise RuntimeError("rlhf_guard.Guard needs a key in VLLM_API_KEY.")
EXPECTED = b"Bearer " + os.environb[b"VLLM_API_KEY"]


class Guard:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["type"] == "lifespan" or scope["path"] == "/health"
        if is_open or hmac.compare_digest(dict(scope["headers"]).get(b"authorization", b""), EXPECTED):
            await self.app(scope, receive, send)
        else:
            refusal = {"error": {"message": "this route needs the server's VLLM_API_KEY"}}
            await JSONResponse(refusal, status_code=401)(scope, receive, send)
