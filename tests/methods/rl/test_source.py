"""The real source and stream, with an engine and a scorer that give each prompt the rewards that its name asks for."""

import json
import random
from collections import Counter
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter
from transformers import AutoTokenizer

import rlhf
from rlhf.chat.template import ChatFormat
from rlhf.data import PromptStream
from rlhf.data.order import PromptRecord
from rlhf.methods.rl.source import RolloutSource
from rlhf.runs.state import DataState, RunState
from rlhf.runtime.clock import Clock
from rlhf.types import Sample, by_group
from tests.support.mixes import same_format
from tests.support.runs import merge, write_rows
from tests.support.samples import sequence

DISCARDED, ROUNDS = "dynamic_sampling/discarded_rounds", "dynamic_sampling/rounds"
INFORMATIVE = {"data": {"sampling": "informative"}}
REWARDS = {
    "solved": lambda task: 1.0,
    "rounded": lambda task: (0.3, 0.1 + 0.2)[task.member % 2],
    "shaped": lambda task: -7.5 + task.member / 1000,
    "lucky": lambda task: float(random.Random(task.group * 10 + task.member).random() < 0.3),
    "unscored": lambda task: None,
}


def rows(**counts):
    """A `long` row is dropped."""
    return [
        {"prompt": f"{kind} {number}" + " w5" * 30 * (kind == "long")}
        for kind, count in counts.items()
        for number in range(count)
    ]


class Run:
    fails_after = None  # this many rounds

    def __init__(self, recipe, tokenizer, state=None, record=None, step=0):
        self.recipe, self.tokenizer, self.step, self.record = recipe, tokenizer, step, record or PromptRecord()
        self.begun, self.rounds, self.metrics = 0, [], []
        self.version, self.staleness, self.scored_at = None, [], []
        # Each round takes a second, beside any number of others, and training takes longer than that.
        self.now, self.waits, self.running, self.running_at_release = 0, [], set(), []
        stream = PromptStream(recipe.data, same_format(ChatFormat(tokenizer, recipe.data), 20), recipe.seed, False)
        rollouts = SimpleNamespace(start=self.start, sync=self.sync, release=self.release, chat=None)
        run = RunState(step, state or DataState())
        run.prompts = self.record
        self.source = RolloutSource(recipe, stream, rollouts, SimpleNamespace(finish=self.score), run)

    def sync(self, version):
        self.version = version

    def release(self):
        self.running_at_release.append(len(self.running))

    def start(self, tasks, on_finished):
        self.begun += 1
        number, version, ready_at = self.begun, self.version, self.now + 1
        self.running.add(number)
        fixed = {"sequences": [sequence()], "finish_reason": "stop"}
        rewards = [REWARDS[task.prompt.content.split()[0]](task) for task in tasks]
        pairs = zip(tasks, rewards, strict=True)

        def wait():
            self.now = max(self.now, ready_at)
            self.running.remove(number)
            return [
                Sample(group=task.group, prompt=task.prompt, reward=reward, response=str(version), **fixed)
                for task, reward in pairs
            ]

        return wait

    def score(self, samples, step, chat):
        if len(self.rounds) == self.fails_after:
            raise ConnectionError
        self.rounds.append([group[0].prompt.content for group in by_group(samples)])
        self.scored_at.append(step)
        return {}

    def go(self, until=10**9):
        source = self.source
        while self.step < min(source.last_step(self.step), until):
            self.step += 1
            began = self.now
            samples, metrics = source.next_batch(self.step, Clock())
            self.metrics.append(metrics)
            self.waits.append(self.now - began)
            self.now += 1.5
            assert all(sample.weights_version == int(sample.response) for sample in samples)
            self.staleness.append(max(self.step - 1 - int(sample.response) for sample in samples))
            assert source.last_step(self.step) >= self.step
        return self

    def resumed(self, recipe, folder):
        state = TypeAdapter(DataState).validate_python(json.loads(json.dumps(asdict(self.source.state))))
        record = PromptRecord()
        self.record.save(folder / "record")
        record.load(folder / "record")
        write_rows(folder / "metrics.jsonl", [{"step": step} | row for step, row in enumerate(self.metrics, 1)])
        run = Run(recipe, self.tokenizer, state, record, self.step)
        run.rounds, run.metrics = list(self.rounds), list(self.metrics)
        return run

    @property
    def prompts(self):
        return [prompt for prompts in self.rounds for prompt in prompts]

    @property
    def data_metrics(self):
        """A resumed run has no older rounds to discard."""
        return [{name: value for name, value in row.items() if name != DISCARDED} for row in self.metrics]

    def kinds(self, after=0):
        return Counter(prompt.split()[0] for prompt in self.prompts[after:])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("source")


@pytest.fixture(scope="module")
def start(tiny, folder):
    tokenizer = AutoTokenizer.from_pretrained(tiny())

    def run(*sources, weights=(None, None), more=None, **sections):
        train = [
            {"path": write_rows(folder / f"{number}.jsonl", source), "weight": weight}
            for number, (source, weight) in enumerate(zip(sources, weights, strict=False))
        ]
        base = {
            "output_dir": str(folder),
            "model": {"name": "m"},
            "data": {"train": train},
            "rollout": {"prompts_per_step": 4, "samples_per_prompt": 4},
        }
        return Run(rlhf.load_recipe(merge(merge(base, sections), more or {})), tokenizer)

    return run


def changed(run, **sections):
    return rlhf.load_recipe(merge(run.recipe.model_dump(mode="json"), sections))


@pytest.mark.parametrize(
    ("count", "epochs", "steps"), [(12, 1, 3), (11, 1, 3), (13, 1, 4), (40, 0.3, 3), (11, 40, 110)]
)
def test_a_run_ends_with_the_step_that_draws_its_last_row(start, count, epochs, steps):
    run = start(rows(solved=count), train={"epochs": epochs})
    assert run.source.last_step(0) == run.go(1).source.last_step(1) == run.go().step == steps
    assert run.metrics[-1]["data/epoch"] == 4 * steps / count


def test_rows_that_are_dropped_at_the_end_cost_no_step(start):
    run = start(rows(solved=8, long=3), data={"shuffle": False}, train={"epochs": 1}).go()
    assert run.prompts == [row["prompt"] for row in rows(solved=8)] and run.metrics[-1]["data/epoch"] == 1


def test_steps_and_epochs_end_at_whichever_comes_first(start):
    assert [start(rows(solved=12), train={"epochs": 2, "steps": steps}).go().step for steps in (4, 9)] == [4, 6]


def test_dynamic_sampling_uses_up_epochs_and_the_estimate_follows(start):
    algorithm = {"dynamic_sampling": True}
    data = [row for pair in zip(rows(solved=40), rows(shaped=40), strict=True) for row in pair]
    run = start(data, data={"shuffle": False}, algorithm=algorithm, train={"epochs": 1})
    assert (run.source.last_step(0), run.go(1).source.last_step(1), run.go().step) == (20, 10, 10)
    assert len(set(run.prompts)) == len(run.prompts) == 80


def test_prompts_that_teach_are_favoured_and_none_is_given_up(start):
    data = rows(solved=10, rounded=10, shaped=10, unscored=10)
    uniform, run = (start(data, train={"epochs": 40}, more=more).go() for more in ({}, INFORMATIVE))
    assert run.prompts[:40] == uniform.prompts[:40]
    kinds = run.kinds(40)
    assert abs(kinds["shaped"] - kinds["unscored"]) <= 10
    assert all(0 < kinds[flat] < kinds["shaped"] / 10 for flat in ("solved", "rounded"))
    assert [row["data/new_prompts"] for row in run.metrics[:12]] == [4] * 10 + [0, 0]
    assert [row["data/passed_over"] for row in run.metrics[:10]] == [0] * 10 and run.metrics[-1][
        "data/flat_share"
    ] == 0.5
    assert sum(row["data/passed_over"] for row in run.metrics) == run.source.state.cursors[0] - 1600
    assert start(data, train={"epochs": 3}, seed=1, more=INFORMATIVE).go().prompts != run.prompts[:120]


def test_a_mix_keeps_its_weights_its_epochs_and_its_dropped_rows(start):
    sources = rows(solved=9, long=3), rows(shaped=20, rounded=20)
    runs = [start(*sources, weights=(3, 1), train={"epochs": 3}, more=more).go() for more in ({}, INFORMATIVE)]
    uniform, informative = (
        (
            [prompt.startswith("solved") for prompt in run.prompts],
            [(m["data/epoch"], m["num_overlong_prompts"]) for m in run.metrics],
        )
        for run in runs
    )
    assert uniform == informative and runs[0].prompts != runs[1].prompts
    assert 3 <= runs[0].metrics[-1]["data/epoch"] < 3.2


@pytest.mark.parametrize("solved", [0, 1, 2, 3, 6])
def test_no_prompt_is_twice_in_a_round_where_the_data_allows(start, solved):
    run = start(rows(shaped=1, solved=solved, long=2), train={"steps": 15}, more=INFORMATIVE).go()
    assert {(len(prompts), len(set(prompts))) for prompts in run.rounds} == {(4, min(4, 1 + solved))}


@pytest.mark.integration
@settings(max_examples=40)
@given(
    sampling=st.sampled_from(["uniform", "informative", "informative"]),
    dynamic=st.booleans(),
    staleness=st.integers(0, 3),
    stops=st.lists(st.integers(1, 8), min_size=1, max_size=3),
    limit=st.sampled_from(["signal", "steps", "epochs"]),
)
def test_a_resumed_run_draws_what_an_unbroken_one_does(start, folder, sampling, dynamic, staleness, stops, limit):
    def fresh():
        return start(
            rows(lucky=7, solved=5, long=2), rows(lucky=4, shaped=1), weights=(2, 1), train={"epochs": 9},
            data={"sampling": sampling}, algorithm={"dynamic_sampling": dynamic},
            rollout={"engine": "vllm", "max_staleness": staleness},
        )  # fmt: skip

    whole, run = fresh().go(), fresh()
    assert dynamic or whole.begun == len(whole.rounds)
    for number, stop in enumerate(sorted(stops)):
        recipe = whole.recipe if limit == "signal" else changed(whole, train={limit: stop})
        run = run.resumed(recipe, folder) if number else Run(recipe, run.tokenizer)
        run.go(stop if limit == "signal" else 10**9)
    run = run.resumed(whole.recipe, folder).go()
    assert (run.rounds, run.data_metrics, run.source.state) == (whole.rounds, whole.data_metrics, whole.source.state)


def test_a_pick_made_ahead_that_no_longer_fits_repeats_no_prompt(start):
    data = rows(shaped=1) + rows(long=1) + rows(solved=8)
    run = start(data, data={"shuffle": False}, more=INFORMATIVE)
    run = Run(run.recipe, run.tokenizer, replace(run.source.state, decided=(1, 2, 3, 4))).go(1)
    assert run.prompts == ["shaped 0", "solved 0", "solved 1", "solved 2"]


def test_rounds_are_begun_ahead_up_to_the_last(start):
    run = start(rows(solved=16), train={"epochs": 1}, rollout={"engine": "vllm", "max_staleness": 2})
    assert [run.go(step).begun for step in (1, 2, 3, 4)] == [3, 4, 4, 4]


@pytest.fixture(scope="module")
def dapo(start):
    def run(needs, staleness, engine="vllm"):
        """Step n finds its fourth useful prompt in its round number `needs[n]`. The data goes on with flat rows."""
        kinds = [kind for rounds in needs for kind in ["solved"] * 4 * (rounds - 1) + ["shaped"] * 4]
        data = [{"prompt": f"{kind} {number}"} for number, kind in enumerate(kinds + ["solved"] * 160)]
        return start(
            data, data={"shuffle": False}, algorithm={"dynamic_sampling": True}, train={"steps": len(needs)},
            rollout={"engine": engine, "max_staleness": staleness},
        )  # fmt: skip

    return run


@pytest.mark.parametrize(("staleness", "waits"), [(0, [5, 1, 1, 1]), (1, [3, 0, 0, 0]), (2, [2, 0, 0, 0])])
def test_a_step_starts_at_once_the_rounds_that_recent_steps_needed(dapo, staleness, waits):
    run = dapo([5] * 4, staleness).go()
    assert (run.waits, run.begun, max(run.staleness)) == (waits, 20, staleness)
    assert run.scored_at == [step for step in (1, 2, 3, 4) for _ in range(5)]


def test_the_number_of_rounds_follows_a_change_in_need(dapo):
    run = dapo([2] * 10 + [6] * 10 + [3] * 12, 1).go()
    assert run.waits[14:] == [0] * 18
    assert [row[DISCARDED] for row in run.metrics[:20] + run.metrics[-4:]] == [0] * 24


@pytest.mark.integration
@settings(max_examples=25)
@given(needs=st.lists(st.integers(1, 10), min_size=2, max_size=10), staleness=st.integers(0, 3))
def test_no_sample_is_too_stale_and_no_prompt_is_lost_to_staleness(dapo, needs, staleness):
    """Compare tinker-cookbook #822 and prime-rl #2960, where stale work was dropped with its prompt."""
    run = dapo(needs, staleness).go()
    assert max(run.staleness) <= staleness
    assert [row[ROUNDS] for row in run.metrics] == needs
    assert [int(prompt.split()[1]) for prompt in run.prompts] == list(range(4 * sum(needs)))


@pytest.mark.parametrize("has_log", [True, False])
def test_rounds_in_flight_at_a_checkpoint_are_neither_lost_nor_repeated(dapo, folder, has_log):
    """Compare OpenRLHF #1322 and NeMo-RL #3599, whose resumes skipped the prompts that were generated ahead."""
    run = dapo([5, 5, 2, 5, 5], 1).go(3)
    assert run.begun > len(run.rounds)
    if not has_log:
        run.metrics.clear()
    run = run.resumed(run.recipe, folder).go()
    assert [int(prompt.split()[1]) for prompt in run.prompts] == list(range(4 * 22))
    assert run.waits[0] == (1 if has_log else 3)


def test_without_staleness_spare_rounds_end_before_the_trainer_takes_the_gpus(dapo):
    run = dapo([4, 1, 4], 0).go()
    assert run.running_at_release == [0, 0, 0] and [row[DISCARDED] for row in run.metrics] == [0, 3, 0]


def test_the_local_engine_starts_only_the_rounds_that_are_needed(dapo):
    run = dapo([4, 1, 4], 1, engine="local").go()
    assert (run.begun, run.staleness) == (9, [0, 0, 0])


def test_a_step_that_is_broken_off_leaves_no_trace(start):
    run = start(rows(solved=20), algorithm={"dynamic_sampling": True}, more=INFORMATIVE)
    before, run.fails_after = run.source.state, 1
    with pytest.raises(ConnectionError):
        run.go()
    assert run.source.state == before and all(run.record.is_new(0, row) for row in range(20))


def test_it_may_be_switched_on_and_off(start, folder):
    uniform = start(rows(solved=20, shaped=20), train={"steps": 30})
    on = uniform.go(10).resumed(changed(uniform, **INFORMATIVE), folder).go(20)
    assert on.kinds(40)["shaped"] > 34
    off = on.resumed(uniform.recipe, folder).go()
    assert off.prompts[80:] == uniform.go().prompts[80:]


def test_a_run_of_epochs_without_any_reward_fails(start):
    with pytest.raises(rlhf.RunError, match="No sample of 2 steps"):
        start(rows(unscored=8), train={"epochs": 1}).go()


CROSSFADE = {3: 1, 9: 0}, {3: 0, 9: 1}
AHEAD = {"rollout": {"engine": "vllm", "max_staleness": 2}}
DYNAMIC = {"algorithm": {"dynamic_sampling": True}}


def named(name, count):
    return [{"prompt": f"lucky {name} {number}"} for number in range(count)]


@pytest.mark.parametrize("more", [{}, AHEAD], ids=["local", "ahead"])
def test_a_step_has_the_prompts_of_its_own_weights(start, more):
    run = start(named("a", 9), named("b", 7), weights=CROSSFADE, more=more, train={"steps": 11}).go()
    counts = [sum(" b " in prompt for prompt in prompts) for prompts in run.rounds]
    assert counts[:3] == [0] * 3 and counts[8:] == [4] * 3
    for step in range(4, 9):
        assert abs(sum(counts[:step]) - sum(4 * (each - 3) / 6 for each in range(4, step + 1))) < 1


@pytest.mark.parametrize("more", [DYNAMIC, AHEAD, merge(merge(AHEAD, DYNAMIC), INFORMATIVE)])
def test_a_schedule_resumes_exactly_after_every_step(start, folder, more):
    sources, keys = (named("a", 19), named("b", 17)), {"weights": CROSSFADE, "more": more, "train": {"steps": 12}}
    whole, run = start(*sources, **keys).go(), start(*sources, **keys)
    for step in range(1, 13):
        run = run.go(step).resumed(run.recipe, folder)
    assert (run.rounds, run.source.state) == (whole.rounds, whole.source.state)


def test_an_epoch_leaves_out_a_source_that_is_never_drawn(start):
    run = start(named("a", 12), named("b", 40), weights=(None, 0), train={"epochs": 1}).go()
    assert sorted(run.prompts) == sorted(row["prompt"] for row in named("a", 12))


def test_a_fork_keeps_the_place_and_record_of_each_source_that_it_still_has(start, caplog):
    parent = start(named("a", 9), named("b", 20), weights=(1, 1), more=INFORMATIVE).go(3)
    seen = [prompt for prompt in parent.prompts if " b " in prompt]
    recipe = start(named("b", 20), named("c", 3), weights=(7, 1), more=INFORMATIVE).recipe
    with pytest.raises(rlhf.InputError, match="other rows"):
        Run(recipe, parent.tokenizer, parent.source.state, parent.record, 3)
    fork = Run(recipe, parent.tokenizer, replace(parent.source.state, may_change_rows=True), parent.record, 3)
    assert "1.jsonl has other rows" in caplog.text and "0.jsonl" not in caplog.text
    assert {f"lucky b {row}" for row in range(20) if not fork.record.is_new(0, row)} == set(seen)
    assert all(fork.record.is_new(1, row) for row in range(3))
    rest = [prompt for prompt in fork.go(7).prompts if " b " in prompt]
    assert sorted(seen + rest) == sorted(row["prompt"] for row in named("b", 20))
