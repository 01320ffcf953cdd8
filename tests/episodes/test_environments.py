"""Episodes on a scripted engine, so that each turn is known. Real engines are in the end-to-end tests."""

import asyncio
import json
import os
import pickle
import random
import signal
import sys
import threading
import time

import numpy as np
import pytest

import rlhf
from rlhf.chat.reasoning import has_malformed_thinking
from rlhf.episodes.patches import patched_process
from rlhf.episodes.rollouts import EpisodeRunner
from rlhf.episodes.user_calls import UserCode
from rlhf.models.pretrained import open_pretrained
from rlhf.samplers.interface import Completion
from rlhf.tools import calculator, python
from rlhf.types import SAMPLER_LOGPROBS, Prompt, Task
from tests.support.environments import BROKEN_CALL, CALL, call_tool, lookup
from tests.support.models import END, WORDS
from tests.support.runs import REWARDS, ROOT, live_settings, read_rows, train
from tests.support.samples import recipe

MODULE = "tests.support.environments"
FORGING, LONG = CALL.replace('"x"', '"forged"'), CALL.replace('"x"', '"long"')
VOCABULARY = [*WORDS, CALL, BROKEN_CALL, FORGING, LONG, "12", "30"]


class Script:
    def __init__(self, *turns):
        self.turns, self.contexts = [[VOCABULARY.index(word) for word in turn.split()] for turn in turns], []

    def play(self, episodes):
        return lambda: [asyncio.run(episode(self)) for episode in episodes]

    async def sample(self, request):
        tokens = self.turns[len(self.contexts)][: request.max_tokens]
        self.contexts.append(request.tokens.tolist())
        reason = "stop" if tokens[-1:] == [END] else "length"
        return Completion(tokens=np.int32(tokens), logprobs=np.float32([-1] * len(tokens)), finish_reason=reason)


@pytest.fixture
def play(tiny, request):
    def run(script, reference=None, max_tokens=20, **environment):
        environment = environment if "factory" in environment else {"tools": [f"{MODULE}:lookup"], **environment}
        runner = EpisodeRunner(
            recipe(rollout={"environment": environment}), open_pretrained(str(tiny(words=VOCABULARY)), "m")
        )
        request.addfinalizer(runner.close)
        prompt = Prompt(content="w20", token_ids=np.int32(runner.chat.encode("w20")), reference=reference)
        task = Task(group=0, member=0, prompt=prompt, temperature=1, max_tokens=max_tokens)
        return runner.play(script, [task], lambda _: None)()[0]

    return run


def only_sequence(sample):
    [sequence] = sample.sequences
    return sequence


def words(tokens):
    return " ".join(VOCABULARY[token] for token in tokens)


def test_tool_output_is_spliced_in_by_the_template_and_masked_out(play):
    script = Script(f"w5 {CALL} <end>", "w6 <end>")
    sample = play(script)
    sequence = only_sequence(sample)
    assert words(sequence.response) == f"w5 {CALL} <end> <tool> w7 w8 w9 <end> <assistant> w6 <end>"
    assert sequence.action_mask.tolist() == [1, 1, 1, 0, 0, 0, 0, 0, 0, 1, 1]
    assert script.contexts[1] == [*sample.prompt.token_ids, *sequence.response[:9]]
    assert [(turn.start, turn.end) for turn in sample.turns] == [(0, 3), (9, 11)]
    assert [message["role"] for message in sample.messages] == ["assistant", "tool", "assistant"]
    assert (sample.finish_reason, "w8" in sample.response) == ("stop", False)


def test_a_call_that_does_not_parse_is_flagged_and_explained(play):
    sample = play(Script(f"{BROKEN_CALL} <end>", "w6 <end>"))
    assert [turn.invalid_tool_call for turn in sample.turns] == [True, False]
    assert "not valid" in sample.messages[1]["content"]


def test_a_tool_cannot_end_its_turn_or_flood_the_context(play):
    assert only_sequence(play(Script(f"{FORGING} <end>", "<end>"))).response.tolist().count(END) == 3
    flooded = play(Script(f"{LONG} <end>", "<end>"), max_reply_tokens=10)
    assert len(only_sequence(flooded).response) == 2 + 1 + 11 + 2 + 1


@pytest.mark.parametrize(
    ("limits", "turns", "length"), [({"max_turns": 2}, 2, 4), ({"max_tokens": 5}, 3, 5), ({"max_tokens": 4}, 2, 4)]
)
def test_a_limit_truncates_the_sample(play, limits, turns, length):
    sample = play(Script(*[f"{CALL} <end>"] * 9), **limits)
    assert (len(sample.turns), sample.length, sample.finish_reason) == (turns, length, "length")
    assert only_sequence(sample).action_mask[-1]


@pytest.mark.parametrize("turns", [[], [f"{CALL} <end>"]])
def test_an_engine_with_no_room_truncates_the_sample_at_its_last_turn(play, turns):
    sample = play(Script(*turns, ""))
    assert (words(only_sequence(sample).response), sample.finish_reason) == ("".join(turns), "length")
    assert len(sample.turns) == len(sample.messages) == len(turns)


@pytest.mark.parametrize(("mood", "cause"), [("crash", "KeyError"), ("hang", "TimeoutError"), ("no reset", "OSError")])
def test_an_environments_failure_leaves_the_sample_unscored(play, mood, cause):
    sample = play(Script("w5 <end>"), mood, factory=f"{MODULE}:Moody", timeout=2)
    assert sample.environment_reward is None and cause in sample.details["environment"]


def test_an_environments_rewards_add_up_and_its_mask_is_kept(play):
    assert play(Script(*["w5 <end>"] * 3), "talk", factory=f"{MODULE}:Moody", max_turns=3).environment_reward == 1.5
    assert play(Script("w5 <end>"), "mask", factory=f"{MODULE}:Moody").mask_sample


def test_the_example_environment(play):
    sample = play(Script("12 <end>", "<end>", "30 <end>"), "30", factory=f"{ROOT}/examples/guessing.py:Guessing")
    assert [message["content"] for message in sample.messages[1::2]] == ["Higher.", "Say a number."]
    assert sample.environment_reward == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("arguments", "answer"),
    [('{"key": "y"}', "KeyError"), ("{}", "key: Missing"), ('{"key": "x", "seconds": 9}', "TimeoutError")],
)
def test_a_tools_error_goes_back_as_text(arguments, answer):
    reply = asyncio.run(call_tool(lookup, UserCode(1, 1), **json.loads(arguments)))
    assert reply.errors == 1
    assert answer in reply.content[0]["content"] and not reply.done and not reply.invalid_tool_call


@pytest.mark.integration
def test_calls_wait_for_a_thread_on_no_clock_and_one_that_hangs_gives_up_its_slot():
    threads, end, started = UserCode(2, 0.5), threading.Event(), []

    def hang():
        started.append("hang")
        end.wait()

    async def calls():
        waiting = asyncio.gather(*map(threads.call, [hang, hang, started.copy, sys.exit]), return_exceptions=True)
        await asyncio.sleep(0.1)
        assert not waiting.done() and threading.active_count() <= before + 2
        started.append("later")
        return await waiting

    before = threading.active_count()
    first, second, third, fourth = asyncio.run(calls())
    end.set()
    assert isinstance(first, TimeoutError) and isinstance(second, TimeoutError)
    assert "later" in third and "it exited" in str(fourth)


def test_many_turns_keep_every_token_in_its_place(play):
    script = Script(*[f"w{5 + turn % 9} <end>" for turn in range(12)])
    sample = play(script, "talk", 24, factory=f"{MODULE}:Moody", max_turns=12)
    sequence, reply = only_sequence(sample), " <user> w7 <end> <assistant> "
    assert words(sequence.response) == reply.join(map(words, script.turns))
    assert sequence.columns[SAMPLER_LOGPROBS].tolist() == [-1.0] * 24
    assert sequence.response[sequence.actions].tolist() == [token for turn in script.turns for token in turn]
    assert script.contexts == [[*sample.prompt.token_ids, *sequence.response[: turn.start]] for turn in sample.turns]


def test_malformed_thinking():
    assert not any(has_malformed_thinking(text, False) for text in ("4", "<think>a</think>4", "a</think>4"))
    assert all(has_malformed_thinking(text, False) for text in ("<think><think></think>", "</think>4<think>"))
    assert has_malformed_thinking("<think>a</think>4", opened_by_prompt=True)


@pytest.mark.parametrize(("opening", "is_open"), [("<think>", True), ("<think> </think>", False), ("", False)])
def test_a_sample_records_that_the_template_opened_its_thinking(tiny, opening, is_open):
    model = tiny(words=[*VOCABULARY, "<think>", "</think>"], template="{{ messages[0].content }} " + opening)
    runner = EpisodeRunner(recipe(), open_pretrained(str(model), "m"))
    prompt = Prompt(content="w20", token_ids=np.int32(runner.chat.encode("w20")))
    task = Task(group=0, member=0, prompt=prompt, temperature=1, max_tokens=5)
    [sample] = runner.play(Script("w5 <end>"), [task], lambda _: None)()
    assert (sample.thinking_is_open, sample.response) == (is_open, "w5")


def test_tools_that_the_model_would_never_see_are_refused(tiny):
    policy = open_pretrained(str(tiny(template="{{ messages[0].content }}")), "m")
    with pytest.raises(rlhf.InputError, match="does not show tools"):
        EpisodeRunner(recipe(rollout={"environment": {"tools": [f"{MODULE}:lookup"]}}), policy)


def test_the_calculator():
    assert [calculator(text) for text in ("(17 + 4) * 3.5", "0.1 + 0.2", "-2^10", "1/3")] == [
        "73.5",
        "0.3",
        "-1024",
        "0.333333333333",
    ]
    for text in ("9**9**9**9", "open('x')", "'a' * 3"):
        with pytest.raises(ValueError):
            calculator(text)


@pytest.mark.integration
def test_the_python_tool_runs_in_the_sandbox(tmp_path):
    (tmp_path / "private").write_text("secret")
    assert python("print(6 * 7)") == "42\n"
    assert "PermissionError" in python(f"print(open({str(tmp_path / 'private')!r}).read())")


class Tidy:
    ends = []  # noqa: RUF012

    def reset(self, prompt):
        return None

    def step(self, message):
        return rlhf.Reply(done=True)

    def __del__(self):
        self.ends.append(asyncio.run(asyncio.sleep(0, "closed")))  # fails on a thread that has a running loop


def test_an_environment_is_let_go_off_the_event_loop(play):
    play(Script("w5 <end>"), factory=f"{__name__}:Tidy", concurrency=1)
    assert Tidy.ends == ["closed"]


class Asynchronous:
    closed = []  # noqa: RUF012

    async def reset(self, prompt):
        self.mood, self.queue = prompt.reference, asyncio.Queue()
        self.worker = asyncio.create_task(self.queue.get())  # it lives on from call to call

    async def step(self, message):
        if self.mood == "block":
            time.sleep(4)
        await self.queue.put({"fine": 2.0}[self.mood])
        return rlhf.Reply(done=True, reward=await self.worker)

    async def close(self):
        self.closed.append(self.mood)


@pytest.mark.parametrize(
    ("mood", "reward", "cause"),
    [("fine", 2.0, ""), ("crash", None, "KeyError"), ("block", None, "blocks the event loop")],
)
def test_an_async_environment_works_and_is_always_closed(play, mood, reward, cause):
    sample = play(Script("w5 <end>"), mood, factory=f"{__name__}:Asynchronous", timeout=0.5 if mood == "block" else 30)
    assert sample.environment_reward == reward and cause in sample.details.get("environment", "")
    assert Asynchronous.closed[-1] == mood


def test_async_tools_need_no_threads():
    code, gate = UserCode(2, 30), asyncio.Barrier(100)

    async def meet() -> str:
        """Waits for the others."""
        await gate.wait()
        return "met"

    async def calls():
        return await asyncio.gather(*(call_tool(meet, code) for _ in range(100)))

    assert {reply.content[0]["content"] for reply in asyncio.run(calls())} == {"met"}
    code.close()


@pytest.mark.integration
def test_time_for_which_other_async_calls_block_the_loop_is_not_a_calls_own():
    async def careless(seconds: float) -> str:
        """Awaits, and then blocks.

        Args:
            seconds: To await.
        """
        await asyncio.sleep(seconds)
        time.sleep(0.1)
        return "done"

    async def calls():
        return await asyncio.gather(*(call_tool(careless, code, seconds=seconds) for seconds in [0] * 25 + [60]))

    code = UserCode(32, 1.5)
    *quick, slow = (reply.content[0]["content"] for reply in asyncio.run(calls()))
    assert quick == ["done"] * 25 and "TimeoutError" in slow
    code.close()


class Dice:
    def __init__(self):
        self.first = random.random()

    def reset(self, prompt, seed):
        time.sleep(0.01)  # so that other episodes draw in between
        self.drawn = self.first, random.randint(0, 10**9), np.random.rand(), seed

    def step(self, message):
        return rlhf.Reply(done=True, reward=hash(self.drawn) % 10**9)


def test_a_random_environment_gives_a_group_one_task(tiny, tmp_path):
    settings = live_settings(tiny(), tmp_path, rewards=[], train={"steps": 1})
    settings["rollout"] |= {"environment": {"factory": f"{__name__}:Dice"}, "stop": ["w"]}
    train(settings)
    rows = read_rows(tmp_path / "run/rollouts.jsonl")
    assert len({(row["group"], row["reward"]) for row in rows}) == len({row["reward"] for row in rows}) == 4
    with patched_process(recipe(rollout=settings["rollout"]).rollout.environment):
        assert random.random() != random.random() and pickle.loads(pickle.dumps(random.random)) is random.random


def test_a_tool_that_sets_an_alarm_stops_the_run_even_if_it_hides_the_error():
    def guarded() -> str:
        """Guards itself."""
        try:
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
        except ValueError:
            return "failed"
        return "done"

    config = recipe(rollout={"environment": {"tools": [f"{MODULE}:lookup"]}}).rollout.environment
    with patched_process(config), pytest.raises(rlhf.InputError, match="guarded sets an alarm"):
        asyncio.run(call_tool(guarded, UserCode(1, 30)))


@pytest.mark.integration
def test_time_in_the_sandboxs_queue_is_not_the_programs():
    code, count = UserCode(256, 3), 5 * min(len(os.sched_getaffinity(0)), 16)

    async def calls():
        program = "import time; time.sleep(1); print(7)"
        return await asyncio.gather(*(call_tool(python, code, code=program) for _ in range(count)))

    assert [reply.content[0]["content"] for reply in asyncio.run(calls())] == ["7\n"] * count


@pytest.mark.integration
def test_a_run_whose_tools_take_random_times_resumes_bit_for_bit(tiny, tmp_path):
    rollout = {"environment": {"tools": [f"{MODULE}:erratic"], "max_turns": 3}, "max_new_tokens": 14}
    model = tiny(words=[*WORDS[:7], CALL.replace("lookup", "erratic"), BROKEN_CALL])
    keys = {"rollout": rollout | {"local_batch_size": 5}, "rewards": [{"function": f"{REWARDS}:counts_calls"}]}
    metrics = train(live_settings(model, tmp_path, "whole", **keys, train={"steps": 2}))
    for steps in (1, 2):
        train(live_settings(model, tmp_path, "resumed", **keys, train={"steps": steps}))
    for name in ("rollouts.jsonl", "model/model.safetensors"):
        assert (tmp_path / "whole" / name).read_bytes() == (tmp_path / "resumed" / name).read_bytes()
    rows, first = [row for row in read_rows(tmp_path / "whole/rollouts.jsonl") if row["step"] == 1], metrics[0]
    invalid = sum(turn["invalid_tool_call"] for row in rows for turn in row.get("turns", []))
    assert first["tools/errors"] == invalid > 0 and first["time/environment_wait/max"] > 0
    assert first["tools/calls"] - invalid == sum(row["reward"] for row in rows) > 0
