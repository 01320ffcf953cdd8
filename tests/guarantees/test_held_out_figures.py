"""A held-out figure is of the whole set: what fails or is dropped counts as wrong, and is shown."""

import itertools
import json
import random
from statistics import fmean

import pytest

import rlhf
from tests.support.commands import run_command
from tests.support.mock_api import MODEL, MockApi, completion, error, is_trial, question
from tests.support.offline import make_pairs, offline_settings
from tests.support.runs import live_settings, merge, read_rows, write_recipe, write_rows

LONG = "w5 " * 30
RIGHT, WRONG, REFUSED, OUTAGE = "1", "0", "refused", "outage"


def number(completions, **_):
    return list(map(float, completions))


def right(completions, **_):
    return [1.0] * len(completions)


def voting(solution_str, ground_truth):
    return {"score": float(solution_str == RIGHT), "pred": solution_str}


def bonus(completions, **_):
    return [0.1] * len(completions)


def with_own_bonus(completions, **_):
    return [float(text) + 0.1 for text in completions]


class Crashing:
    """Pays 1 for a prompt that starts with w5, and raises on any other response."""

    def reset(self, prompt):
        self.pays = "w5" in str(prompt.content)

    def step(self, message):
        if not self.pays:
            raise ValueError("cannot parse the move")
        return rlhf.Reply(done=True, reward=1.0)


def entry(reward):
    """A reward of this module, from its name or from its name and more keys."""
    name, keys = (reward, {}) if isinstance(reward, str) else reward
    return {"function": f"{__name__}:{name}"} | keys


@pytest.fixture(scope="module")
def api():
    with MockApi() as server:
        yield server
        server.shutdown()


@pytest.fixture
def scripted(api, tmp_path):
    """Evaluates an API whose replies to prompt i are `script[i]`, of which the greedy one is the first."""

    def evaluate(script, rewards=("number",), output="run", status=0, sets=None, **keys):
        waiting = [list(replies) for replies in script]

        def answer(body):
            if is_trial(body):
                return completion()
            row = int(question(body))
            reply = waiting[row].pop() if body["temperature"] else script[row][0]
            return {REFUSED: error(400, "too long"), OUTAGE: completion("", "abort")}.get(reply) or completion(reply)

        api.answer = answer
        sets = sets or {"eval": range(len(script))}
        data = {
            name: write_rows(tmp_path / f"{name}.jsonl", [{"prompt": str(row), "answer": RIGHT} for row in rows])
            for name, rows in sets.items()
        }
        recipe = {
            "output_dir": str(tmp_path / output),
            "model": {"name": MODEL},
            "data": {"eval": data},
            "rewards": list(map(entry, rewards)),
            "eval": {"endpoint": api.url, "samples_per_prompt": len(script[0])} | keys,
        }
        found, text = run_command("eval", write_recipe(tmp_path / "recipe.yaml", recipe))
        assert found == status, text
        return json.loads((tmp_path / output / "eval.json").read_text())["sets"], text

    return evaluate


@pytest.mark.parametrize("seed", range(4))
def test_every_figure_has_the_whole_set_as_its_denominator(scripted, tmp_path, seed):
    rng = random.Random(seed)
    script = [rng.choices([RIGHT, "-1", "-2", REFUSED], [3, 1, 1, 2], k=4) for _ in range(11)] + [[REFUSED] * 4]
    script[0] = ["-2", RIGHT, OUTAGE, RIGHT]
    sets, text = scripted(script)
    figures, replies = sets["eval"]["sampled"], list(itertools.chain(*script))
    rewards = [-2 if reply in (REFUSED, OUTAGE) else float(reply) for reply in replies]
    assert figures["accuracy"] == pytest.approx(replies.count(RIGHT) / 48)
    assert figures["reward"] == figures["reward/number"] == pytest.approx(fmean(rewards))
    for k in (1, 2, 4):
        draws = [RIGHT in drawn for group in script for drawn in itertools.combinations(group, k)]
        assert figures[f"pass@{k}"] == pytest.approx(fmean(draws))
    failed = replies.count(REFUSED)
    assert [figures[key] for key in ("samples", "failed", "outages", "unscored")] == [48, failed, 1, failed + 1]
    assert f"{failed} of 48 responses failed, 1 of 48 responses met an outage" in text
    rates = read_rows(tmp_path / "run/pass_rates.jsonl")
    assert [row["pass_rate"] for row in rates] == [group.count(RIGHT) / 4 for group in script]
    status, compared = run_command("compare", tmp_path / "run", tmp_path / "run", "--json")
    assert status == 0 and json.loads(compared)["differences"][1]["first"] == pytest.approx(fmean(rewards))


def test_failures_do_not_win_a_vote(scripted):
    script = [[RIGHT, REFUSED, REFUSED], [RIGHT, RIGHT, REFUSED], [RIGHT, WRONG, REFUSED], [REFUSED] * 3]
    assert scripted(script, ["voting"])[0]["eval"]["sampled"]["maj@3"] == 1 / 4


@pytest.mark.parametrize(("outages", "has_headline"), [(1, True), (2, False)])
def test_outages_over_5_percent_leave_no_figure(scripted, tmp_path, outages, has_headline):
    sets, text = scripted([[OUTAGE]] * outages + [[RIGHT]] * (20 - outages))
    assert sets["eval"]["sampled"].get("accuracy") == (0.95 if has_headline else None)
    assert ("no headline" in text) == ("no_headline" in sets["eval"]) == (not has_headline)
    status, compared = run_command("compare", tmp_path / "run", tmp_path / "run")
    assert status == (0 if has_headline else 2) and f"{outages} of 20" in compared


@pytest.mark.parametrize("rewards", [("number", "bonus"), ("bonus", "number"), ("with_own_bonus",)])
@pytest.mark.parametrize("rights", [0, 1])
def test_a_bonus_makes_no_wrong_answer_right(scripted, tmp_path, rewards, rights):
    figures = scripted([[RIGHT] * 2] * rights + [[WRONG] * 2] * (4 - rights), rewards)[0]["eval"]["sampled"]
    rates = [row["pass_rate"] for row in read_rows(tmp_path / "run/pass_rates.jsonl")]
    assert figures["accuracy"] == figures["pass@2"] == fmean(rates) == rights / 4
    assert figures["reward"] == pytest.approx(rights / 4 + 0.1)
    compared = run_command("compare", tmp_path / "run", tmp_path / "run", "--metric", "accuracy", "--json")[1]
    assert json.loads(compared)["differences"][0]["first"] == rights / 4


@pytest.mark.parametrize(
    ("rewards", "good", "bad"),
    [
        (["number"], "2", "0"),
        (["number", "right"], "1", "-1"),
        ([("right", {"weight": 0.1}), "number"], "1", "-1"),
        ([("right", {"weight": 0.1}), "number"], "1", "0.3"),
        ([("right", {"weight": 0.2}), ("number", {"weight": 0.4})], "1", "0"),
        ([("right", {"name": "correct_format"}), "number"], "1", "0"),
        ([("right", {"weight": 0.5}), ("number", {"name": "information"})], "1", "0"),
    ],
)
@pytest.mark.parametrize("rights", [0, 1])
def test_the_reward_that_judges_decides_whatever_its_scale(scripted, rewards, good, bad, rights):
    figures = scripted([[good]] * rights + [[bad]] * (4 - rights), rewards)[0]["eval"]["greedy"]
    assert figures["accuracy"] == rights / 4


def test_a_right_or_wrong_set_keeps_its_interval_in_a_mix(scripted):
    sets, text = scripted([[WRONG], [WRONG], ["0.3"], ["0.3"]], sets={"verdicts": [0, 1], "graded": [2, 3]})
    assert sets["verdicts"]["greedy"]["intervals"]["reward"] == pytest.approx([0, 0.6576], abs=1e-4)  # Wilson's
    assert "reward 0 [0, 0.658]" in text and "intervals" not in sets["graded"]["greedy"]


def test_repeats_of_a_prompt_each_count_and_an_answer_lost_in_thought_is_wrong(api, tmp_path):
    replies = {"a": completion("7"), "b": completion(None, "length", reasoning_content="7")}
    api.answer = lambda body: replies.get(question(body), completion())
    rows = [{"prompt": prompt, "answer": answer} for prompt, answer in ("a7", "a8", "a7", "b7")]
    recipe = {"output_dir": str(tmp_path), "model": {"name": MODEL}, "eval": {"endpoint": api.url}}

    def exact(completions, answer, **_):
        return [float(given == wanted) for given, wanted in zip(completions, answer, strict=True)]

    figures = rlhf.evaluate(recipe, [exact], eval_data=rows)["eval"]["sampled"]
    assert (figures["accuracy"], figures["pass@4"], figures["unscored"]) == (0.5, 0.5, 0)


def test_an_api_that_refuses_temperature_0_has_no_greedy_figure(api, tmp_path):
    api.answer = lambda body: error(400, "only 1") if body.get("temperature", 1) != 1 else completion(RIGHT)
    recipe = {"output_dir": str(tmp_path), "model": {"name": MODEL}, "eval": {"endpoint": api.url}}
    result = rlhf.evaluate(recipe, [number], eval_data=[{"prompt": "q"}])["eval"]
    assert "greedy" not in result and result["sampled"]["accuracy"] == 1
    assert not any(row["greedy"] for row in read_rows(tmp_path / "eval_samples.jsonl"))
    with pytest.raises(rlhf.InputError, match="refuses temperature 0"):
        rlhf.evaluate(merge(recipe, {"eval": {"samples_per_prompt": 0}}), [number], eval_data=[{"prompt": "q"}])


def train_once(settings, tmp_path, held_out):
    data = {
        "train": write_rows(tmp_path / "train.jsonl", [{"prompt": f"w5 w{index}"} for index in range(6, 10)]),
        "eval": write_rows(tmp_path / "held_out.jsonl", held_out),
    }
    settings = merge(settings, {"data": data, "train": {"steps": 1, "keep_best": True}})
    status, text = run_command("train", write_recipe(tmp_path / "recipe.yaml", settings))
    assert status == 0, text
    return read_rows(tmp_path / "run/eval.jsonl")[-1]["sets"]["eval"], text


def test_an_environment_that_raises_on_67_of_80_responses(tiny, tmp_path):
    rollout = {"environment": {"factory": f"{__name__}:Crashing"}, "max_new_tokens": 20, "stop": ["w", "<"]}
    settings = live_settings(tiny(), tmp_path, rewards=[], rollout=rollout, eval={"samples_per_prompt": 0})
    result, text = train_once(settings, tmp_path, [{"prompt": "w5"}] * 13 + [{"prompt": "w6"}] * 67)
    assert (result["greedy"]["accuracy"], result["greedy"]["failed"]) == (13 / 80, 67)
    assert "67 of 80 responses failed" in text and "no headline" in text and "% after" not in text
    assert not (tmp_path / "run/best").exists()


def test_an_environment_that_raises_on_every_held_out_response(tiny, tmp_path):
    rollout = {"environment": {"factory": f"{__name__}:Crashing"}, "max_new_tokens": 20, "stop": ["w", "<"]}
    settings = live_settings(tiny(), tmp_path, rewards=[], rollout=rollout)
    result, text = train_once(settings, tmp_path, [{"prompt": "w6"}] * 3)
    assert [result["sampled"][key] for key in ("accuracy", "pass@4", "failed")] == [0, 0, 12]
    assert "no headline" in text and not (tmp_path / "run/best").exists()


def test_a_recipe_without_rewards_reports_no_outage(tiny, tmp_path):
    algorithm = {"name": "opd", "teachers": {"a": str(tiny())}}
    data = {"eval": write_rows(tmp_path / "held_out.jsonl", [{"prompt": "w6"}])}
    settings = live_settings(tiny(), tmp_path, rewards=[], algorithm=algorithm, data=data, train={"steps": 1})
    status, text = run_command("train", write_recipe(tmp_path / "recipe.yaml", settings))
    assert status == 0 and "After step 1" in text and "outage" not in text.replace(str(tmp_path), ""), text
    assert "not compared" not in text


@pytest.mark.parametrize(("dropped", "has_best"), [(2, True), (3, False)])
def test_dropped_prompts_are_wrong(tiny, tmp_path, dropped, has_best):
    rewards = [{"function": f"{__name__}:right"}]
    settings = live_settings(tiny(), tmp_path, rewards=rewards, data={"max_prompt_tokens": 12})
    result, text = train_once(settings, tmp_path, [{"prompt": LONG}] * dropped + [{"prompt": "w7"}] * (4 - dropped))
    for key in ("accuracy", "reward", "reward/right", "pass@4"):
        assert result["sampled"][key] == 1 - dropped / 4
    assert f"4 prompts, {dropped} dropped" in text and (tmp_path / "run/best").exists() == has_best


def test_a_comparison_counts_what_one_side_dropped(tiny, tmp_path):
    for limit in (100, 12):
        settings = live_settings(tiny(), tmp_path, str(limit), data={"max_prompt_tokens": limit}, rewards=[])
        rlhf.evaluate(settings, [right], eval_data=[{"prompt": LONG}, *[{"prompt": "w7"}] * 3])
    status, text = run_command("compare", tmp_path / "100", tmp_path / "12")
    assert status == 0 and "4 prompts: accuracy 100.0% -> 75.0%" in text and "the prompt was dropped" in text


def test_a_dropped_prompt_counts_only_in_the_rewards_that_apply_to_it(tiny, tmp_path):
    rewards = [{"function": f"{__name__}:right", "name": name, "data_sources": name} for name in "ab"]
    rows = [{"prompt": prompt, "data_source": name} for prompt, name in ((LONG, "a"), ("w7", "a"), ("w7", "b"))]
    settings = live_settings(tiny(), tmp_path, rewards=rewards, data={"max_prompt_tokens": 12})
    figures = rlhf.evaluate(settings, eval_data=rows)["eval"]["greedy"]
    assert (figures["reward/a"], figures["reward/b"]) == (0.5, 1)


@pytest.mark.parametrize("method", ["sigmoid", "reward_model"])
def test_pairs_that_tie_are_half_right_and_dropped_ones_wrong(tiny, tmp_path, method):
    pairs = make_pairs(6)
    overlong = pairs[0] | {"prompt": [{"role": "user", "content": LONG * 4}]}
    sets = {"whole": pairs, "part": [*pairs, overlong, overlong]}
    keys = {"data": {"max_tokens": 100}, "train": {"steps": 1}}
    run = rlhf.train(offline_settings(tiny(), tmp_path, method, **keys), eval_data=sets)
    start = read_rows(run / "eval.jsonl")[0]["sets"]
    assert start["whole"]["accuracy"] == read_rows(run / "metrics.jsonl")[0]["accuracy"] == pytest.approx(0.5)
    assert (start["part"]["accuracy"], start["part"]["dropped_rows"]) == (pytest.approx(3 / 8), 2)


def test_sft_with_most_rows_dropped_has_no_best_and_its_loss_ignores_micro_batches(tiny, tmp_path):
    chats = [{"messages": row["prompt"] + row["chosen"]} for row in make_pairs(7)]
    overlong = {"messages": [{"role": "user", "content": LONG * 4}, {"role": "assistant", "content": "w5"}]}
    keys = {"data": {"max_tokens": 100}, "train": {"steps": 1, "keep_best": True, "micro_batch_tokens": 100}}
    run = rlhf.train(offline_settings(tiny(), tmp_path, "sft", **keys), eval_data=chats + [overlong] * 8)
    part = read_rows(run / "eval.jsonl")[0]["sets"]["eval"]
    whole = rlhf.evaluate(offline_settings(tiny(), tmp_path, "sft", output="whole"), eval_data=chats)["eval"]
    assert part["loss"] == pytest.approx(whole["loss"], rel=1e-5)
    assert part["token_accuracy"] == pytest.approx(whole["token_accuracy"] * 7 / 15) and whole["token_accuracy"]
    assert "8 of 15 rows" in part["no_headline"] and not (run / "best").exists()
