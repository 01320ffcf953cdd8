"""What the table's verifiers are compared with: the obvious scorer behind a plain FastAPI route, with no sandbox.

`table_verifiers.py` serves it with uvicorn, and names the scorer and its options in `PLAIN_ROUTE`, as JSON.
"""

import asyncio
import json
import logging
import os
import sys
from collections.abc import Awaitable, Callable

import httpx
from fastapi import FastAPI

Scorer = Callable[[list[dict]], Awaitable[list[float]]]


def empty() -> Scorer:
    """Return a scorer that does no work, so that its time is that of HTTP and JSON."""

    async def score(items: list[dict]) -> list[float]:
        return [0.0] * len(items)

    return score


def math() -> Scorer:
    from math_verify import parse, verify

    async def score(items: list[dict]) -> list[float]:  # its time limits need the main thread
        return [verify(parse(f"${item['reference']}$"), parse(item["response"])) for item in items]

    return score


def code() -> Scorer:
    async def passes(item: dict) -> bool:
        program = item["response"].partition("```python")[2].partition("```")[0]
        source = "\n".join([program, *item["reference"]["asserts"]])
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-I", "-S", "-c", source, stderr=asyncio.subprocess.DEVNULL
        )
        return await process.wait() == 0

    async def score(items: list[dict]) -> list[float]:
        return [await passes(item) for item in items]

    return score


def reasoning_gym() -> Scorer:
    from reasoning_gym import get_score_answer_fn
    from reasoning_gym.utils import extract_answer

    def is_right(item: dict) -> bool:
        entry = {"answer": item["reference"], "metadata": item["metadata"]["metadata"]}
        return get_score_answer_fn(entry["metadata"]["source_dataset"])(extract_answer(item["response"]), entry) == 1

    async def score(items: list[dict]) -> list[float]:
        return list(map(is_right, items))

    return score


def judge(url: str, model: str) -> Scorer:
    client = httpx.AsyncClient(base_url=url, timeout=600, trust_env=False)
    in_flight = asyncio.Semaphore(16)  # httpx slows down with a long queue

    async def grade(item: dict) -> float:
        async with in_flight:
            chat = [{"role": "user", "content": json.dumps(item)}]
            reply = await client.post("/chat/completions", json={"model": model, "messages": chat})
        return int(reply.json()["choices"][0]["message"]["content"].split()[-1]) / 10

    async def score(items: list[dict]) -> list[float]:
        return await asyncio.gather(*map(grade, items))

    return score


def reward_model(model: str) -> Scorer:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(model)

    async def score(items: list[dict]) -> list[float]:
        chats = [[*item["prompt"], {"role": "assistant", "content": item["response"]}] for item in items]
        inputs = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
        with torch.inference_mode():
            return classifier(**inputs, use_cache=False).logits[:, 0].tolist()

    return score


SCORERS = {scorer.__name__: scorer for scorer in (empty, math, code, reasoning_gym, judge, reward_model)}


def scoring_app() -> FastAPI:
    logging.disable(logging.WARNING)
    name, options = json.loads(os.environ["PLAIN_ROUTE"])
    app, scorer = FastAPI(), SCORERS[name](**options)

    @app.post("/v1/verifiers/{verifier}/score")
    async def score(request: dict[str, list[dict]]) -> dict[str, list[dict]]:
        return {"results": [{"reward": float(reward)} for reward in await scorer(request["items"])]}

    return app


def judge_app() -> FastAPI:
    """Build a stand-in for a judge model's API, which answers at once. It gives 10 to a chat that says PLEASE."""
    app = FastAPI()

    @app.post("/v1/chat/completions")
    async def complete(request: dict) -> dict:
        verdict = f"Score: {10 if 'PLEASE' in str(request['messages']) else 0}"
        return {"choices": [{"message": {"role": "assistant", "content": verdict}, "finish_reason": "stop"}]}

    return app
