"""`rlhf compare` on groups of seeds, against formulas in plain Python and populations whose means are known."""

import json
import random
from statistics import fmean, variance

import numpy as np
import pytest

from rlhf import cli
from rlhf.evaluation.comparability import eval_settings
from rlhf.evaluation.seeds import difference_interval
from tests.support.runs import write_rows

STUDENT = {1: 12.7062, 2: 4.3027, 3: 3.1824, 4: 2.7764}  # 97.5% quantiles, from a printed table


def by_prompt(rewards):
    return rewards if isinstance(rewards, dict) else {f"prompt {at}": reward for at, reward in enumerate(rewards)}


@pytest.fixture
def seed_run(tmp_path):
    """A run folder. `by_step` has each evaluation's rewards, by prompt or as a list. It trains on from `start`."""

    def write(name, by_step, start=0, **recipe):
        folder = tmp_path / name
        folder.mkdir()
        rows = [
            {"step": step, "set": "eval", "row": row, "greedy": True, "prompt": prompt, "response": f"{name} says",
             "reward": float(reward)}
            for step, own in by_step.items()
            for row, (prompt, reward) in enumerate(by_prompt(own).items())
        ]  # fmt: skip
        write_rows(folder / "eval_samples.jsonl", rows)
        write_rows(folder / "eval.jsonl", [{"step": step, "metric": "reward", "sets": {}} for step in by_step])
        write_rows(folder / "eval_settings.jsonl", [{"step": step, "settings": {}} for step in by_step])
        write_rows(folder / "metrics.jsonl", [{"step": step + 1} for step in range(start, max(by_step))])
        (folder / "config.yaml").write_text(json.dumps({"seed": name, "output_dir": name} | recipe))
        return folder

    return write


@pytest.fixture
def compare(capsys):
    def command(first, second, *flags, status=0):
        assert cli.main(["compare", *map(str, first), "--vs", *map(str, second), *flags]) == status
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out) if "--json" in flags else output.out

    return command


def test_seeds_that_move_every_prompt_alike_give_welchs_interval(seed_run, compare):
    first, second = [0, 1, 2], [3, 5, 7, 9]
    groups = [
        [seed_run(f"{side}{level}", {5: [level + prompt for prompt in range(11)]}) for level in levels]
        for side, levels in (("a", first), ("b", second))
    ]
    # The means' variances are 1/3 and 5/3, which Welch gives 4.07 degrees of freedom.
    radius = STUDENT[4] * (variance(first) / 3 + variance(second) / 4) ** 0.5
    comparison = compare(*groups, "--json")
    [found] = comparison["differences"]
    assert found["interval"] == pytest.approx([5 - radius, 5 + radius])
    assert found["by_run"] == {"first": [5, 6, 7], "second": [8, 10, 12, 14]}
    assert [run["group"] for run in comparison["runs"]] == 3 * ["first"] + 4 * ["second"]
    assert comparison["warnings"] == []
    text = compare(*groups)
    assert "over seeds and prompts [+1.074, +8.926]: the second is better" in text and "5.000, 6.000, 7.000" in text


def test_seeds_that_agree_give_the_paired_interval_over_prompts():
    gains = [1, 0.5, 0, -0.5, 1]
    radius = STUDENT[4] * (variance(gains) / 5) ** 0.5
    assert difference_interval(np.zeros((3, 5)), np.array([gains] * 2)) == pytest.approx([0.4 - radius, 0.4 + radius])


@pytest.mark.parametrize("seed", range(10))
def test_the_interval_ignores_order_and_difficulty_and_mirrors_with_the_sides(seed):
    rng = np.random.default_rng(seed)
    prompts = rng.integers(2, 30)
    first, second = (rng.normal(rng.normal(size=(runs, 1)), 1, (runs, prompts)) for runs in rng.integers(1, 6, 2))
    low, high = difference_interval(first, second)
    order, difficulty = rng.permutation(prompts), rng.normal(0, 9, prompts)
    moved = [3 * (rng.permutation(scores) + difficulty)[:, order] for scores in (second, first)]
    assert difference_interval(*moved) == pytest.approx([-3 * high, -3 * low])
    assert (low + high) / 2 == pytest.approx(second.mean() - first.mean())


@pytest.mark.parametrize(
    ("sizes", "spreads"),
    [((3, 3), (0, 0)), ((3, 3), (0.1, 0.1)), ((3, 6), (0.05, 0.15)), ((5, 5), (0.2, 0.02)), ((1, 4), (0, 0.1))],
)
def test_the_interval_covers_the_true_difference_of_right_and_wrong_answers(sizes, spreads):
    """A response is right with a chance that is a sum of effects of mean 0, so the true difference is the 0.1 added."""
    rng, trials, prompts = np.random.default_rng(0), 1000, 200
    intervals, of_prompts_alone = [], []
    for _ in range(trials):
        difficulty = rng.uniform(-0.2, 0.2, prompts)
        first, second = (
            1.0 * (rng.random((runs, prompts)) < level + difficulty + rng.uniform(-0.05, 0.05, prompts)
                   + rng.uniform(-spread, spread, (runs, 1)))
            for runs, spread, level in zip(sizes, spreads, (0.45, 0.55), strict=True)
        )  # fmt: skip
        intervals.append(difference_interval(first, second))
        gains = second.mean(0) - first.mean(0)
        of_prompts_alone.append(abs(gains.mean() - 0.1) < 1.97 * gains.std(ddof=1) / prompts**0.5)
    # Where seeds do not vary, the estimate of their variance can only be too high.
    assert 0.92 < fmean(low < 0.1 < high for low, high in intervals) < (0.98 if any(spreads) else 0.995)
    assert fmean(of_prompts_alone) < 0.9 or not any(spreads)


def test_prompts_are_matched_across_all_runs_in_any_order(seed_run, compare):
    def shuffled(name, rewards):
        return seed_run(name, {1: dict(random.Random(name).sample(list(rewards.items()), len(rewards)))})

    first = [shuffled("a0", {"p": 1, "q": 4, "r": 9}), shuffled("a1", {"p": 3, "q": 8, "r": 9, "own": 9})]
    second = [shuffled("b0", {"p": 4, "q": 2, "r": 0}), shuffled("b1", {"p": 6, "q": 0})]
    [found] = compare(first, second, "--json")["differences"]
    assert (found["prompts"], found["first"], found["second"], found["better"], found["worse"]) == (2, 4, 3, 1, 1)
    [fallen] = found["worst"]
    assert [fallen[side]["response"] for side in ("first", "second")] == ["a1 says", "b1 says"]
    assert [fallen[side]["value"] for side in ("first", "second")] == [6, 1]
    assert "2 prompts are shared, of 3 and 2" in (text := compare(first, second)) and "has two runs" in text
    stranger = shuffled("stranger", {"z": 1})
    assert f"{stranger} (eval) share no held-out prompt" in compare(first, [*second, stranger], status=2)


def test_a_run_given_twice_counts_once_and_cannot_be_in_both_groups(seed_run, compare, tmp_path):
    runs = [seed_run(f"a{seed}", {0: [0, 0], 4: [seed, 2]}) for seed in range(3)]
    other = seed_run("b", {4: [5, 7]})
    (tmp_path / "latest").symlink_to(runs[2])
    once, twice = (compare([other], group, "--json") for group in (runs, [*runs, runs[0], tmp_path / "latest"]))
    assert once["differences"] == twice["differences"] and once["runs"] == twice["runs"]
    assert sum("counts once" in warning for warning in twice["warnings"]) == 2
    assert once["warnings"] == [
        "The first group is one run. The interval is about that model, and not about its other seeds."
    ]
    assert f"Step 4 of {runs[0]} is in both groups" in compare(runs, [other, runs[0]], status=2)
    assert compare(runs, runs, "--steps", "0", "last", "--json")["differences"][0]["difference"] == 1.5


def test_a_group_is_taken_at_the_latest_step_that_its_runs_share(seed_run, compare):
    def steps_of(*group):
        comparison = compare([base], group, "--json")
        return [run["step"] for run in comparison["runs"][1:]], " ".join(comparison["warnings"])

    base = seed_run("base", {0: [0, 0]})
    ahead, behind, other, fresh = (
        seed_run(f"to{steps[-1]}", {step: [step, 1] for step in steps}) for steps in ([0, 2, 4], [0, 2], [0, 3], [0])
    )
    steps, warnings = steps_of(ahead, behind)
    assert steps == [2, 2] and f"Further on: {ahead}." in warnings
    steps, warnings = steps_of(ahead, other)
    assert steps == [4, 3] and "each gives its last" in warnings
    assert f"{fresh} has not been evaluated since it began" in compare([base], [ahead, fresh], status=2)
    assert f"{behind} has no evaluation of step 4" in compare([base], [ahead, behind], "--steps", "0", "4", status=2)


def test_the_step_at_which_forks_began_is_not_taken_for_a_result(seed_run, compare):
    base = seed_run("base", {0: [0, 0]})
    forks = [seed_run(f"fork{last}", {10: [1, 1], last: [2, 2]}, start=10) for last in (12, 13, 10)]
    assert [run["step"] for run in compare([base], forks[:2], "--json")["runs"]] == [0, 12, 13]
    assert f"{forks[2]} has not been evaluated since" in compare([base], forks, status=2)
    assert "add --steps 10 last" in compare(forks[:1], forks[:1])


def test_members_that_differ_in_more_than_the_seed_or_not_in_it_are_named(seed_run, compare):
    def run(name, lr=1e-6, **recipe):
        return seed_run(name, {1: [0, 1]}, optimizer={"lr": lr}, **recipe)

    first = [run("a0"), run("a1"), run("odd", lr=1e-5, rewards=[{"url": "http://me:hunter2@localhost"}])]
    second = [run("b0", 1, seed=7), run("b1", 1), run("copy", 1, seed=7)]
    assert compare(first, second, "--json")["warnings"] == [
        f"{first[2]} differs from {first[0]} in more than the seed: optimizer.lr, rewards.url.",
        f"{second[0]} and {second[2]} have the same seed, so the interval may be too narrow.",
    ]


@pytest.mark.parametrize("runs", [["a"], ["a", "b", "c", "d"]])
def test_any_number_of_runs_but_two_needs_the_flag(runs, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["compare", *runs])
    assert "with --vs between them" in capsys.readouterr().err


def test_a_held_out_sets_own_settings_are_recorded():
    from tests.support.scoring import recipe

    def settings(**own):
        return eval_settings(recipe({"verifier": "math"}, data={"eval": {"hard": {"path": "a.jsonl", **own}}}), {})

    own = settings(max_new_tokens=9, system_prompt="Be brief.", environment={"tools": ["a.py:f"], "max_turns": 3})
    assert {key: own[key] for key in own.keys() - settings().keys()} == {
        "data.eval.hard.max_new_tokens": 9,
        "data.eval.hard.system_prompt": "Be brief.",
        "data.eval.hard.environment": own["data.eval.hard.environment"] | {"tools": ["f"], "max_turns": 3},
    }
