"""A held-out result belongs to the model, rows and settings that made it, and a later one does not destroy it."""

import json
import threading
from http.server import BaseHTTPRequestHandler

import pytest

import rlhf
from tests.support.commands import run_command
from tests.support.offline import make_pairs, offline_settings
from tests.support.runs import live_settings, read_rows, write_recipe, write_rows
from tests.support.servers import MockServer

pytestmark = pytest.mark.integration

REWARD = """
def by_row(completions, pay, **_):
    return [float(value) + {extra} for value in pay]
"""


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name[0] != "."}


def held_out(path, *pays):
    return write_rows(path, [{"prompt": f"w{5 + row}", "pay": pay} for row, pay in enumerate(pays)])


@pytest.fixture
def train(tiny, tmp_path):
    (tmp_path / "pay.py").write_text(REWARD.format(extra=0))
    settings = live_settings(
        tiny(),
        tmp_path,
        data={
            "train": held_out(tmp_path / "train.jsonl", 0, 1, 0, 1),
            "eval": held_out(tmp_path / "eval.jsonl", 1, 0, 0, 0),
        },
        rewards=[{"function": f"{tmp_path}/pay.py:by_row"}],
        train={"keep_best": True, "keep_checkpoints": 1},
        eval={"samples_per_prompt": 1},
    )

    def run(steps, *overrides):
        recipe = write_recipe(tmp_path / "recipe.yaml", settings)
        status, text = run_command("train", recipe, f"train.steps={steps}", *overrides)
        assert status == 0, text
        return text

    return run


def edit_the_reward(folder):
    (folder / "pay.py").write_text(REWARD.format(extra=1.0))
    return []


CHANGES = {
    "rows": lambda folder: [f"data.eval={held_out(folder / 'eval.jsonl', 1, 1, 1, 1)}"],
    "budget": lambda folder: ["eval.max_new_tokens=3"],
    "temperature": lambda folder: ["eval.temperature=0.2"],
    "weight": lambda folder: [f"rewards=[{{function: '{folder}/pay.py:by_row', weight: 2}}]"],
    "code": edit_the_reward,
}


@pytest.mark.parametrize("change", CHANGES)
def test_another_measure_at_a_resume_is_not_compared_and_best_stays(train, tmp_path, change):
    run = tmp_path / "run"
    assert "25.0% before, 25.0% after" in train(1)
    best = files_in(run / "best")
    text = train(2, *CHANGES[change](tmp_path))
    assert " before, " not in text and "not compared" in text
    assert files_in(run / "best") == best and (run / "checkpoints/step-000001").exists()
    assert json.loads((run / "best-2/best.json").read_text())["step"] == 2
    start, first, second = (row["fingerprint"] for row in read_rows(run / "eval.jsonl"))
    assert start == first != second


def test_a_moved_file_is_the_same_measure(train, tmp_path):
    train(1)
    text = train(2, f"data.eval={(tmp_path / 'eval.jsonl').rename(tmp_path / 'moved.jsonl')}", "eval.every=1")
    assert "25.0% before, 25.0% after" in text and "The best step is 1" in text
    assert not (tmp_path / "run/best-2").exists()


def test_other_rows_at_the_resume_of_sft(tiny, tmp_path, capsys):
    for steps in (1, 2):
        settings = offline_settings(tiny(), tmp_path, "sft", train={"steps": steps, "keep_best": True})
        rows = [{"messages": row["prompt"] + row["chosen"]} for row in make_pairs(2, seed=steps)]
        capsys.readouterr()
        run = rlhf.train(settings, eval_data=rows)
    assert " before, " not in capsys.readouterr().out
    assert [json.loads((run / name / "best.json").read_text())["step"] for name in ("best", "best-2")] == [1, 2]


def test_crashing_in_place_of_a_penalty_is_no_gain(tiny, tmp_path):
    def reward(completions, pay, trainer_state, **_):
        crashes = trainer_state.global_step == 2
        return [None if value < 0 and crashes else value for value in pay]

    rows = [{"prompt": "w5", "pay": pay} for pay in [-5.0] + [0.3] * 19]
    keys = {"rewards": [], "train": {"steps": 2, "keep_best": True}, "eval": {"every": 1, "samples_per_prompt": 0}}
    run = rlhf.train(live_settings(tiny(), tmp_path, **keys), [reward], data=rows[1:5], eval_data=rows)
    last = read_rows(run / "eval.jsonl")[-1]["sets"]["eval"]["greedy"]
    assert (last["unscored"], last["reward"]) == (1, pytest.approx((19 * 0.3 - 5) / 20))
    assert json.loads((run / "best/best.json").read_text())["step"] == 1


@pytest.mark.parametrize("place", ["", "rlhf-eval"])
def test_a_second_evaluation_keeps_the_first(tiny, train, tmp_path, place):
    run = tmp_path / "run"
    if place:
        train(1)
    settings = live_settings(tiny(), tmp_path, data={"eval": str(tmp_path / "eval.jsonl")})
    recipe, kept = write_recipe(tmp_path / "scoring.yaml", settings), []
    for override in ("seed=0", f"model.name={tiny(seed=1)}", "eval.max_new_tokens=2"):
        assert run_command("eval", recipe, override)[0] == 0
        kept.append(files_in(run / place))
    assert [files_in(run / "earlier" / name) for name in "12"] == kept[:2] and "eval_samples.jsonl" in kept[0]
    assert kept[0] != kept[1] != kept[2] and (run / "eval.json").read_bytes() == kept[2]["eval.json"]
    status, text = run_command("compare", run / "earlier/1", run / "earlier/2")
    assert status == 0 and str(tiny()) in text and str(tiny(seed=1)) in text


class Vllm(BaseHTTPRequestHandler):
    """Answers w7 w8 to everything."""

    def do_GET(self):
        models = {"data": [{"id": self.server.model, "max_model_len": 64}]}
        self.send({"/v1/models": models, "/weight_info": {"weight_version": "default"}}.get(self.path, {}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if isinstance(body["prompt"], str):
            self.send({"choices": [{"prompt_token_ids": self.server.text_tokens}]})
            return
        choice = {
            "finish_reason": "length",
            "token_ids": [7, 8][: body["max_tokens"]],
            "logprobs": {"token_logprobs": [-1.0, -1.0][: body["max_tokens"]]},
            "weight_versions": [{"version": self.server.version}],
        }
        self.send({"choices": [choice | {"index": index} for index in range(body["n"])]})

    def send(self, reply):
        content = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def served(tiny, tmp_path):
    """Runs `rlhf eval` on a stand-in server for each of `models`."""
    servers = []

    def evaluate(*models, version="default", text_tokens=None, prompts=("w5",)):
        for model in models:
            servers.append(server := MockServer(("127.0.0.1", 0), Vllm))
            server.model, server.version, server.text_tokens = model, version, text_tokens
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        urls = [f"http://127.0.0.1:{server.server_port}" for server in servers]
        data = {"eval": write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt} for prompt in prompts])}
        settings = live_settings(tiny(), tmp_path, data=data, rollout={"urls": urls, "max_new_tokens": 2})
        return run_command("eval", write_recipe(tmp_path / "recipe.yaml", settings), "rollout.engine=vllm")

    yield evaluate
    for server in servers:
        server.shutdown()
        server.server_close()


def test_a_servers_result_is_filed_under_what_it_holds(served, tiny, tmp_path):
    status, text = served("acme/theirs", prompts=["w7", "w7 " * 100])
    record = json.loads((tmp_path / "run/eval.json").read_text())
    assert status == 0 and (record["model"], record["tokenizer"]) == ("acme/theirs", str(tiny()))
    assert "acme/theirs" in run_command("compare", tmp_path / "run", tmp_path / "run")[1]
    figures = record["sets"]["eval"]["greedy"]  # the second prompt fills the server's context
    assert (figures["reward"], figures["failed"]) == (0.5, 1) and "1 of 2 responses failed" in text


@pytest.mark.parametrize(
    ("models", "keys", "status", "words"),
    [
        (["one", "another"], {}, 2, "different models"),
        (["one"], {"version": "step-2"}, 1, "changed during the evaluation"),
        (["one"], {"text_tokens": [9, 9]}, 2, "another tokenizer"),
    ],
)
def test_no_figure_mixes_models(served, tmp_path, models, keys, status, words):
    found, text = served(*models, **keys)
    assert found == status and words in text and not (tmp_path / "run/eval.json").exists()
