"""What training runs and `rlhf eval` leave in their folders, on a tiny model."""

import json
import os
import shutil
import signal
from statistics import fmean

import pytest

import rlhf
from rlhf import cli
from rlhf.episodes.rollouts import Rollouts
from rlhf.runs.folder import RunFolder
from tests.support.rewards import low_words
from tests.support.runs import ROOT, command, finish, live_settings, merge, read_rows, start, write_recipe, write_rows

ODD = '\udc80 \x00 \u2028 "step": 99, \n```\n<b>'
HELD_OUT = [
    {"prompt": "w5 w6", "answer": "1", "level": 1},
    {"prompt": "w7 " * 30, "answer": "2", "level": 2},  # overlong
    {"prompt": [{"role": "user", "content": "w8"}], "answer": "3", "level": 3},
    {"prompt": "w9 w30", "answer": "4", "level": 4},
]
FIELDS = ["step", "set", "row", "greedy", "prompt", "response", "reward", "correct", "failure", "details"]
FIELDS += ["reference", "rewards", "length", "truncated"]


def shaped(completions, log_extra, **_):
    log_extra("note", [ODD] * len(completions))
    return [
        0.2 + share for share in low_words([one if isinstance(one, str) else one[0]["content"] for one in completions])
    ]


def settings_in(folder, model, **sections):
    own = {
        "data": {"eval": write_rows(folder / "held_out.jsonl", HELD_OUT), "max_prompt_tokens": 20},
        "rewards": [{"function": f"{__file__}:shaped"}],
        "eval": {"samples_per_prompt": 3, "every": 1},
        "train": {"steps": 2, "checkpoint_every": 1},
    }
    return live_settings(model, folder, **merge(own, sections))


def train(settings, *overrides):
    return rlhf.train(rlhf.load_recipe(settings, list(overrides)))


def evaluate(settings, *overrides, rewards=None):
    return rlhf.evaluate(rlhf.load_recipe(settings, list(overrides)), rewards)


def files_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    settings = settings_in(tmp_path_factory.mktemp("finished"), tiny())
    return settings, train(settings)


@pytest.fixture
def copied(finished, tmp_path):
    folder = shutil.copytree(finished[1], tmp_path / "copy")
    return finished[0] | {"output_dir": str(folder)}, folder


def test_every_response_has_a_row_at_its_place_in_the_source(finished):
    rows = read_rows(finished[1] / "eval_samples.jsonl")
    assert all(list(row) == FIELDS for row in rows)
    assert [(row["step"], row["greedy"], row["row"]) for row in rows] == [
        (step, greedy, row) for step in range(3) for greedy, count in ((True, 1), (False, 3))
        for row in (0, 2, 3) for _ in range(count)
    ]  # fmt: skip
    for row in rows:
        source = HELD_OUT[row["row"]]
        assert (row["set"], row["prompt"], row["reference"]) == ("eval", source["prompt"], source["answer"])
        assert row["reward"] == row["rewards"]["shaped"] == 0.2 + low_words([row["response"]])[0]
        assert row["details"] == {"shaped/note": ODD}
    assert not list(finished[1].glob(".eval*"))


def test_a_bonus_makes_the_reward_the_headline_and_the_figures_are_the_rows(finished):
    responses = read_rows(finished[1] / "eval_samples.jsonl")
    for row in read_rows(finished[1] / "eval.jsonl"):
        assert list(row) == ["step", "fingerprint", "metric", "sets"] and row["metric"] == "reward"
        figures = row["sets"]["eval"]["sampled"]
        mean = fmean(one["reward"] for one in responses if one["step"] == row["step"] and not one["greedy"])
        assert figures["reward"] == pytest.approx(mean * 3 / 4) == fmean(figures["intervals"]["reward/shaped"])


@pytest.mark.parametrize(("rows_kept", "torn"), [(24, 0), (29, 40), (36, 0)])
def test_a_run_that_was_killed_in_an_evaluation_resumes_to_the_same_rows(copied, rows_kept, torn, capsys):
    """As a kill leaves it: step 2 has its checkpoint, a draft, any part of its responses, and no figures."""
    settings, folder = copied
    logs = {name: (folder / name).read_bytes() for name in ("eval.jsonl", "eval_samples.jsonl", "eval_settings.jsonl")}
    figures, responses = (logs[name].splitlines(keepends=True) for name in ("eval.jsonl", "eval_samples.jsonl"))
    (folder / "eval.jsonl").write_bytes(b"".join(figures[:2]) + figures[2][:torn])
    (folder / "eval_samples.jsonl").write_bytes(b"".join(responses[:rows_kept]) + responses[-1][:torn])
    (folder / ".eval_samples.jsonl.draft").write_bytes(b"".join(responses[24:27]))
    train(settings)
    assert {name: (folder / name).read_bytes() for name in logs} == logs
    before, after = (row["sets"]["eval"]["sampled"]["reward"] for row in read_rows(folder / "eval.jsonl")[::2])
    output = capsys.readouterr().out
    assert f"Held-out sampled reward (eval): {before:.3f} before, {after:.3f} after" in output
    assert f"sampled reward {after:.3f} [" in output and "100.0%" not in output


def dies_in_the_last_evaluation(completions, log_extra, trainer_state, **_):
    if os.environ.get("DIE") and trainer_state.global_step == 2 and len(completions) == 9:
        os.kill(os.getpid(), signal.SIGKILL)
    return shaped(completions, log_extra)


@pytest.mark.integration
def test_a_real_kill_between_the_greedy_and_the_sampled_responses(finished, tmp_path):
    rewards = [{"function": f"{__file__}:dies_in_the_last_evaluation", "name": "shaped"}]
    settings = finished[0] | {"output_dir": str(tmp_path / "run"), "rewards": rewards}
    recipe = write_recipe(tmp_path / "recipe.yaml", settings)
    status, output = finish(start(command("train", recipe), env={"DIE": "1", "PYTHONPATH": str(ROOT)}))
    assert status == -signal.SIGKILL, output
    assert read_rows(train(settings) / "eval_samples.jsonl") == read_rows(finished[1] / "eval_samples.jsonl")


@pytest.mark.parametrize(("evaluated", "step", "kept"), [([0], 5, [0]), ([], 5, []), ([0, 5], 0, []), ([0, 5], 4, [0])])
def test_rewinding_keeps_the_responses_of_finished_evaluations(tmp_path, evaluated, step, kept):
    write_rows(tmp_path / "eval.jsonl", [{"step": at, "sets": {"step": {}}} for at in evaluated])
    write_rows(tmp_path / "eval_samples.jsonl", [{"step": 0}, {"step": 5}])
    folder = RunFolder(tmp_path)
    folder.config.touch()
    folder.note_written(folder.config)  # or the logs would be the user's
    folder.rewind(step)
    assert [row["step"] for row in read_rows(tmp_path / "eval_samples.jsonl")] == kept


@pytest.mark.integration
def test_rlhf_eval_in_a_runs_folder_changes_none_of_it_and_keeps_its_own_files_apart(copied, capsys):
    settings, folder = copied
    before, trained = files_of(folder), read_rows(folder / "eval_samples.jsonl")
    for model, step in ((settings["model"]["name"], 0), (folder / "model", 2)):
        evaluate(settings, f"model.name={model}")
        own = [row | {"step": step} for row in read_rows(folder / "rlhf-eval/eval_samples.jsonl")]
        assert own == [row for row in trained if row["step"] == step]
    assert files_of(folder).items() >= before.items()
    assert (folder / "eval.json").read_text() == (folder / "rlhf-eval/eval.json").read_text()

    capsys.readouterr()
    assert cli.main(["compare", str(folder), str(folder / "rlhf-eval"), "--json"]) == 0
    comparison = json.loads(capsys.readouterr().out)
    assert [warning.endswith("1 of 4 prompts were dropped.") for warning in comparison["warnings"]] == [True, True]
    assert [one["difference"] for one in comparison["differences"]] == [0, 0]

    train(settings, "train.steps=3", "eval.temperature=0.5")
    rows = read_rows(folder / "eval_samples.jsonl")
    assert rows[:36] == trained and [row["step"] for row in rows[36:]] == [3] * 12
    assert cli.main(["compare", str(folder), str(folder), "--steps", "0", "last"]) == 0
    assert "eval.temperature is 1.0 in the first, 0.5 in the second" in capsys.readouterr().out


def test_a_run_that_starts_where_rlhf_eval_wrote_keeps_those_files(tiny, tmp_path):
    settings, folder = settings_in(tmp_path, tiny(), train={"steps": 1}), tmp_path / "run"
    evaluate(settings, f"model.name={tiny(seed=1)}")
    before = {name: text for name, text in files_of(folder).items() if name.name != ".lock"}
    train(settings)
    assert files_of(folder / "rlhf-eval") == before and len(before) == 4
    assert [row["step"] for row in read_rows(folder / "eval_samples.jsonl")] == [0] * 12 + [1] * 12


def test_a_failed_rlhf_eval_leaves_the_last_one_whole(tiny, tmp_path):
    def fails_when_sampled(completions, **_):
        return [1 / (len(completions) == 3)] * len(completions)

    settings = settings_in(tmp_path, tiny())
    evaluate(settings)
    before = files_of(tmp_path / "run")
    with pytest.raises(rlhf.RunError, match="ZeroDivisionError"):
        evaluate(settings, rewards=[fails_when_sampled])
    assert files_of(tmp_path / "run") == before


def test_pass_rates_are_filtered_as_the_manual_shows_and_then_trained_on(tiny, tmp_path, monkeypatch):
    def by_level(completions, level, **_):
        """Level 1 is always solved, level 3 once in three, and level 4 cannot be scored."""
        return [{1: 1, 3: 2 * (at % 3 == 0), 4: None}[each] for at, each in enumerate(level)]

    monkeypatch.chdir(tmp_path)
    settings = settings_in(tmp_path, tiny(), output_dir="runs/rates")
    evaluate(settings, rewards=[by_level])
    expected = [(0, 1, 1, 3), (2, 1 / 3, 2 / 3, 3), (3, None, None, 0)]
    assert read_rows("runs/rates/pass_rates.jsonl") == [
        HELD_OUT[row]
        | {"eval_set": "eval", "eval_row": row, "pass_rate": rate, "mean_reward": mean, "scored_samples": n}
        for row, rate, mean, n in expected
    ]
    exec((ROOT / "docs/reference/evaluation.md").read_text().partition("# keep_useful.py")[2].partition("```")[0], {})
    run = train(settings, "output_dir=runs/next", "data.train=useful.jsonl", "data.eval=null", "train.steps=1")
    assert [(row["prompt"], row["reference"]) for row in read_rows(run / "rollouts.jsonl")] == [
        (HELD_OUT[2]["prompt"], "3")
    ] * 16


def test_the_sampling_keys_reach_sampled_tasks_only_and_a_round_at_a_time(tiny, tmp_path, monkeypatch):
    def recording(self, tasks, on_finished):
        rounds.append(tasks)
        return start_round(self, tasks, on_finished)

    rounds, start_round = [], Rollouts.start
    monkeypatch.setattr(Rollouts, "start", recording)
    monkeypatch.setattr("rlhf.evaluation.evaluator.PROMPTS_PER_ROUND", 2)
    evaluate(settings_in(tmp_path, tiny(), eval={"temperature": 0.6, "top_p": 0.9, "top_k": 5}))
    greedy, sampled = (0, 1, None), (0.6, 0.9, 5)
    assert [[(task.temperature, task.top_p, task.top_k) for task in tasks] for tasks in rounds] == [
        [greedy] * 2, [greedy], [sampled] * 6, [sampled] * 3
    ]  # fmt: skip
    assert [row["eval_row"] for row in read_rows(tmp_path / "run/pass_rates.jsonl")] == [0, 2, 3]


class TwoTurns:
    def reset(self, prompt):
        self.turns = 0

    def step(self, message):
        self.turns += 1
        return rlhf.Reply("w7", done=self.turns == 2, reward=0.25)


def test_a_multi_turn_response_has_its_messages(tiny, tmp_path):
    rollout = {"environment": {"factory": "tests.support.user_code:TwoTurns"}, "max_new_tokens": 80, "stop": ["w"]}
    data = {"eval": write_rows(tmp_path / "one.jsonl", HELD_OUT[:1])}
    evaluate(settings_in(tmp_path, tiny(), rollout=rollout, rewards=[], data=data))
    rows = read_rows(tmp_path / "run/eval_samples.jsonl")
    assert all(list(row) == [*FIELDS, "messages"] and row["messages"][0]["role"] == "assistant" for row in rows)
    assert max(len(row["messages"]) for row in rows) >= 3


@pytest.mark.parametrize(
    ("verb", "override", "message"),
    [
        *((verb, "eval.metric=reward/shapd", "Choose from accuracy, reward, reward/shaped.")
          for verb in ("train", "eval", "check")),
        ("eval", "eval.metric=loss", "should be accuracy, reward or reward/NAME"),
        ("train", "eval.endpoint=http://127.0.0.1:9/v1", "eval.endpoint is for `rlhf eval`"),
        *(("check", f"eval.endpoint={url}", "should look like http://host:8000/v1") for url in (
            "host:8000/v1", "ftp://host/v1", "http:///v1", "http://host:port/v1",
            "'http://a b/v1'", "'http://[::1'", "''",
        )),
    ],
)  # fmt: skip
def test_mistakes_are_refused_before_a_model_or_a_folder_is_opened(tmp_path, capsys, verb, override, message):
    recipe = write_recipe(tmp_path / "recipe.yaml", settings_in(tmp_path, tmp_path / "no model"))
    assert cli.main([verb, recipe, override]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_the_metric_may_name_a_reward_that_is_passed_later_and_then_decides_what_passes(tiny, tmp_path, capsys):
    def fine(completions, **_):
        return [-0.125] * len(completions)

    evaluate(settings_in(tmp_path, tiny(), eval={"metric": "reward/fine"}), rewards=[shaped, fine])
    assert "greedy reward/fine -0.125, sampled" in capsys.readouterr().out
    assert json.loads((tmp_path / "run/eval.json").read_text())["metric"] == "reward/fine"
    assert {(row["pass_rate"], row["mean_reward"] > 0) for row in read_rows(tmp_path / "run/pass_rates.jsonl")} == {
        (0, True)
    }


def test_trackers_get_responses_of_steps_and_of_evaluations(tiny, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "DATA_DIR": str(tmp_path / "wandb")}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    both = ["tensorboard", "wandb"]
    folder = train(settings_in(tmp_path, tiny(), trackers=both, log={"responses_to": both}, train={"steps": 1}))
    greedy = [row for row in read_rows(folder / "eval_samples.jsonl") if row["greedy"]]
    best = max(read_rows(folder / "rollouts.jsonl")[:4], key=lambda row: row["reward"])

    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    trained, held_out = (
        {
            event.step: event.tensor_proto.string_val[0].decode()
            for event in events.Tensors(f"responses/{name}/text_summary")
        }
        for name in ("train", "eval/eval")
    )
    assert best["prompt"] in trained[1] and f"reward {best['reward']:g}" in trained[1]
    assert all(f"```\n{row['response']}\n```" in held_out[row["step"]] for row in greedy)

    tables = [json.loads(path.read_text()) for path in (folder / "wandb").glob("offline-*/files/**/*.table.json")]
    assert [table["columns"] for table in tables] == [["prompt", "response", "reward"]] * len(tables)
    cells = [row for table in tables for row in table["data"]]
    assert all([row["response"], row["reward"]] in [cell[1:] for cell in cells] for row in greedy)
    assert [best["prompt"], best["reward"]] in [cell[::2] for cell in cells]
