"""Checkpoints that are written beside training. A test holds the write back, and chooses when it ends."""

import errno
import os
import shutil
import signal
import threading
import weakref
from concurrent import futures

import pytest
import transformers

import rlhf
from rlhf.runs.background_checkpoints import BackgroundCheckpoints
from rlhf.runtime.errors import Stopped
from rlhf.trainer import background_snapshots, snapshot
from rlhf.trainer.client import Model
from tests.support.checkpoints import eventually
from tests.support.models import weights_of
from tests.support.runs import ROOT, finish, launcher, live_settings, merge, read_rows, start, train, write_recipe

pytestmark = pytest.mark.integration

PATIENCE_SECONDS = 60


class HeldDisk:
    """Holds background writes until `release`, or until the run waits for them. Then they raise `error`, if set."""

    def __init__(self, monkeypatch):
        self.error, self.copies, self._released = None, [], threading.Event()
        self.release, wait = self._released.set, BackgroundCheckpoints.wait

        def release_and_wait(checkpoints):
            self.checkpoints = checkpoints
            if self.copies:
                self.release()
            wait(checkpoints)

        def write_when_released(tensors, path):
            assert self._released.wait(PATIENCE_SECONDS)
            if self.error:
                raise self.error
            return snapshot.write_file(tensors, path)

        def copy_and_note(tensors, block, copy_to_host=background_snapshots._copy_to_host):
            copies = copy_to_host(tensors, block)
            self.copies.append(weakref.ref(block))
            return copies

        monkeypatch.setattr(BackgroundCheckpoints, "wait", release_and_wait)
        monkeypatch.setattr(background_snapshots, "write_file", write_when_released)
        monkeypatch.setattr(background_snapshots, "_copy_to_host", copy_and_note)
        monkeypatch.setattr(snapshot, "FILE_BYTES", 2**16)


@pytest.fixture
def disk(monkeypatch):
    return HeldDisk(monkeypatch)


@pytest.fixture
def settings(tiny, tmp_path):
    return live_settings(tiny(), tmp_path, train={"steps": 5, "checkpoint_every": 3})


def folders(run):
    return sorted(path.name.replace("step-00000", "") for path in (run / "checkpoints").glob("*"))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def at_step(step, action):
    def callback(event):
        if (event.kind, event.step) == ("step", step):
            action(event.folder)

    return callback


@pytest.mark.parametrize(
    "sections",
    [{}, {"algorithm": {"name": "ppo"}, "model": {"dtype": "bfloat16"}, "train": {"zero_stage": 3}}],
    ids=["grpo", "ppo-zero3"],
)
def test_later_steps_change_no_byte_of_a_checkpoint_that_is_being_written(settings, disk, monkeypatch, sections):
    """Lightning #20953 and torchtitan #930: the thread saved live tensors. The oracle is a run with no free memory."""
    settings, seen = merge(settings, sections), []
    run = rlhf.train(settings, callbacks=at_step(5, lambda run: seen.append(folders(run))))
    assert seen == [["3.partial"]] and folders(run) == ["3", "5"]
    in_background = contents(run / "checkpoints")
    shutil.rmtree(run)

    disk.copies.clear()
    monkeypatch.setattr(background_snapshots, "free_host_bytes", lambda: 2**16)
    rlhf.train(settings, callbacks=at_step(4, lambda run: seen.append(folders(run))))
    assert seen[1] == ["3"] and not disk.copies
    assert contents(run / "checkpoints") == in_background


def test_a_checkpoint_appears_and_its_copy_is_freed_while_the_loop_is_busy(settings, disk):
    """Marin #6774: each save left its copy in host memory."""

    def let_it_finish(run):
        assert all(copy() is not None for copy in disk.copies)
        disk.release()
        eventually(lambda: folders(run) == ["3"])
        assert disk.copies and all(copy() is None for copy in disk.copies)

    assert folders(rlhf.train(settings, callbacks=at_step(4, let_it_finish))) == ["3", "5"]


@pytest.mark.parametrize(("free_per_weight", "seen_at_step_4"), [(100, ["3.partial"]), (20, ["3"])])
def test_memory_is_checked_again_when_a_first_update_adds_moments(
    settings, disk, monkeypatch, free_per_weight, seen_at_step_4
):
    """A weight's copy takes 16 bytes in the two models before the policy's first update, and 24 after it."""
    settings = merge(settings, {"algorithm": {"name": "ppo", "critic_warmup_steps": 2}})
    free, seen = 2 * free_per_weight * len(weights_of(settings["model"]["name"])), []
    monkeypatch.setattr(background_snapshots, "free_host_bytes", lambda: free)
    monkeypatch.setattr(background_snapshots, "bytes_below_peak", lambda: 0)
    run = rlhf.train(settings, callbacks=at_step(4, lambda run: seen.extend(folders(run))))
    assert seen == seen_at_step_4 and folders(run) == ["3", "5"]


def test_memory_is_reserved_three_steps_ahead_and_only_once(settings, monkeypatch):
    def note_and_reserve(snapshots):
        reserve(snapshots)
        blocks[len(steps)] = list(snapshots._reserved.values())

    steps, blocks, reserve = [], {}, background_snapshots.BackgroundSnapshots.reserve
    monkeypatch.setattr(background_snapshots.BackgroundSnapshots, "reserve", note_and_reserve)
    rlhf.train(merge(settings, {"train": {"steps": 6, "checkpoint_every": 5}}), callbacks=steps.append)
    assert list(blocks) == [2, 3, 4, 5] and blocks[2] and blocks[2] == blocks[5]


def test_no_checkpoint_is_deleted_under_a_callback_that_reads_it(settings, disk, tmp_path):
    """The newest whole checkpoint is step 1's when the callback begins, and is due for deletion while it runs."""

    def read_the_newest(run):
        before = contents(run / "checkpoints/step-000001")
        disk.release()
        eventually(lambda: "3" in folders(run))
        futures.wait(disk.checkpoints._tasks, 0.2)
        assert contents(run / "checkpoints/step-000001") == before

    settings = merge(settings, {"train": {"keep_checkpoints": 1}})
    train(merge(settings, {"train": {"steps": 1}}))
    assert folders(rlhf.train(settings, callbacks=at_step(4, read_the_newest))) == ["5"]


def test_a_kill_during_the_write_leaves_the_only_checkpoint_and_resumes_bit_for_bit(settings, disk, tmp_path):
    """verl #4873 and Megatron-Bridge #4678: the only checkpoint was pruned before the next was whole."""
    settings, killed = merge(settings, {"train": {"keep_checkpoints": 1}}), tmp_path / "killed"
    train(merge(settings, {"train": {"steps": 1}}))
    run = rlhf.train(settings, callbacks=at_step(5, lambda run: shutil.copytree(run, killed)))
    assert folders(killed) == ["1", "3.partial"] and folders(run) == ["5"]
    assert [row["step"] for row in train(settings | {"output_dir": str(killed)})] == [1, 2, 3, 4, 5]
    assert weights_of(killed / "model").equal(weights_of(run / "model")) and folders(killed) == ["5"]


def test_a_failed_write_stops_the_run_before_its_next_step(settings, disk, tmp_path):
    """Orbax #605: training went on after the thread had failed."""

    def fill_the_disk(run):
        disk.error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        disk.release()
        futures.wait(disk.checkpoints._tasks, PATIENCE_SECONDS)

    train(merge(settings, {"train": {"steps": 1}}))
    with pytest.raises(rlhf.RunError, match=r"step-000003 could not be written: No space left on device\. Earlier"):
        rlhf.train(merge(settings, {"train": {"steps": 9}}), callbacks=at_step(4, fill_the_disk))
    assert len(read_rows(tmp_path / "run/metrics.jsonl")) == 4 and folders(tmp_path / "run") == ["1"]


def test_a_save_waits_for_the_one_before_it(settings, disk, monkeypatch, tmp_path):
    """Megatron-Bridge #5184: with two saves under way, the finished one was pruned."""
    seen, start_one = [], BackgroundCheckpoints.start

    def look_and_start(checkpoints, state):
        seen.append(folders(tmp_path / "run"))
        start_one(checkpoints, state)

    monkeypatch.setattr(BackgroundCheckpoints, "start", look_and_start)
    train(merge(settings, {"train": {"checkpoint_every": 1, "keep_checkpoints": 1}}))
    assert seen == [[], ["1"], ["2"], ["3"]]


def raise_error(error):
    raise error


@pytest.mark.parametrize(
    ("interrupt", "error", "saved"),
    [
        (lambda: signal.raise_signal(signal.SIGTERM), Stopped, ["3", "4"]),
        (lambda: signal.raise_signal(signal.SIGINT), Stopped, ["3", "4"]),
        (lambda: raise_error(ZeroDivisionError), ZeroDivisionError, ["3", "4"]),
        (lambda: raise_error(SystemExit), SystemExit, ["3"]),
    ],
    ids=["sigterm", "ctrl-c", "error", "exit"],
)
def test_a_run_that_ends_early_waits_for_the_write(settings, disk, tmp_path, interrupt, error, saved):
    with pytest.raises(error):
        rlhf.train(settings, callbacks=at_step(4, lambda _: interrupt()))
    assert folders(tmp_path / "run") == saved


@pytest.mark.parametrize("write_fails", [False, True])
def test_a_failed_update_waits_for_the_write_and_stays_the_error(settings, disk, monkeypatch, tmp_path, write_fails):
    def break_updates(run):
        monkeypatch.setattr(Model, "optim_step", lambda *_: raise_error(MemoryError))

    disk.error = OSError("the disk has gone") if write_fails else None
    with pytest.raises(MemoryError):
        rlhf.train(settings, callbacks=at_step(4, break_updates))
    assert folders(tmp_path / "run") == ([] if write_fails else ["3"])


def test_a_second_ctrl_c_abandons_the_write(settings, disk, monkeypatch, tmp_path):
    close = background_snapshots.BackgroundSnapshots.close

    def finish_the_open_file(snapshots):
        disk.release()
        close(snapshots)

    def press_twice(run):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(background_snapshots.BackgroundSnapshots, "close", finish_the_open_file)
    with pytest.raises(KeyboardInterrupt):
        rlhf.train(settings, callbacks=at_step(4, press_twice))
    assert folders(tmp_path / "run") == []
    assert not [thread for thread in threading.enumerate() if thread.name.startswith(("snapshot", "checkpoint"))]


def test_callbacks_find_the_checkpoint_of_an_evaluation_and_one_that_they_asked_for(settings, disk, tmp_path):
    class Saver(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            seen["step", state.global_step] = folders(tmp_path / "run")
            control.should_save = state.global_step == 1

        def on_evaluate(self, args, state, control, **_):
            seen["evaluation", state.global_step] = folders(tmp_path / "run")

    seen = {}
    rlhf.train(merge(settings, {"data": {"eval": settings["data"]["train"]}, "eval": {"every": 3}}), callbacks=Saver())
    assert seen["step", 2] == ["1"] and seen["evaluation", 3] == ["1", "3"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message", "ranks_that_raise"),
    [("full", "step-000006 could not be written: No space left on device.", 2), ("killed", "died without a", 1)],
    ids=["full", "killed"],
)
def test_two_ranks_publish_and_fail_while_rank_0_is_busy(settings, tmp_path, fault, message, ranks_that_raise):
    recipe = write_recipe(tmp_path / "recipe.yaml", merge(settings, {"train": {"steps": 9}}))
    variables = {"PYTHONPATH": str(ROOT), "FAULT": fault}
    output = finish(start(launcher(2, "tests.runs.failing_writer", recipe), env=variables))[1]
    assert output.count(message) == ranks_that_raise and "Traceback" not in output, output[-6000:]
    assert folders(tmp_path / "run") == ["3"]
    assert [row["step"] for row in train(settings)] == [1, 2, 3, 4, 5]
