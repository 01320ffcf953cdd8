"""What the vLLM tests stand on: a tiny model, a plain trainer, real servers, and a proxy that injects faults."""

import contextlib
import copy
import functools
import json
import os
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import psutil
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from rlhf.config import load_recipe
from rlhf.memory.vllm_budget import BOTH_MOVE
from rlhf.runtime.network import free_ports
from rlhf.runtime.topology import Topology
from rlhf.samplers.interface import Request
from rlhf.samplers.vllm import VllmEngine
from rlhf.samplers.vllm.launch import ServerProcess, still_starting
from rlhf.samplers.vllm.serve_command import find_program, serve_environment
from tests.support.engines import generate

PROGRAM = os.environ.get("RLHF_VLLM", "vllm")
VOCABULARY, END = 64, 1
SMALL = ["--max-model-len=512", "--kv-cache-memory-bytes=50000000"]
GLOO = ["--worker-extension-cls=rlhf_gloo.Extension", '--weight-transfer-config={"backend": "gloo"}']
PROCESSED = ["--logprobs-mode=processed_logprobs"]
LONG_PROMPT = random.Random(1).choices(range(2, VOCABULARY), k=300)  # fills two of the CPU cache's blocks of 128
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant {% endif %}"


def write_model(folder, kind="llama", **changes):
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 1024}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": END, "tie_word_embeddings": True}
    config = AutoConfig.for_model(kind, **shape | tokens | {"initializer_range": 0.1} | changes)
    model = AutoModelForCausalLM.from_config(config)
    model.generation_config.update(do_sample=True, top_k=3, repetition_penalty=1.5)  # a server must not apply these
    model.save_pretrained(folder)
    words = ["<unk>", "</s>", "user", "assistant", *map(str, range(VOCABULARY - 4))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def recipe_for(model, output_dir, urls=(), lora=None, dtype="float32", **rollout):
    return load_recipe(
        {
            "output_dir": str(output_dir),
            "model": {"name": str(model), "lora": lora, "dtype": dtype},
            "data": {"train": "unread.jsonl"},
            "rollout": {"engine": "vllm", "urls": list(urls), "max_new_tokens": 16, **rollout},
        }
    )


def stand_in(folder, script):
    """A shell script in the place of the `vllm` program."""
    path = folder / "vllm-stand-in"
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class PretendedRanks:
    """`Ranks` in one process, for work with no collective. `places` has each rank's node and device: "a:cuda:0 b:cpu".

    The ranks make their calls in turn, and all but rank 0 get copies of the arguments, as real ranks do.
    """

    node = None  # of the rank whose call is running

    def __init__(self, places, cleanup):
        self.cleanup, self._places = cleanup, [word.split(":", 1) for word in places.split()]
        self._own_objects = [{} for _ in self._places]  # of each rank, by the id of rank 0's
        devices = [torch.device(device) for _, device in self._places]
        self.topology = self.register([Topology(r, len(self), 1, 1, d, None, None) for r, d in enumerate(devices)])

    def __len__(self):
        return len(self._places)

    def register(self, instances):
        for own, instance in zip(self._own_objects, instances, strict=True):
            own[id(instances[0])] = instance
            if hasattr(instance, "close"):
                self.cleanup.callback(instance.close)
        return instances[0]

    def create(self, factory, *arguments):
        return self.register(self.run(factory, *arguments))

    def run(self, function, *arguments):
        return self.run_each([functools.partial(function, *arguments)] * len(self))

    def run_each(self, calls, independent=False):
        results = []
        for rank, (call, (node, _)) in enumerate(zip(calls, self._places, strict=True)):
            PretendedRanks.node = node
            results.append((copy.deepcopy(call, dict(self._own_objects[rank])) if rank else call)())
        return results


@contextlib.contextmanager
def vllm_engine(recipe, weights, places="a:cpu", sharing=BOTH_MOVE):
    """The engine for the length of a job. `weights` also has the trainer's `predict`."""
    with contextlib.ExitStack() as cleanup:
        ranks = PretendedRanks(places, cleanup)
        yield VllmEngine(recipe, ranks, ranks.register([weights] * len(ranks)), weights and weights.predict, sharing)


def request(group=0, tokens=LONG_PROMPT, **changes):
    defaults = {"max_tokens": 12, "temperature": 1.0, "seed": 0, "stop_tokens": frozenset()}
    return Request(group=group, tokens=np.int32(tokens), **defaults | changes)


class PlainWeights:
    """`Weights` over a transformers model, and the oracle for every logprob."""

    def __init__(self, recipe, device="cpu"):
        self.temperature, self.lora, self.calls = recipe.rollout.temperature, recipe.model.lora, []
        self.device = device
        self.model = AutoModelForCausalLM.from_pretrained(recipe.model.name, dtype=recipe.model.dtype).to(device)
        self.update()  # so that nothing passes on the weights that a server started with
        if self.lora:
            from peft import LoraConfig, get_peft_model

            config = LoraConfig(r=self.lora.rank, lora_alpha=16, target_modules=self.lora.target_modules)
            self.model = get_peft_model(self.model, config)

    @torch.no_grad()
    def update(self):
        for parameter in self.model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)

    def _whole(self, merge_adapter):
        if not self.lora:
            return self.model
        return copy.deepcopy(self.model).merge_and_unload() if merge_adapter else copy.deepcopy(self.model).unload()

    def named_weights(self, merge_adapter=True):
        self.calls.append("stream merged" if merge_adapter else "stream base")
        yield from self._whole(merge_adapter).named_parameters()

    def save(self, folder, merge_adapter=True):
        self.calls.append("save merged" if merge_adapter else "save base")
        self._whole(merge_adapter).save_pretrained(folder)

    def save_adapter(self, folder):
        self.calls.append("save adapter")
        self.model.save_pretrained(folder)

    @torch.no_grad()
    def logprobs(self, prompt, response):
        logits = self.model(torch.tensor([prompt + response], device=self.device)).logits[0, len(prompt) - 1 : -1]
        return (logits.float().cpu() / self.temperature).log_softmax(-1)[range(len(response)), response]

    def predict(self, sequences):
        self.calls.append("predict")
        return [self.logprobs(one.prompt.tolist(), one.response.tolist()) for one in sequences]

    def offload(self, keep_weights=False):
        self.calls.append("offload optimizer" if keep_weights else "offload")

    def reload(self):
        self.calls.append("reload")

    def gaps(self, completion, prompt=LONG_PROMPT):
        return (self.logprobs(prompt, completion.tokens.tolist()) - torch.tensor(completion.logprobs)).abs()

    def worst_gap(self, engine, groups=2):
        """Between the engine and this model, on a prompt that a stale prefix cache would hold."""
        requests = [request(group, temperature=self.temperature, seed=10 * group) for group in range(groups)]
        completions = generate(engine, *requests, count=2)
        assert len(completions) == 2 * groups
        return max(self.gaps(completion).max().item() for completion in completions)


@contextlib.contextmanager
def real_server(model, log, *flags, port=None):
    """Started as a user would, with vLLM's defaults wherever `flags` are silent."""
    program = str(find_program(PROGRAM))
    command = [program, "serve", str(model), "--dtype=float32", "--enforce-eager", "--skip-tokenizer-init"]
    environment = serve_environment(program, [], shared=False) | {"OMP_NUM_THREADS": "1"}
    server = ServerProcess([*command, *SMALL, *flags], environment, log, port or free_ports(1)[0])
    try:
        began = time.monotonic()
        while still_starting([server], began, 600):
            time.sleep(0.25)
        # The first sample compiles kernels, which would outlast the short timeouts of the fault tests.
        warm_up = {"prompt": [2, 3], "n": 2, "logprobs": 0, "return_tokens_as_token_ids": True}
        httpx.post(f"{server.url}/v1/completions", json=warm_up, trust_env=False, timeout=600).raise_for_status()
        yield server
    finally:
        server.stop()


def ask(url, key=None, method="GET"):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.request(method, url, headers=headers, trust_env=False, verify=False, timeout=60)


def is_asleep(url, key):
    return ask(f"{url}/is_sleeping", key).json()["is_sleeping"]


def requests_running(url, key=None):
    lines = ask(f"{url}/metrics", key).raise_for_status().text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("vllm:num_requests_running{"))


def forget_weights(url, model):
    """Leaves a server as a restart would, without the wait."""
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        client.post("/pause").raise_for_status()
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(model)}}
        client.post("/collective_rpc", json=reload).raise_for_status()
        client.post("/update_weight_version", json={"new_version": "default"}).raise_for_status()
        client.post("/resume").raise_for_status()


class Proxy(ThreadingHTTPServer):
    """Stands before a real server. `fault(path, body)` may return a status to send, or "cut" to hang up."""

    request_queue_size = 128

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.url = f"http://127.0.0.1:{self.server_port}"
        fresh = httpx.Limits(max_keepalive_connections=0)  # the server may be closing an idle connection
        self.client = httpx.Client(base_url=target, trust_env=False, timeout=None, limits=fresh)
        self.fault = lambda path, body: None
        self.seen = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # the engine hangs up on a server that it drops

    @property
    def prompts(self):
        return [body for path, body in self.seen if path == "/v1/completions"]


class _Forward(BaseHTTPRequestHandler):
    def do_GET(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(content or "null")
        self.server.seen.append((self.path, body))
        fault = self.server.fault(self.path, body)
        if fault == "cut":
            return
        if fault:
            reply = httpx.Response(fault, text="injected fault")
        else:
            headers = {"Content-Type": "application/json"}
            reply = self.server.client.request(self.command, self.path, content=content, headers=headers)
        self.send_response(reply.status_code)
        self.send_header("Content-Length", str(len(reply.content)))
        self.end_headers()
        self.wfile.write(reply.content)

    do_POST = do_GET

    def log_message(self, *arguments):
        pass
