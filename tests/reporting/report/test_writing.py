import json
import random
import re
import subprocess
import sys
import tracemalloc
from itertools import pairwise

import pytest

from rlhf.reporting.report.excerpts import GroupSampler
from rlhf.reporting.report.page import write_report
from rlhf.runtime.errors import InputError


def data_in(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page.read_text(encoding="utf-8"))[1])


def test_the_command_writes_a_page_without_torch(make_run, tmp_path):
    script = "import sys, rlhf.cli; sys.exit(rlhf.cli.main() or 'torch' in sys.modules)"
    out = tmp_path / "new folder" / "page.html"
    subprocess.run([sys.executable, "-c", script, "report", make_run(rollouts=[{}]), "--out", out], check=True)
    assert data_in(out)["runs"][0]["metrics"] == {"reward/mean": [0.5]}


def test_what_is_no_run_is_refused(make_run, report_of, tmp_path):
    run = make_run("runs/a")
    checkpoint = make_run("runs/a/checkpoints/step-1", metrics=None)
    (checkpoint / "state.json").write_text("{}")
    for path, message in (
        (tmp_path / "missing", "missing is not a folder"),
        (run / "metrics.jsonl", "metrics.jsonl is not a folder"),
        (checkpoint, "step-1 is not a run folder"),
        (run.parent, r"For the runs inside it, give .*runs/\*"),
    ):
        with pytest.raises(InputError, match=message):
            report_of(run, path)
    assert not (tmp_path / "report.html").exists()


def test_out_never_replaces_a_file_of_a_run(make_run, tmp_path):
    run = make_run(rollouts=[{}], evaluations=[])
    before = {path: path.read_bytes() for path in run.iterdir()}
    (tmp_path / "link.html").symlink_to(run / "metrics.jsonl")
    (tmp_path / "folder.html").mkdir()
    for out in (*before, run, run / "metrics.jsonl" / "a.html", tmp_path / "link.html", tmp_path / "folder.html"):
        with pytest.raises(InputError, match="--out"):
            write_report([run], out)
    write_report([run], run / "report.html")
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("log", ["metrics.jsonl", "rollouts.jsonl", "eval.jsonl"])
@pytest.mark.parametrize("damage", ['{"step": 1, "rew', "[1]", '{"loss": 1}'])
def test_a_damaged_row_is_named(make_run, report_of, log, damage):
    run = make_run(rollouts=[{}], evaluations=[{"step": 0, "sets": {}}])
    row = (run / log).read_text()
    (run / log).write_text(f"{row}{damage}\n{row}")
    with pytest.raises(InputError, match=f"{log}, line 2 is damaged"):
        report_of(run)


@pytest.mark.parametrize("text", ["a: [", "- 1", ""])
def test_a_damaged_recipe_is_named(make_run, report_of, text):
    run = make_run()
    (run / "config.yaml").write_text(text)
    with pytest.raises(InputError, match=r"config\.yaml is not"):
        report_of(run)


def test_a_step_that_is_still_being_written_is_left_out(make_run, report_of):
    run = make_run(rollouts=[{}, {}, {"step": 2}], evaluations=[])
    for log in run.glob("*.jsonl"):
        log.write_text(log.read_text() + '{"step": 2, "rew')
    [shown] = data_in(report_of(run))["runs"]
    assert shown["steps"] == [1]
    assert [(step["step"], len(step["groups"][0]["responses"])) for step in shown["sampled"]] == [(1, 2)]


def test_logs_saved_by_an_editor_read_the_same(make_run, report_of):
    run = make_run(metrics=[{"step": 1, "kl": 1}, {"step": 2, "kl": 2}], rollouts=[{}, {"step": 2}])
    clean = data_in(report_of(run))
    for log in run.glob("*.jsonl"):
        log.write_bytes(log.read_text().strip().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert data_in(report_of(run)) == clean


def test_runs_with_one_folder_name_are_told_apart(make_run, report_of):
    runs = [make_run(name) for name in ("a/x/run", "b/x/run", "y/run", "other")]
    names = [run["name"] for run in data_in(report_of(*runs, runs[0] / ".." / "run"))["runs"]]
    assert names == ["a/x/run", "b/x/run", "y/run", "other"]


def test_secrets_do_not_reach_the_page(make_run, report_of):
    run = make_run()
    recipe = {
        "rewards": [
            {"url": ["http://me:hunter1@a:8000", "https://:p@ss hunter2@b/v1", "http://hunter3@c"]},
            {"options": {"url": "http://me:hun/hunter4@d/v1?key=hunter5", "api_key": "hunter6", "max_tokens": 512}},
        ],
        "rollout": {"vllm": {"args": ["--api-key", "hunter7", "--hf-token=hunter8", "--max-model-len", "99"]}},
        "data": {"train": "hf://datasets/me/set@main", "answer_key": "answer", "eos_token": "</s>"},
    }
    (run / "config.yaml").write_text(json.dumps(recipe))
    page = report_of(run, make_run("other"))
    assert "hunter" not in page.read_text(encoding="utf-8")
    assert data_in(page)["runs"][0]["recipe"] == {
        "rewards.0.url": '["http://***@a:8000", "https://***@b/v1", "http://***@c"]',
        "rewards.1.options.url": "http://***@d/v1?***",
        "rewards.1.options.api_key": "***",
        "rewards.1.options.max_tokens": "512",
        "rollout.vllm.args": '["--api-key", "***", "--hf-token=***", "--max-model-len", "99"]',
        **{f"data.{key}": value for key, value in recipe["data"].items()},
    }


def test_families_are_named_for_what_sets_them_apart(make_run, report_of):
    settings = [("grpo", 0.1, 0), ("dr_grpo", 0.1, 0), ("grpo", 0.1, 1), ("grpo", 0.2, 0)]
    runs = [
        make_run(str(index), [f"algorithm.name={name}", f"optimizer.lr={lr}", f"seed={seed}"])
        for index, (name, lr, seed) in enumerate(settings)
    ]
    assert data_in(report_of(*runs))["families"] == [
        {"name": "grpo, optimizer.lr=0.1", "runs": [0, 2]},
        {"name": "dr_grpo, optimizer.lr=0.1", "runs": [1]},
        {"name": "grpo, optimizer.lr=0.2", "runs": [3]},
    ]


def test_runs_without_a_recipe_are_not_averaged(make_run, report_of):
    runs = [make_run("a"), make_run("b")]
    for run in runs:
        (run / "config.yaml").unlink()
    assert data_in(report_of(*runs))["families"] == [{"name": "a", "runs": [0]}, {"name": "b", "runs": [1]}]


@pytest.mark.parametrize("seed", range(20))
def test_sampled_groups_are_whole_and_those_of_their_step(make_run, seed):
    rng = random.Random(seed)
    steps = list(range(1, rng.randint(2, 40)))
    rows = [
        {"step": step, "group": rng.choice([0, 1, "1", "x"]), "response": f"{step}/{index}" + "é" * rng.randrange(400)}
        for step in steps
        for index in range(rng.randrange(9))
    ]
    expected = {}
    for row in rows:
        expected.setdefault(row["step"], {}).setdefault(row["group"], []).append(row["response"])
    log = make_run(rollouts=rows) / "rollouts.jsonl"

    assert [entry["step"] for entry in GroupSampler(log, 10**9).sample(steps)] == list(expected)
    for characters in (10**9, rng.randrange(1, 20_000)):
        for entry in GroupSampler(log, characters).sample(steps):
            groups = list(expected[entry["step"]].values())
            texts = [[response["messages"][0]["text"] for response in group["responses"]] for group in entry["groups"]]
            assert entry["total"] == len(groups)
            assert texts == (groups if characters == 10**9 else groups[: len(texts)])


def test_a_long_run_is_sampled_from_end_to_end_in_little_memory(make_run):
    steps = range(1, 1001)
    rows = ({"step": step, "group": index // 2, "response": "x" * 1000} for step in steps for index in range(16))
    log = make_run(rollouts=rows) / "rollouts.jsonl"
    tracemalloc.start()
    sampled = GroupSampler(log, 100_000).sample(steps)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    shown = [entry["step"] for entry in sampled]
    assert (shown[0], shown[-1]) == (1, 1000)
    assert max(after - before for before, after in pairwise(shown)) <= 128
    assert len(json.dumps(sampled)) < 110_000
    assert peak < log.stat().st_size / 20


def test_a_very_long_text_keeps_its_ends_and_says_what_is_missing(make_run):
    log = make_run(rollouts=[{"response": "start" + "x" * 49_992 + "end"}]) / "rollouts.jsonl"
    [message] = GroupSampler(log, 1).sample([1])[0]["groups"][0]["responses"][0]["messages"]
    assert re.fullmatch(r"startx{9995}\n\[… 30,000 characters left out of the report …\]\nx{9997}end", message["text"])
