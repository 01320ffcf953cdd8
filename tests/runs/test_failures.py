import os
import random
import resource
import signal
import time

import psutil
import pytest

import rlhf
from rlhf.runtime.errors import describe_failure
from tests.support.checkpoints import assert_all_gone, start_stalled, wait_until
from tests.support.models import load, weights_of
from tests.support.runs import (
    command,
    finish,
    launcher,
    live_settings,
    make_rollouts,
    merge,
    read_rows,
    replay_settings,
    start,
    train,
    write_recipe,
    write_rows,
)  # fmt: skip

pytestmark = pytest.mark.integration


def test_ctrl_c_saves_the_finished_steps_and_the_console_stays_clean(stalling, tmp_path):
    settings, path = stalling
    process, _, family = start_stalled(command("train", path), tmp_path)
    os.killpg(process.pid, signal.SIGINT)
    status, output = finish(process, 120)
    assert status == 130
    assert all(line.startswith(("grpo on", "step ", "    ", "Stopped after step 2")) for line in output.splitlines()), (
        output
    )
    assert_all_gone(family)
    train(settings)
    train(merge(settings, {"output_dir": str(tmp_path / "whole")}))
    assert weights_of(tmp_path / "run/model").allclose(weights_of(tmp_path / "whole/model"), atol=1e-5)


@pytest.mark.slow
def test_sigterm_on_one_rank_makes_all_save(stalling, tmp_path):
    process, lead, family = start_stalled(launcher(2, "rlhf.train", stalling[1]), tmp_path)
    next(peer for peer in lead.parent().children() if peer != lead).terminate()
    assert "Stopped after step 2" in finish(process, 120)[1]
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000002"]
    assert_all_gone(family)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_a_nonfinite_gradient_is_skipped_and_stops_the_run_if_it_keeps_coming(tiny, tmp_path, stage):
    def with_nans(steps):
        rows = make_rollouts(load(tiny()), steps=7)
        nans = [row | {"sampler_logprobs": [None] * len(row["response_tokens"])} for row in rows]
        return write_rows(
            tmp_path / "rows.jsonl", [bad if row["step"] in steps else row for row, bad in zip(rows, nans, strict=True)]
        )

    def run(name, rollouts, steps):
        return train(replay_settings(tiny(), rollouts, tmp_path / name, train={"steps": steps, "zero_stage": stage}))

    bad, good = run("once", with_nans({1}), 2)
    assert (bad["nonfinite_updates"], "loss" in bad, good["nonfinite_updates"]) == (1, False, 0)
    second = [row | {"step": 1} for row in read_rows(tmp_path / "rows.jsonl") if row["step"] == 2]
    run("without", write_rows(tmp_path / "second.jsonl", second), 1)
    assert weights_of(tmp_path / "once/model").equal(weights_of(tmp_path / "without/model"))
    with pytest.raises(rlhf.RunError, match="not finite in 5 updates"):
        run("always", with_nans(range(2, 8)), 7)


def test_a_full_disk_leaves_the_last_checkpoint_whole(tiny, tmp_path):
    settings = live_settings(tiny(), tmp_path, train={"keep_checkpoints": 1})
    train(merge(settings, {"train": {"steps": 2}}))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))  # writes fail part-way, as on a full disk
    try:
        with pytest.raises(rlhf.RunError, match="Earlier checkpoints are whole"):
            train(settings)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000002"]
    assert [row["step"] for row in train(settings)] == [1, 2, 3, 4]


def test_running_out_of_memory_names_the_keys_to_change(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("rlhf.samplers.local.cache.GROWTH_TOKENS", 10**12)
    model = tiny(max_position_embeddings=10**13)
    with pytest.raises(RuntimeError) as failure:
        train(live_settings(model, tmp_path, rollout={"max_new_tokens": 10**12}))
    status, message = describe_failure(failure.value)
    assert status == 1 and "train.micro_batch_tokens" in message and "rollout.local_batch_size" in message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kills", "sections"),
    [(20, {}), (4, {"algorithm": {"name": "ppo", "kl_coef": 0.1}}), (4, {"model": {"lora": {"rank": 4}}})],
    ids=["grpo", "ppo", "lora"],
)
def test_sigkill_at_random_moments_changes_no_bit(tiny, tmp_path, kills, sections):
    rng, run, steps = random.Random(0), tmp_path / "run", 6 * kills
    settings = merge(
        live_settings(tiny(), tmp_path, train={"steps": steps, "checkpoint_every": 2}, optimizer={"lr": 1e-3}), sections
    )
    path, kills_in_writes = write_recipe(tmp_path / "recipe.yaml", settings), 0
    for kill in range(kills):
        process = start(command("train", path))
        while not process.stdout.readline().startswith("step "):
            assert process.poll() is None
        if kill % 2:
            wait_until(lambda: any(run.glob("checkpoints/*.partial")), process)
        time.sleep(rng.uniform(0, 0.01 if kill % 2 else 0.3))
        process.kill()
        assert finish(process)[0] == -signal.SIGKILL
        kills_in_writes += any(run.glob("checkpoints/*.partial"))
    assert kills_in_writes
    for output in (run, tmp_path / "whole"):
        assert finish(start(command("train", path, f"output_dir={output}")))[0] == 0
    assert weights_of(run / "model").equal(weights_of(tmp_path / "whole/model"))
    assert (run / "rollouts.jsonl").read_bytes() == (tmp_path / "whole/rollouts.jsonl").read_bytes()
    assert [row["step"] for row in read_rows(run / "metrics.jsonl")] == list(range(1, steps + 1))


@pytest.mark.slow
def test_memory_stays_flat_over_500_steps(tiny, tmp_path):
    settings = live_settings(
        tiny(), tmp_path, train={"steps": 520}, optimizer={"lr": 1e-5}, rollout={"max_new_tokens": 12}
    )
    process, resident = start(command("train", write_recipe(tmp_path / "recipe.yaml", settings))), []
    for line in process.stdout:
        if line.startswith(("step 100/", "step 500/")):
            resident.append(psutil.Process(process.pid).memory_info().rss)
    print("resident bytes at steps 100 and 500:", resident)
    assert finish(process)[0] == 0 and resident[1] < 1.05 * resident[0]
