"""Servers that answer as vLLM 0.35 does, at almost no cost, and the model whose logprobs they report."""

import functools
import json
import math
import multiprocessing
import resource
import socket
from asyncio import Lock
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import transformers
from aiohttp import web
from workloads import MODEL

CONTEXT = 40_000
ANSWERS = 64  # each begins with another token, so a group may be this large and share only its prompt
FIRST_WORD = 300  # lower ids are control tokens and single bytes


def uniform_model(folder: Path) -> str:
    """Save a tiny Llama with a real tokenizer. Its head is zero, so all tokens are equally likely."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=2, intermediate_size=2, num_hidden_layers=1, num_attention_heads=1,
        max_position_embeddings=CONTEXT, eos_token_id=tokenizer.eos_token_id, tie_word_embeddings=True,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config)
    model.lm_head.weight.data.zero_()
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def fields(**values: object) -> bytes:
    """Encode `values` as a JSON object without its braces."""
    return json.dumps(values, ensure_ascii=False, separators=(",", ":"))[1:-1].encode()


class StandIn:
    """A server of canned samples. Each stops after `tokens` tokens and ends with `ending`, if its request allows."""

    def __init__(self, model: str, tokens: int, ending: str = "") -> None:
        self.tokenizer, self.tokens = transformers.AutoTokenizer.from_pretrained(model), tokens
        self.ending = self.tokenizer.encode(ending, add_special_tokens=False)
        self.version, self.sending = "default", Lock()
        self.answers = functools.cache(lambda *shape: [self.answer(index, *shape) for index in range(ANSWERS)])
        for stops in (False, True):
            self.answers(tokens, stops)

    def answer(self, index: int, length: int, stops: bool) -> bytes:
        rng, vocabulary, end = np.random.default_rng(index), len(self.tokenizer), self.tokenizer.eos_token_id
        ids = np.exp(rng.uniform(math.log(FIRST_WORD), math.log(vocabulary), length)).astype(int).tolist()  # Zipf's law
        last = [*self.ending, end] if stops else []
        ids = [FIRST_WORD + index, *ids[1 : length - len(last)], *last]
        logprobs = rng.normal(-math.log(vocabulary), 1e-3, len(ids)).astype(np.float32).tolist()
        names = [f"token_id:{token}" for token in ids]
        return fields(
            text=self.tokenizer.decode(ids, skip_special_tokens=True),
            logprobs={
                "text_offset": np.cumsum([0, *map(len, names[:-1])]).tolist(), "token_logprobs": logprobs,
                "tokens": names, "top_logprobs": [{name: value} for name, value in zip(names, logprobs, strict=True)],
            },
            finish_reason="stop" if stops else "length", stop_reason=end if stops else None, token_ids=ids,
        )  # fmt: skip

    async def complete(self, request: web.Request) -> web.StreamResponse:
        asked = await request.json()
        prompt, count, length = asked["prompt"], asked["n"], min(self.tokens, asked["max_tokens"])
        answers = self.answers(length, length < asked["max_tokens"] and bool(asked["stop_token_ids"]))
        span = {"version": self.version, "start": 0, "end": length}
        rest = fields(prompt_logprobs=None, prompt_token_ids=prompt, routed_experts=None, weight_versions=[span])
        usage = {
            "prompt_tokens": len(prompt), "total_tokens": len(prompt) + count * length,
            "completion_tokens": count * length, "completion_tokens_details": None,
        }  # fmt: skip
        head = fields(id="cmpl-0123456789abcdef", object="text_completion", created=1_800_000_000, model="policy")
        tail = fields(
            service_tier=None, system_fingerprint=None, usage=usage, kv_transfer_params=None, ec_transfer_params=None,
            metrics=None,
        )  # fmt: skip
        # vLLM builds its answers one at a time, more slowly than they are read, so they never pile up in sockets.
        async with self.sending:
            choices = (b'{"index":%d,%b,%b}' % (i, answers[(asked["seed"] + i) % ANSWERS], rest) for i in range(count))
            body = b'{%b,"choices":[%b],%b}' % (head, b",".join(choices), tail)
            response = web.Response(body=body, content_type="application/json")
            with suppress(ConnectionError):
                await response.prepare(request)
                await response.write_eof()
        return response

    async def manage(self, request: web.Request) -> web.Response:
        """Answer every route but completions. Those that pause, resume or load weights do nothing."""
        if request.path == "/update_weight_version":
            self.version = (await request.json())["new_version"]
        model = {"dtype": "torch.float32", "logprobs_mode": "processed_logprobs", "max_model_len": CONTEXT}
        config = {"model_config": model, "lora_config": None, "weight_transfer_config": None}
        known = {
            "/weight_info": {"weight_version": self.version},
            "/server_info": {"vllm_config": config, "vllm_env": {}},
            "/get_world_size": {"world_size": 1},
        }
        return web.json_response(known.get(request.path, {}))

    def serve(self, listener: socket.socket) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
        app = web.Application()
        app.add_routes([web.post("/v1/completions", self.complete), web.route("*", "/{route:.*}", self.manage)])
        web.run_app(app, sock=listener, backlog=2048, keepalive_timeout=5, access_log=None, print=None)


@contextmanager
def stand_ins(model: str, tokens: int, count: int = 2, ending: str = "") -> Iterator[list[str]]:
    """Start `count` servers, each in a process of its own, and yield their URLs."""
    server, urls = StandIn(model, tokens, ending), []
    with ExitStack() as stack:
        for _ in range(count):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**18)
            process = multiprocessing.get_context("fork").Process(target=server.serve, args=[listener])
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            urls.append(f"http://127.0.0.1:{listener.getsockname()[1]}")
        yield urls
