"""`rlhf compare`, on folders whose differences are known."""

import json
import random
import subprocess
import sys
from statistics import fmean

import pytest

from rlhf import cli
from rlhf.evaluation.comparability import eval_settings
from rlhf.evaluation.compare import compare
from tests.support.runs import ROOT, write_rows


def responses(rewards, step=0, name="eval", greedy=False):
    """`rewards` holds each prompt's, by the prompt or by the prompt and its reference."""
    return [
        {"step": step, "set": name, "row": row, "greedy": greedy, "prompt": key if isinstance(key, str) else key[0],
         "response": f"said {reward}", "reward": reward, "details": {},
         "reference": None if isinstance(key, str) else key[1], "rewards": {"judge": reward and 2 * reward}}
        for row, (key, own) in enumerate(rewards.items()) for reward in own
    ]  # fmt: skip


@pytest.fixture
def folder(tmp_path):
    def write(name, rows, **logs):
        (tmp_path / name).mkdir(exist_ok=True)
        for log, own in ({"eval_samples": rows} | logs).items():
            write_rows(tmp_path / name / f"{log}.jsonl", own)
        return tmp_path / name

    return write


@pytest.fixture
def run(capsys):
    def command(*arguments, status=0):
        assert cli.main(["compare", *map(str, arguments)]) == status
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out) if "--json" in arguments else output.out

    return command


def test_a_worked_example_in_another_order_and_under_another_name(folder, run):
    """The differences 1, 0.5, 0, -0.5 and 1 have the mean 0.4, and their deviations' squares add up to 1.7."""
    first = folder("a", responses({"p": [0, 0], "q": [0, 1], "r": [1, 1], "s": [1, 0], "t": [0, 0], "gone": [1, 1]}))
    second = folder("b", responses({"t": [1, 1], "s": [0, 0], "r": [1, 1], "q": [1, 1], "p": [1, 1]}, name="new"))
    comparison = run(first, second, "--json")
    radius = 2.7764 * (1.7 / 4 / 5) ** 0.5  # Student's t for 4 degrees of freedom
    assert comparison["differences"] == [{
        "set": "eval / new", "mode": "sampled", "prompts": 5, "first": 0.4, "second": 0.8, "difference": 0.4,
        "interval": pytest.approx([0.4 - radius, 0.4 + radius]), "better": 3, "worse": 1,
        "worst": [{"prompt": "s", "first": {"row": 3, "value": 0.5, "response": "said 1"},
                   "second": {"row": 1, "value": 0, "response": "said 0"}}],
    }]  # fmt: skip
    text = run(first, second)
    for words in ("5 prompts are shared, of 6 and 5", "accuracy 40.0% -> 80.0%", "3 better, 1 worse, 1 the same"):
        assert words in text
    assert "difference +40.0 points, 95% interval [-40.9, +120.9]: too few prompts changed" in text


@pytest.mark.integration
def test_the_interval_covers_the_true_difference_95_times_in_100(folder):
    """Each set is one trial. Prompts vary far more than the models do, so an unpaired interval would always cover."""
    rng, rows = random.Random(0), ([], [])
    for trial in range(400):
        chances = [rng.choice([0.02, 0.4, 0.88]) for _ in range(25)]
        for own, gain in zip(rows, (0, 0.1), strict=True):
            drawn = {f"{trial} {at}": [int(rng.random() < p + gain) for _ in "12"] for at, p in enumerate(chances)}
            own += responses(drawn, name=str(trial))
    found = compare([[folder("a", rows[0])], [folder("b", rows[1])]], [None, None], None, 0)["differences"]
    assert len(found) == 400
    assert 0.925 < fmean(low < 0.1 < high for low, high in (one["interval"] for one in found)) < 0.975


@pytest.mark.parametrize(
    ("gains", "verdict"),
    [
        ([0.1, 0.2], "second is better"),
        ([-0.1, -0.2], "second is worse"),
        ([0.1, -0.1], "no clear"),
        ([0], "no prompt"),
    ],
)
def test_graded_rewards_are_compared_as_rewards(folder, run, gains, verdict):
    first = folder("a", responses({str(at): [at + 1.0] for at in range(12)}))
    second = folder("b", responses({str(at): [at + 1 + gains[at % len(gains)]] for at in range(12)}))
    assert "reward 6.500 ->" in (text := run(first, second)) and verdict in text
    [found] = run(first, second, "--metric", "reward/judge", "--worst", "2", "--json")["differences"]
    assert found["difference"] == pytest.approx(2 * fmean(gains))
    assert len(found["worst"]) == 2 * (min(gains) < 0)


def test_repeats_of_a_prompt_are_told_apart_by_their_references(folder, run):
    first = folder("a", responses({("guess", 1): [1], ("guess", 2): [0], ("guess", 3): [0], ("mended", 1): [1]}))
    second = folder("b", responses({("guess", "2"): [0], ("guess", "1"): [1], ("guess", 4): [1], ("mended", 2): [1]}))
    assert "0 better, 0 worse, 3 the same" in (text := run(first, second)) and "reference differs for 1 of" in text


def test_steps_are_chosen_among_finished_evaluations(folder, run):
    rows = [row for step in (0, 5, 10, 15) for row in responses({"p": [step / 10], "q": [2.0]}, step)]
    figures = [{"step": step, "metric": "reward", "sets": {"eval": {"sampled": {"samples": 2}}}} for step in (0, 5, 10)]
    one = folder("a", rows[:-1], eval=figures)
    with (one / "eval_samples.jsonl").open("a") as file:
        file.write('{"ste')
    for steps, difference in ((("0", "last"), 0.5), (("10", "5"), -0.25)):
        assert run(one, one, "--steps", *steps, "--json")["differences"][0]["difference"] == difference
    assert "step 10" in (text := run(one, one)) and "same evaluation" in text
    assert "no evaluation of step 15. It has 0, 5, 10." in run(one, one, "--steps", "0", "15", status=2)
    assert "had 2 sampled responses to eval, and it holds 1" in run(folder("a", rows[:5]), one, status=2)
    assert "no response of step 0" in run(folder("a", rows[2:]), one, "--steps", "0", "5", status=2)


@pytest.mark.parametrize(("name", "text"), [("config.yaml", ""), ("eval.jsonl", ""), ("eval.jsonl", '{"step": 0, "se')])
def test_a_runs_first_evaluation_counts_only_once_it_is_finished(folder, run, name, text):
    whole, half = folder("a", responses({"p": [1], "q": [0]})), folder("b", responses({"p": [1]}))
    (half / name).write_text(text)
    assert "no finished evaluation" in run(whole, half, status=2)


def test_files_that_were_saved_again_on_windows_give_the_same_result(folder, run):
    figures = [{"step": 0, "metric": "reward", "sets": {"eval": {"sampled": {"samples": 2}}}}]
    logs = {"eval": figures, "eval_settings": [{"step": 0, "settings": {}}]}
    folders = [folder(str(reward), responses({"p": [reward], "q": [0]}), **logs) for reward in (1, 0)]
    before = run(*folders)
    for path in (path for one in folders for path in one.iterdir()):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert run(*folders) == before


def test_sets_and_modes_that_only_one_has_are_named(folder, run):
    shared = responses({"p": [1]}, greedy=True)
    text = run(folder("a", shared + responses({"p": [1]}) + responses({"x": [1]}, name="own")), folder("b", shared))
    assert "own of" in text and "Only one has sampled" in text and "eval, greedy, 1 prompt:" in text


def test_unlike_settings_and_rewards_are_named_and_secrets_are_not(folder, run):
    from tests.support.scoring import recipe

    recipes = (
        recipe({"verifier": "math"}, {"function": "a.py:f"}, rollout={"temperature": 0.7}),
        recipe({"verifier": "math", "options": {"key": "secret"}}, {"function": "moved/a.py:f"},
               eval={"temperature": 0.7, "top_k": 5}),
    )  # fmt: skip
    folders = [
        folder(str(at), responses({"p": [1]}), eval_settings=[{"step": 0, "settings": eval_settings(one, {})}])
        for at, one in enumerate(recipes)
    ]
    sampling, rewards = run(*folders, "--json")["warnings"]
    assert "eval.top_k is null in the first, 5 in the second" in sampling and "rewards differ: rewards.math" in rewards
    assert "secret" not in (folders[1] / "eval_settings.jsonl").read_text()


def test_mistakes_get_clear_errors(folder, run, tmp_path):
    good = folder("good", responses({"p": [1], "q": [0]}))
    (tmp_path / "old").mkdir()
    write_rows(tmp_path / "old/eval.jsonl", [{"step": 0, "sets": {}}])
    cases = {
        "is not a folder": [tmp_path / "missing"],
        "older releases": [tmp_path / "old"],
        "Did you mean": [tmp_path],
        "no finished evaluation": [folder("empty", [])],
        "share no held-out prompt": [folder("other", responses({"z": [1]}))],
        "no scored response": [folder("unscored", responses({"p": [None]}))],
        "outages left 1 of 2 sampled responses unscored": [folder("crossed", responses({"p": [None], "q": [1]}))],
        "Choose from accuracy, reward, reward/judge": [good, "--metric", "loss"],
    }
    for message, arguments in cases.items():
        assert message in run(good, *arguments, status=2)


@pytest.mark.parametrize(
    "damage",
    [
        b'{"step": 0, "se',
        b"[]",
        b"\xff\xfe\x00",
        b'{"step": 0}',
        {"reward": "1"},
        {"reward": float("nan")},
        {"prompt": 3},
    ],
)
def test_a_damaged_row_is_named(folder, run, damage):
    first, second = responses({"p": [1], "q": [0]})
    path = folder("a", [first]) / "eval_samples.jsonl"
    path.write_bytes(
        path.read_bytes() + (json.dumps(second | damage).encode() if isinstance(damage, dict) else damage) + b"\n"
    )
    assert f"{path}, line 2 is damaged" in run(path.parent, path.parent, status=2)


def test_it_starts_without_pytorch_and_text_cannot_act_on_the_terminal(folder):
    odd = "\x1b[2J \udc80"
    folders = [folder(str(reward), responses({odd: [reward]}, name=odd)) for reward in (1, 0)]
    code = "import sys; from rlhf import cli; sys.exit(cli.main(sys.argv[1:]) or 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, "compare", *folders], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert r"row 0, 100.0% -> 0.0%: \x1b[2J \udc80" in done.stdout and "\x1b" not in done.stdout
