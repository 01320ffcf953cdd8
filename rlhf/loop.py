"""The training loop. It is plain Python on rank 0, and the same for every method, engine and number of ranks."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import Any

from rlhf.assembly import Run
from rlhf.callbacks import CallbackActions, Callbacks, Event
from rlhf.config.recipe import Recipe
from rlhf.config.stored import as_written
from rlhf.evaluation.best import best_steps, describe_best, new_best
from rlhf.evaluation.figures import as_metrics
from rlhf.runs.checkpoints import checkpoint_path, discard_checkpoints, last_healthy, save_checkpoint
from rlhf.runs.folder import RunFolder, saved_steps
from rlhf.runs.forks import release_parent
from rlhf.runs.model_card import Training, write_cards
from rlhf.runs.state import LearnerState
from rlhf.runs.writing import drafting, publish
from rlhf.runtime.clock import Clock
from rlhf.runtime.errors import PluginError, RunError, Stopped, describe_failure
from rlhf.runtime.interrupts import catching_signals, raise_if_interrupted
from rlhf.trainer.process_memory import clear_frames, collecting_garbage_rarely

MAX_NONFINITE_STREAK = 5
RESERVE_STEPS_AHEAD = 3  # preparing a checkpoint's host memory can take longer than one short step


def train_to_the_end(run: Run, callbacks: Callbacks) -> None:
    """Train the remaining steps and export the model. At a stop signal, save a checkpoint and raise `Stopped`."""
    with catching_signals(), run.checkpoints:
        try:
            _take_steps(run, callbacks)
        except Stopped:
            _save_finished_steps(run)
            run.logger.console.say(f"Stopped after step {run.state.step}. The same command resumes.")
            raise
        _finish(run, callbacks)


def _take_steps(run: Run, callbacks: Callbacks) -> None:
    state = run.state
    with _saving_on_failure(run):
        callbacks.begin(state.step, run.last_step, max(run.logger.headlines().values(), default=None))
    _keep_if_best(run)  # the run may have been killed between an evaluation and this
    should_stop = _evaluate_if_due(run, callbacks)
    with run.logger.console.progress(state.step, run.last_step), collecting_garbage_rarely():
        while state.step < run.last_step and not should_stop:
            _take_step(run, state.step + 1)
            actions = _notify(run, callbacks, Event("step", state.step, run.logger.last_metrics, run.folder.path))
            if state.step == run.last_step or actions.stop or actions.save:
                _checkpoint(run)
            elif _is_checkpoint_due(run, state.step):
                _start_checkpoint(run)
            should_stop = _evaluate_if_due(run, callbacks, actions.stop or actions.evaluate) or actions.stop
            coming = range(state.step + 1, state.step + 1 + RESERVE_STEPS_AHEAD)
            if not should_stop and any(_is_checkpoint_due(run, step) for step in coming):
                run.checkpoints.reserve_memory()


def _is_checkpoint_due(run: Run, step: int) -> bool:
    """Return whether `step` has a checkpoint after which training goes on."""
    return step % run.recipe.train.checkpoint_every == 0 and step < run.last_step


def _take_step(run: Run, step: int) -> None:
    """Get a batch, update the model on it, and log.

    In RL the source is `methods.rl.source.RolloutSource`, which generates and scores samples, and the learner is
    `methods.rl.learner.RLLearner`. Those of SFT, reward models and DPO are in `methods.offline`.
    """
    clock = Clock()
    raise_if_interrupted()
    run.checkpoints.raise_if_failed()
    with _saving_on_failure(run):
        batch, metrics = run.source.next_batch(step, clock)
    run.logger.begin_step(step, batch)
    try:
        with clock("train"):
            metrics |= run.learner.learn(step, batch)
    except PluginError as error:
        with _saving_on_failure(run):
            if error.step_metrics is None:
                run.state.prompts.take_back(step)
            else:  # the weights of the last finished step are gone, so this one counts, without its remaining updates
                _end_step(run, step, batch, metrics | error.step_metrics, clock)
            raise
    with _saving_on_failure(run):
        _end_step(run, step, batch, metrics, clock)


def _end_step(run: Run, step: int, batch: list[Any], metrics: dict[str, float], clock: Clock) -> None:
    run.state.step, run.state.data = step, run.source.state
    run.logger.end_step(step, run.last_step, batch, metrics, clock)
    for model, streak in run.state.learner.nonfinite_streaks.items():
        if streak >= MAX_NONFINITE_STREAK:
            run.checkpoints.wait()
            healthy = last_healthy(run.folder, run.state.learner)
            way_back = f" If the weights have diverged, move away the checkpoints after {healthy}." if healthy else ""
            raise RunError(
                f"The {model}'s gradient was not finite in {streak} updates in a row. None of them was applied. "
                f"Look for extreme rewards or rows, or lower optimizer.lr and resume.{way_back}"
            )
    if run.recipe.train.keep_checkpoints == 1:  # this step may have shown that the newest is healthy
        _discard_old_checkpoints(run)


def _finish(run: Run, callbacks: Callbacks) -> None:
    step, console = run.state.step, run.logger.console
    if step < run.last_step:
        _checkpoint(run)
        console.say(f"A callback stopped the run after step {step}.")
    if run.state.has_trained:
        _discard_old_checkpoints(run, has_ended=True)
        run.checkpoints.wait()  # the export needs the disk space
        _export(run, run.folder.model)
        if run.rollouts and isinstance(run.recipe, Recipe) and run.recipe.rollout.urls:
            run.rollouts.sync(step)  # servers that outlive the run keep its last weights
        run.logger.finish(step)
    if run.recipe.train.keep_best:
        console.say(describe_best(run.folder, run.logger.evaluation_rows(), run.state.first_step))
    with _saving_on_failure(run):
        callbacks.end()


def _evaluate_if_due(run: Run, callbacks: Callbacks, is_requested: bool = False) -> bool:
    """Evaluate the current step if it is due or requested, and return whether a callback then asked to stop.

    The step's checkpoint is started first, so a failure here loses nothing, and a resumed run makes up for it.
    """
    step, train = run.state.step, run.recipe.train
    every = run.recipe.eval.every or (train.checkpoint_every if train.keep_best else None)
    is_due = is_requested or step in (run.state.first_step, run.last_step) or (every is not None and step % every == 0)
    if not is_due or not run.evaluator or step in run.logger.evaluations():
        return False
    with _saving_on_failure(run):
        results = run.evaluator.evaluate(step)
        run.logger.evaluation(step, results)
    _keep_if_best(run)
    if callbacks:
        run.checkpoints.wait()  # one may copy the checkpoint of a step that did well
        if run.rollouts:  # one may need the engine's memory for a job of its own, or give the servers other weights
            run.rollouts.release()
    event = Event("evaluation", step, as_metrics(results), run.folder.path, run.logger.headlines().get(step))
    actions = _notify(run, callbacks, event)
    if actions.save:
        _checkpoint(run)
    return actions.stop


def _keep_if_best(run: Run) -> None:
    """Export the current step and keep its checkpoint, if `train.keep_best` is set and its evaluation is the best."""
    if not (run.recipe.train.keep_best and run.state.has_trained):
        return
    if found := new_best(run.folder, run.state.step, run.logger.evaluation_rows()):
        place, best = found
        _checkpoint(run)
        _export(run, place, best.write)
        _discard_old_checkpoints(run)


def _notify(run: Run, callbacks: Callbacks, event: Event) -> CallbackActions:
    with _saving_on_failure(run), run.checkpoints.in_use:
        return callbacks.notify(event)


@contextmanager
def _saving_on_failure(run: Run) -> Iterator[None]:
    """If the block raises, checkpoint the finished steps and re-raise. Do not use it around a weight update."""
    try:
        yield
    except Exception as error:
        if run.state.has_trained and run.ranks.are_alive:
            clear_frames(error)  # they may hold the memory that ran out
            try:
                _save_finished_steps(run)
            except Exception as second:
                first, then = (describe_failure(each)[1].removeprefix("error: ") for each in (error, second))
                separator = "\n" if "\n" in first else " "
                raise RunError(f"{first}{separator}The finished steps were not saved: {then}") from error
            run.logger.console.say(f"Saved after step {run.state.step}. The same command resumes.")
        raise


def _release_engine(run: Run) -> None:
    """Take back the memory that the engine shares with the trainer, which it still holds after an evaluation."""
    if run.rollouts and isinstance(run.recipe, Recipe) and not run.recipe.rollout.urls:
        run.rollouts.release()


def _save_finished_steps(run: Run) -> None:
    _release_engine(run)
    _checkpoint(run)


def _checkpoint(run: Run) -> None:
    """Write the current step's checkpoint, prune older ones, and wait for both. The starting step has none."""
    run.checkpoints.wait()  # it may be this step's that is being written
    if run.state.has_trained and not checkpoint_path(run.folder, run.state.step).exists():
        _release_engine(run)
        save_checkpoint(run.folder, run.recipe, run.state, run.models)
        _discard_old_checkpoints(run)
        run.checkpoints.wait()


def _start_checkpoint(run: Run) -> None:
    """Write the current step's checkpoint beside training, and then prune. If memory is short, write it at once."""
    run.checkpoints.wait()
    _release_engine(run)
    if run.checkpoints.reserve_memory():
        run.checkpoints.start(run.state)
        _discard_old_checkpoints(run)
    else:
        _checkpoint(run)


def _discard_old_checkpoints(run: Run, has_ended: bool = False) -> None:
    """Prune the run's checkpoints in the background, after the one that is being written, if any."""
    keep, learner = run.recipe.train.keep_checkpoints, copy.deepcopy(run.state.learner)
    run.checkpoints.enqueue(_prune, run.folder, keep, learner, has_ended, run.checkpoints.in_use)


def _prune(folder: RunFolder, keep: int, learner: LearnerState, has_ended: bool, in_use: Lock) -> None:
    """Delete all but the newest `keep` checkpoints and those of the best steps, and a fork's links to its parent's.

    While the newest may have diverged, the last one that was followed by a finite gradient is kept too.
    """
    if saved := saved_steps(folder.checkpoints):
        release_parent(folder)
    if len(saved) <= keep:
        return
    spared = [checkpoint_path(folder, step) for step in best_steps(folder)]
    is_in_doubt = any(learner.nonfinite_streaks.values()) or (keep == 1 and not has_ended)
    if is_in_doubt and (healthy := last_healthy(folder, learner)):
        spared.append(healthy)
    discard_checkpoints(folder, keep, spared, in_use)


def _export(run: Run, folder: Path, add_files: Callable[[Path], None] = lambda _: None) -> None:
    """Write the policy to `folder` as a Hugging Face model, atomically. `add_files` may first add to the draft."""
    _release_engine(run)
    with drafting(folder, "The last checkpoint is whole, and the same command tries again.") as draft:
        run.ranks.run(run.weights.export, draft)
        training = Training(as_written(run.recipe), run.state.step, run.logger.evaluation_rows(), run.state.first_step)
        write_cards(draft, run.models.policy.shard.network.source.base_name, training, replaces=folder)
        add_files(draft)
        run.folder.note_written(draft)
        publish(folder)
