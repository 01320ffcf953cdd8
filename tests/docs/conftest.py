"""A reader's working directory, and the servers that the manual's placeholders stand for."""

import contextlib
import json
import os
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rlhf.config import files
from rlhf.config.registry import ALGORITHMS
from tests.support.manual import MODEL, PAGES, SIZES, blocks, file_name
from tests.support.runs import PROGRAMS, write_rows

SUMS = [{"prompt": f"w{n} w5", "question": f"What is {n} + 5?", "answer": str(n + 5)} for n in range(6, 14)]


@pytest.fixture(scope="session")
def shipped(tmp_path_factory):
    """The shipped recipes with less work. The quick start keeps its steps, as the manual names its checkpoint."""
    folder = shutil.copytree(files.SHIPPED, tmp_path_factory.mktemp("recipes") / "configs")
    for path in folder.glob("*/*.jsonl"):
        path.write_text("".join(path.read_text().splitlines(keepends=True)[: 4 if path.stem == "eval" else 12]))
    for path in (folder / "base.yaml", folder / "inquiry.yaml"):
        path.write_text(re.sub(r"\b(steps|prompts_per_step): \d+", r"\1: 2", path.read_text()))
    return folder


@pytest.fixture
def desk(tiny, shipped, tmp_path, monkeypatch):
    """A working directory with the files that the manual shows, and a tiny model under the manual's model name."""
    shutil.copytree(tiny(**SIZES), tmp_path / MODEL)
    for text in (text for page in PAGES for text in blocks(page, "python", "yaml")):
        if name := file_name(text):
            (tmp_path / name).write_text(text)
    (tmp_path / "capitals.csv").write_text(blocks(PAGES[0], "csv")[0])
    write_rows(tmp_path / "train.jsonl", SUMS)
    (tmp_path / "recipe.yaml").write_text(
        "extends: quickstart\noutput_dir: runs/recipe\ntrain: {steps: 2}\ndata: {eval: train.jsonl}\n"
    )
    monkeypatch.setattr(files, "SHIPPED", shipped)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
    monkeypatch.setenv("PATH", os.pathsep.join([str(PROGRAMS), *os.get_exec_path()]))
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    ALGORITHMS.pop("best_of_group", None)  # examples/ registers the same name


class ChatApi(BaseHTTPRequestHandler):
    """A mock chat API whose fixed answer suits both a judge and a policy."""

    def do_GET(self):
        self.reply({"data": [{"id": "NAME"}]})

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        choice = {"index": 0, "message": {"role": "assistant", "content": "Score: 10"}, "finish_reason": "stop"}
        self.reply({"choices": [choice], "usage": {"completion_tokens": 3}})

    def reply(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def chat_api():
    with ThreadingHTTPServer(("127.0.0.1", 0), ChatApi) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


@pytest.fixture
def stack():
    with contextlib.ExitStack() as servers:
        yield servers
