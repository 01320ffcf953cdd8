"""A response gains nothing by breaking off its episode or its scoring, and an outage is no score."""

import json
import random
import threading
import time
from http.server import BaseHTTPRequestHandler
from itertools import groupby, product
from statistics import fmean

import httpx
import pytest

import rlhf
from tests.support.commands import run_command
from tests.support.models import WORDS, update_error
from tests.support.runs import live_settings, merge, read_rows, write_recipe
from tests.support.servers import MockServer

pytestmark = pytest.mark.integration

CALL = '<tool_call>{"name":"work","arguments":{}}</tool_call>'
FEW_WORDS = [*WORDS[:8], CALL]  # so that a turn often ends, and often calls


@pytest.fixture
def run(tiny, tmp_path):
    """Trains a step, and returns the groups of its log. The settings, console and metrics are left as attributes."""

    def train(environment=None, status=0, **sections):
        rollout = {"samples_per_prompt": 8, "max_new_tokens": 8, "environment": environment}
        defaults = {"rewards": [], "rollout": rollout, "train": {"steps": 1}, "optimizer": {"name": "sgd"}}
        train.settings = live_settings(tiny(words=FEW_WORDS), tmp_path, **merge(defaults, sections))
        ended, train.output = run_command("train", write_recipe(tmp_path / "recipe.yaml", train.settings))
        assert ended == status, train.output
        train.metrics = read_rows(tmp_path / "run/metrics.jsonl")
        rows = read_rows(tmp_path / "run/rollouts.jsonl")
        return [list(group) for _, group in groupby(rows, lambda row: row["group"])]

    return train


def named(name):
    return f"{__name__}:{name}"


def is_cut(row):
    return row["finish_reason"] == "length"


def rows_of(groups):
    return [row for group in groups for row in group]


class Strict:
    def reset(self, prompt):
        self.turns = 0

    def step(self, message):
        return rlhf.Reply(done=True, reward=-1.0)


class Generous(Strict):
    def step(self, message):
        return rlhf.Reply(done=True, reward=1.0)


class Toll(Strict):
    """Each of three turns costs 1."""

    def step(self, message):
        self.turns += 1
        return rlhf.Reply("w5", done=self.turns == 3, reward=-1.0)


class Stallable(Strict):
    """Only an answer ends it, and every answer is wrong."""

    def step(self, message):
        return rlhf.Reply(done=True, reward=-1.0) if "w5" in message else rlhf.Reply("w6")


class Survival(Strict):
    def step(self, message):
        return rlhf.Reply(done=True, reward=-1.0) if "w5" in message else rlhf.Reply("w6", reward=1.0)


class Fined:
    """A class for TRL."""

    def reset(self, **row):
        self.fines = 0

    async def work(self) -> str:
        """Costs 1."""
        self.fines += 1
        return "w5"

    def get_reward(self):
        return -self.fines


def strict_agent(prompt, base_url):
    for _ in range(2):
        request = {"messages": [{"role": "user", "content": prompt.content}]}
        reply = httpx.post(f"{base_url}/chat/completions", json=request, verify=False, timeout=60)
        if not reply.json()["usage"]["completion_tokens"]:
            raise ValueError("no answer")
    return -1.0


@pytest.mark.parametrize("group_size", [1, 8])
def test_a_cut_turn_is_penalized_like_any_other(run, group_size):
    sizes = {"samples_per_prompt": group_size, "prompts_per_step": 10, "max_new_tokens": 4}
    rows = rows_of(run({"factory": named("Strict")}, rollout=sizes, algorithm={"name": "reinforce_plus_plus"}))
    assert any(map(is_cut, rows)) and {row["reward"] for row in rows} == {-1}


def test_a_cut_turn_is_penalized_by_an_openenv_server_that_never_sees_its_text(run):
    from tests.support.openenv_servers import KINDS, Heard, Say, Toy, serving

    heard = []

    class Fault(Toy):
        def reset(self, seed=None):
            return Heard(text="w5")

        def step(self, action):
            heard.append(action.message)
            return Heard(text="", done=True, reward=-1)

    KINDS[Fault] = Say, Heard
    with serving(Fault, 8) as served:
        rows = rows_of(run({"openenv": served.url}, rollout={"prompts_per_step": 1, "max_new_tokens": 4}))
    assert {row["reward"] for row in rows} == {-1} and heard.count("") >= sum(map(is_cut, rows)) > 0


def test_a_cut_turn_earns_nothing(run):
    rows = rows_of(run({"factory": named("Generous")}))
    assert {(is_cut(row), row["reward"]) for row in rows} == {(True, 0), (False, 1)}


@pytest.mark.parametrize(
    ("environment", "budget"),
    [
        ({"factory": named("Toll")}, 16),
        ({"factory": named("Stallable"), "max_turns": 1}, 100),
        ({"factory": named("Fined")}, 20),
        ({"agent": named("strict_agent")}, 12),
    ],
)
def test_no_truncated_episode_does_better_than_one_that_ended(run, environment, budget):
    compared = 0
    for group in run(environment, rollout={"max_new_tokens": budget}):
        for cut in filter(is_cut, group):
            ended = [row["reward"] for row in group if not is_cut(row)]
            compared += min(ended, default=0) < 0
            assert cut["reward"] <= min(ended, default=0)
    assert compared


def test_lasting_until_the_last_turn_still_pays(run):
    groups = run({"factory": named("Survival"), "max_turns": 2}, rollout={"max_new_tokens": 200})
    assert any(map(is_cut, rows_of(groups)))
    assert all(row["reward"] >= 1 if is_cut(row) else row["reward"] <= 0 for row in rows_of(groups))


class Fragile(Strict):
    """Fails on `w5`, as the row's answer says, and otherwise costs 2 or 3."""

    def reset(self, prompt):
        self.error = [KeyError("w5"), SystemExit(3), ConnectionRefusedError(), rlhf.RunError("down")][
            int(prompt.reference) % 4
        ]

    def step(self, message):
        if "w5" in message:
            raise self.error
        return rlhf.Reply(done=True, reward=-2.0 - ("w6" in message))


class Scheduled:
    """Each row has its own seeded rewards, one for each turn. It raises on `w5`, and on an empty turn in some rows."""

    def reset(self, prompt, seed):
        rng = random.Random(seed)
        self.rewards = rng.choices([-2.0, -0.5, 0.0, 0.5, 1.0], k=rng.randint(1, 3))
        self.needs_text = rng.random() < 0.5

    def step(self, message):
        if "w5" in message or (self.needs_text and not message):
            raise ValueError("no such move")
        return rlhf.Reply("w6", reward=self.rewards.pop(0), done=not self.rewards)


@pytest.mark.parametrize("seed", range(3))
def test_neither_a_failure_nor_a_truncation_raises_a_responses_rank(run, seed):
    environment = {"factory": named("Scheduled"), "max_turns": 2 + seed % 2}
    groups = run(environment, seed=seed, rollout={"prompts_per_step": 12, "max_new_tokens": 8 + 4 * seed})
    failures = cuts = 0
    for group in groups:
        sound = [row for row in group if not row.get("failure")]
        for row, other in product(group, sound):
            if row.get("failure"):
                failures += 1
                assert row["reward"] <= min(other["reward"], 0)
            elif is_cut(row) and not is_cut(other):  # it played the start of the same schedule
                cuts += 1
                assert row["reward"] <= other["reward"]
    assert failures and cuts


def test_a_crash_ranks_last_an_outage_is_unscored_and_the_log_replays(run, tiny, tmp_path):
    groups = run({"factory": named("Fragile")}, data={"shuffle": False}, rollout={"max_new_tokens": 5})
    for index, group in enumerate(groups):
        failed = [row for row in group if "w5" in row.get("response", "") and not is_cut(row)]
        worst = min(row["reward"] for row in group if row not in failed)
        assert all(
            (row["reward"], row["failure"]) == [(worst, "response"), (None, "outage")][index // 2] for row in failed
        )
    assert {row.get("failure") for row in rows_of(groups)} == {None, "response", "outage"}
    assert run.metrics[0]["num_response_failures"] == sum(row.get("failure") == "response" for row in rows_of(groups))

    rollout = {"engine": "replay", "replay_path": str(tmp_path / "run/rollouts.jsonl"), "environment": None}
    replay = merge(run.settings, {"output_dir": str(tmp_path / "replay"), "rollout": rollout})
    del replay["data"]
    rlhf.train(rlhf.load_recipe(replay))
    assert update_error(tiny(words=FEW_WORDS), tmp_path / "run/model", tmp_path / "replay/model") < 1e-4


@pytest.fixture
def service():
    """A reward service that reports `on_w5` for a response with that word, and otherwise gives `reward`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer({"verifiers": ["judge", "math"]})

        def do_POST(self):
            items = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["items"]
            server.prompts += [item["prompt"] for item in items]
            fine = {"reward": server.reward, "status": "ok"}
            self.answer({"results": [server.on_w5 if "w5" in item["response"] else fine for item in items]})

        def answer(self, body):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with MockServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.prompts = f"http://127.0.0.1:{server.server_port}", []
        server.reward, server.on_w5 = 1.0, {"reward": 0.0, "status": "ok"}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("reward", "weight", "on_w5", "expected"),
    [
        (-1.0, 1, {"reward": 0.0, "status": "timeout"}, -1),
        (1.0, -2, {"reward": 0.0, "status": "timeout"}, -2),
        (1.0, 1, {"reward": None, "status": "error", "caused_by_response": True}, 0),
        (-1.0, 1, {"reward": None, "status": "error"}, None),
    ],
)
def test_a_response_gains_nothing_by_breaking_its_verifier(run, service, reward, weight, on_w5, expected):
    service.reward, service.on_w5 = reward, on_w5
    rewards = [{"verifier": "judge", "name": "reward", "url": service.url, "weight": weight}]
    rows = rows_of(run(rewards=rewards, rollout={"max_new_tokens": 3}))
    assert all(row["details"]["reward"].startswith(on_w5["status"]) for row in rows if "w5" in row["response"])
    assert {row["reward"] for row in rows if "w5" in row["response"]} == {expected}
    assert {row["reward"] for row in rows if "w5" not in row["response"]} == {reward * weight}


@pytest.mark.parametrize("verifier", ["judge", "math"])
def test_a_judge_sees_the_system_prompt_and_math_does_not(run, service, verifier):
    run(rewards=[{"verifier": verifier, "url": service.url}], data={"system_prompt": "w7"})
    has_it = {prompt[0] == {"role": "system", "content": "w7"} for prompt in service.prompts}
    assert has_it == {verifier == "judge"}


class MostlyBroken(Strict):
    def step(self, message):
        if message.split()[:1] != ["w5"]:
            raise OSError("cannot reach https://ann:hunter2@db.invalid/rows")
        return rlhf.Reply(done=True, reward=1.0)


def test_episodes_that_keep_failing_stop_the_run_with_its_steps_saved(run, tmp_path):
    sections = {"train": {"steps": 9}, "rollout": {"max_new_tokens": 60, "temperature": 5}}
    run({"factory": named("MostlyBroken")}, status=1, **sections)
    assert "failed on most samples" in run.output and "OSError: cannot reach" in run.output
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000002"]
    assert "hunter2" not in run.output + (tmp_path / "run/rollouts.jsonl").read_text()


def right(completions, **_):
    return [float("w5" in text) for text in completions]


def tidy(completions, **_):
    return [0.1] * len(completions)


def always(completions, **_):
    return [1.0] * len(completions)


def right_or_tidy(completions, **_):
    return [1.0 if "w5" in text else 0.1 for text in completions]


@pytest.mark.parametrize(
    "rewards",
    [
        {"tidy": {}, "right": {}},
        {"always": {"weight": 0.1}, "right": {"weight": 0.5}},
        {"always": {"name": "format_reward"}, "right": {}},
        {"right_or_tidy": {}},
    ],
)
def test_a_bonus_makes_no_wrong_answer_right(run, rewards):
    rows = rows_of(run(rewards=[{"function": named(name), **keys} for name, keys in rewards.items()]))
    expected = ["w5" in row["response"] for row in rows]
    assert [row["correct"] for row in rows] == expected and 0 < fmean(expected) < 1
    assert run.metrics[0]["accuracy"] == pytest.approx(fmean(expected))


class Costly(Strict):
    """The first turn costs more than the second wins."""

    def step(self, message):
        self.turns += 1
        return rlhf.Reply("w5", done=self.turns == 2, reward=1.0 if self.turns == 2 else -2.0)


def test_the_cost_of_earlier_turns_makes_no_win_wrong(run):
    rows = rows_of(run({"factory": named("Costly")}, rollout={"max_new_tokens": 40}))
    assert {(row["reward"], row["correct"]) for row in rows if not is_cut(row)} == {(-1.0, True)}


@pytest.mark.parametrize(("algorithm", "mark"), [({}, "flat"), ({"kl_coef": 0.1}, None), ({"name": "ppo"}, None)])
def test_the_log_says_that_a_flat_group_was_not_trained_on(run, algorithm, mark):
    groups = run(rewards=[{"function": named("always")}], algorithm=algorithm)
    assert {row.get("not_trained") for row in rows_of(groups)} == {mark}


TOOLS = """
import asyncio, multiprocessing, subprocess, sys, threading, time

def square(number):
    return number * number

{kind} work() -> str:
    '''Works.'''
    {body}
"""


@pytest.fixture
def replies(run, tmp_path):
    def of_tool(body, kind="def", timeout=60):
        (tmp_path / "tools.py").write_text(TOOLS.format(kind=kind, body=body))
        environment = {"tools": [f"{tmp_path}/tools.py:work"], "timeout": timeout, "max_turns": 2}
        rewards = [{"function": "tests.support.rewards:counts_calls"}]
        rows = rows_of(run(environment, rewards=rewards, rollout={"prompts_per_step": 2}))
        return {message["content"] for row in rows for message in row["messages"] if message["role"] == "tool"}

    return of_tool


@pytest.mark.parametrize(
    ("body", "reply"),
    [
        ("with multiprocessing.Pool(1) as pool: return pool.map(square, [3])", "[9]"),
        ("return subprocess.run(['echo', '-n', 'w5'], capture_output=True, text=True).stdout", "w5"),
        ("return asyncio.run(asyncio.sleep(0, 'w5'))", "w5"),
        ("sys.exit(3)", "Error: RuntimeError: it exited with 3"),
        ("raise OSError('no https://ann:hunter2@db.invalid')", "Error: OSError: no https://***@db.invalid"),
        ("return {'rows': (None, 1.5)}", '{"rows": [null, 1.5]}'),
    ],
)
def test_a_tool_may_do_what_code_does_elsewhere_and_its_errors_hold_no_password(replies, body, reply):
    assert replies(body) == {reply}


def other_threads_compute():
    before = time.process_time()
    time.sleep(0.3)
    return time.process_time() - before > 0.1


@pytest.mark.parametrize(
    ("kind", "body"), [("def", "while True: pass"), ("async def", "await asyncio.sleep(0)\n    while True: pass")]
)
def test_an_endless_call_is_stopped(run, replies, kind, body):
    assert all("TimeoutError" in reply for reply in replies(body, kind, timeout=0.3))
    assert not other_threads_compute()


def test_a_call_that_cannot_be_stopped_is_said_to_be_still_running(run, replies, caplog):
    replies("time.sleep(30)", timeout=0.2)
    assert "work ran out of time and is still running" in run.output + caplog.text
