import pytest

import rlhf
from rlhf.evaluation.figures import wilson_interval
from rlhf.reporting.health import HealthMonitor, RewardHackMonitor
from tests.support.mixes import mix_settings
from tests.support.runs import live_settings, write_rows
from tests.support.samples import recipe
from tests.support.scoring import sample


def step(*cases):
    samples = [sample(response, reference) for response, reference, _ in cases]
    for group, (each, case) in enumerate(zip(samples, cases, strict=True)):
        each.group, each.reward = group, case[2]
    return samples


def test_one_response_that_wins_on_many_prompts_is_named_once():
    watch = RewardHackMonitor()
    warnings = [list(watch.after_step(step(("1 2 3", n, 1), (str(n), n, 1), ("1 2 3", -n, 0)))) for n in range(1, 8)]
    assert list(map(len, warnings)) == [0, 0, 0, 0, 1, 0, 0] and "'1 2 3'" in warnings[4][0]


def test_a_right_answer_that_many_prompts_share_is_no_hack():
    assert not list(RewardHackMonitor().after_step(step(*[("A", "A", 1), ("B", "B", 1)] * 20)))


@pytest.mark.parametrize(("accuracy", "slope", "warns"), [(0.3, 1, True), (0.55, 1, False), (0.3, -1, False)])
def test_reward_that_rises_as_held_out_accuracy_falls(accuracy, slope, warns):
    results = {
        at: {"eval": {"greedy": {"accuracy": value, "interval": wilson_interval(value, 100)}}}
        for at, value in ((0, 0.4), (10, 0.6), (20, accuracy))
    }
    warnings = list(RewardHackMonitor().after_evaluation(results, {at: slope * at / 20 for at in range(1, 21)}))
    assert ["since step 10" in warning for warning in warnings] == [True] * warns


@pytest.mark.integration
def test_a_run_warns_of_both(tiny, tmp_path, capsys):
    def gamed(completions, answer, trainer_state):
        done = trainer_state.global_step
        return [
            float(not done) if right == "held" else done + (text == "w5")
            for text, right in zip(completions, answer, strict=True)
        ]

    held_out = write_rows(tmp_path / "eval.jsonl", [{"prompt": f"w{n}", "answer": "held"} for n in range(5, 15)])
    settings = live_settings(
        tiny(), tmp_path, data={"eval": held_out}, rollout={"max_new_tokens": 1, "samples_per_prompt": 64}
    )
    rlhf.train(rlhf.load_recipe(settings), [gamed])
    output = capsys.readouterr().out
    assert "One response wins" in output and "fell from 100.0% to 0.0%" in output


@pytest.mark.parametrize(
    ("name", "healthy", "sick", "words"),
    [
        ("flat_group_fraction", 0.5, 1.0, "groups are flat"),
        ("truncated_fraction", 0.5, 0.97, "rollout.max_new_tokens"),
        ("entropy", 2.0, 0.03, "collapsed"),
        ("token_mult_prob_error", 1.02, 1.5, "disagree"),
    ],
)
def test_a_lasting_problem_is_warned_of_once(name, healthy, sick, words):
    health = HealthMonitor(recipe())
    warnings = [health.warnings({name: value}) for value in (healthy, healthy, *[sick] * 6)]
    assert not any(warnings[:2])
    assert [words in warning for step in warnings for warning in step] == [True]


def test_truncation_names_the_limits_of_the_training_sources_alone(tmp_path):
    health = HealthMonitor(rlhf.load_recipe(mix_settings("model", tmp_path)))
    [warning] = [warning for _ in range(8) for warning in health.warnings({"truncated_fraction": 1.0})]
    assert "data.train.1.environment.max_turns=2" in warning and "data.eval" not in warning
