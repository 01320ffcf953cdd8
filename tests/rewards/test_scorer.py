import json
import math
import threading

import pytest

import rlhf
from rlhf.rewards.scorer import Scorer, require_known_constraints
from rlhf.runtime.errors import InputError
from rlhf.runtime.user_code import passing
from rlhf.types import Prompt
from tests.support.runs import write_rows
from tests.support.scoring import Proxy, eventually, recipe, rewards, sample
from tests.support.vllm_servers import write_model


def row(line, reference=None, source="if", **columns):
    metadata = columns | {"data_source": source}
    return Prompt(content="Hi", reference=reference, metadata=metadata, origin=f"line {line}")


def listed(*names):
    return repr([{"instruction_id": list(names), "kwargs": [None] * len(names)}])


@pytest.mark.integration
def test_each_unknown_constraint_is_named_with_its_first_row(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text("CONSTRAINTS = {'own:any': lambda text: True}")
    entry = {"verifier": "rules=instructions", "data_sources": "if", "options": {"constraints": f"{tmp_path}/own.py"}}
    known = [row(line, listed("keywords:existence", "own:any")) for line in range(100)]
    known += [row(100, listed("a:other_source"), source="math"), row(101, listed("a:literal")[:-1]), row(102, 7)]
    unknown = [
        row(103, listed("own:any", "a:literal")),
        row(104, listed("a:literal")),
        row(105, [json.dumps({"N": 1, "func_name": "a_function"})]),
        row(106, instruction_id_list=["a:column"]),
        row(107, json.dumps([json.dumps({"instruction_id": ["a:nested"]}, indent=1)])),
    ]
    with Scorer(recipe(entry)) as scorer:
        asked, ask = [], scorer.ask
        monkeypatch.setattr(scorer, "ask", lambda *question: asked.append(question) or ask(*question))
        require_known_constraints(scorer, known)
        assert len(asked) == 2
        with pytest.raises(InputError, match="'rules' does not know") as refusal:
            require_known_constraints(scorer, known, unknown)
    firsts = {"a:literal": 103, "a_function": 105, "a:column": 106, "a:nested": 107}
    assert str(refusal.value).splitlines()[1:-1] == [f"  {name!r}, first in line {n}" for name, n in firsts.items()]


def test_other_verifiers_cost_no_row():
    rows = iter([row(1, listed("a:b"))])
    require_known_constraints(Scorer(recipe({"verifier": "math"}, {"verifier": "instructions=own.py:f"})), rows)
    assert next(rows).origin == "line 1"


@pytest.mark.integration
def test_a_run_stops_before_its_first_step(tmp_path):
    rows = [{"prompt": "1 2", "answer": listed(name)} for name in ["punctuation:no_comma"] * 50 + ["tone:polite"]]
    settings = {
        "output_dir": str(tmp_path / "run"),
        "model": {"name": str(write_model(tmp_path / "model"))},
        "data": {"train": write_rows(tmp_path / "a.jsonl", rows), "shuffle": False},
        "rewards": [{"verifier": "instructions"}],
        "rollout": {"engine": "local", "prompts_per_step": 2, "max_new_tokens": 4},
        "train": {"steps": 1},
    }
    with pytest.raises(InputError, match=r"'tone:polite', first in .*a\.jsonl, line 51"):
        rlhf.train(rlhf.load_recipe(settings))


def test_a_sample_that_is_scored_again_keeps_nothing_of_the_first_attempt():
    values = iter([math.nan, 1.0])
    with passing({"<passed>:flaky": lambda completions: [next(values)]}):
        scorer = Scorer(recipe({"function": "<passed>:flaky"}))
        with scorer:
            one = sample(1)
            scorer.finish([one], 1)
            assert (one.reward, one.failure, list(one.details)) == (None, "outage", ["flaky"])
            scorer.finish([one, one], 1)
    assert (one.reward, one.failure, one.correct, one.details) == (1, None, True, {})


def test_any_subset_is_scored_with_or_without_a_start(server):
    samples = [sample(number) for number in range(4)]
    with Scorer(recipe({"verifier": "echo", "url": server.url})) as scorer:
        for one in (samples[0], samples[0], samples[1]):
            scorer.start(one)
        assert scorer.finish([], 1) == {}
        assert scorer.finish([samples[0], samples[2]], 1)["reward/echo/mean"] == 1
        assert [one.reward for one in samples] == [0, None, 2, None]
        scorer.finish(samples, 2)
    assert [one.reward for one in samples] == [0, 1, 2, 3]


def test_a_sample_that_is_dropped_unscored_is_not_sent(server):
    may_go_on = threading.Event()

    def held_up():
        may_go_on.wait(30)
        yield None

    with Proxy(server, held_up()) as proxy:
        with Scorer(recipe({"verifier": "echo", "url": proxy.url, "concurrency": 1})) as scorer:
            first, dropped = sample(1), sample(777)
            scorer.start(first)
            eventually(lambda: proxy.bodies)
            scorer.start(dropped)
            del dropped
            may_go_on.set()
            scorer.finish([first], 1)
            assert rewards(scorer, [2]) == [2]
        assert len(proxy.bodies) == 2 and "777" not in str(proxy.bodies)
