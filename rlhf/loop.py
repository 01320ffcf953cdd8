"""The training loop, the same for every method, engine and number of ranks."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from rlhf.assembly import Run
from rlhf.callbacks import Callbacks, Event, Wishes
from rlhf.evaluation.best import best_steps, describe_best, new_best
from rlhf.evaluation.evaluator import as_metrics
from rlhf.runs.checkpoints import checkpoint_path, discard_checkpoints, last_healthy, save_checkpoint
from rlhf.runs.folder import saved_steps
from rlhf.runs.writing import drafting, publish
from rlhf.runtime.clock import Clock
from rlhf.runtime.errors import RunError, Stopped, describe_failure
from rlhf.trainer.release import clear_frames

T = TypeVar("T")
MAX_NONFINITE_STREAK = 5


def train_to_the_end(run: Run, callbacks: Callbacks) -> None:
    state, console = run.state, run.logger.console
    run.supervisor.catch_signals()
    try:
        best = max(run.logger.headlines().values(), default=None)
        _on_lead(run, lambda: callbacks.begin(state.step, run.last_step, best))
        _keep_if_best(run)  # the run may have been killed between an evaluation and this
        stop = _evaluate_if_due(run, callbacks)
        with console.progress(state.step, run.last_step), _sparing_the_collector():
            while state.step < run.last_step and not stop:
                run.supervisor.stop_if_asked()
                _take_step(run, state.step + 1)
                wishes = _tell(run, callbacks, Event("step", state.step, run.logger.last_metrics, run.folder.path))
                is_due = state.step % run.recipe.train.checkpoint_every == 0 or state.step == run.last_step
                if is_due or wishes.stop or wishes.save:
                    _checkpoint(run)
                stop = _evaluate_if_due(run, callbacks, wishes.stop or wishes.evaluate) or wishes.stop
    except Stopped:
        _save_finished_steps(run)
        console.say(f"Stopped after step {state.step}. The same command resumes.")
        raise
    if state.step < run.last_step:
        _checkpoint(run)
        console.say(f"A callback stopped the run after step {state.step}.")
    if state.step:
        run.topology.from_lead(lambda: _discard_old_checkpoints(run, has_ended=True))
        _export(run, run.folder.model)
        run.method.source.finish(state.step)
        run.logger.finish(state.step)
    if run.recipe.train.keep_best and run.topology.is_lead:
        console.say(describe_best(run.folder, run.logger.evaluation_rows()))
    _on_lead(run, callbacks.end)


def _take_step(run: Run, step: int) -> None:
    clock, source, logger = Clock(), run.method.source, run.logger
    with _saving_on_failure(run):
        with clock("sync"):
            source.sync(step - 1)
        while not source.has_batch():
            with clock("generate"):
                source.generate(step)
            with clock("reward"):
                source.score()
        with clock("sync"):
            source.release()
        samples, metrics = source.take_batch()
    logger.begin_step(step, samples)
    with clock("train"):
        metrics |= run.method.learner.learn(step, samples)
    run.state.step, run.state.data = step, source.state
    with _saving_on_failure(run):
        run.supervisor.together(lambda: _end_step(run, samples, metrics, clock))


def _end_step(run: Run, samples: list[Any], metrics: dict[str, float], clock: Clock) -> None:
    run.logger.end_step(run.state.step, run.last_step, samples, metrics, clock)
    if not run.topology.is_lead:
        return
    for model, streak in run.state.learner.nonfinite_streaks.items():
        if streak >= MAX_NONFINITE_STREAK:
            healthy = last_healthy(run.folder, run.state.learner)
            way_back = f" If the weights have diverged, move away the checkpoints after {healthy}." if healthy else ""
            raise RunError(
                f"The {model}'s gradient was not finite in {streak} updates in a row. None of them was applied. "
                f"Look for extreme rewards or rows, or lower optimizer.lr and resume.{way_back}"
            )
    if run.recipe.train.keep_checkpoints == 1:  # this step may have shown that the newest is healthy
        _discard_old_checkpoints(run)


def _evaluate_if_due(run: Run, callbacks: Callbacks, is_wished: bool = False) -> bool:
    """It comes after the step's checkpoint, so a failure here loses nothing, and a resumed run makes up for it.

    Returns whether a callback then asked to stop.
    """
    step, train, evaluator = run.state.step, run.recipe.train, run.method.evaluator
    every = run.recipe.eval.every or (train.checkpoint_every if train.keep_best else None)
    due = is_wished or step in (0, run.last_step) or (every is not None and step % every == 0)
    if not due or not evaluator or step in run.topology.from_lead(run.logger.evaluations):
        return False
    with _saving_on_failure(run):
        results = evaluator.evaluate(step)
        run.supervisor.together(lambda: run.logger.evaluation(step, results))
    _keep_if_best(run)
    event = Event("evaluation", step, as_metrics(results), run.folder.path, run.logger.headlines().get(step))
    wishes = _tell(run, callbacks, event)
    if wishes.save:
        _checkpoint(run)
    return wishes.stop


def _keep_if_best(run: Run) -> None:
    if not run.recipe.train.keep_best:
        return
    if found := run.topology.from_lead(lambda: new_best(run.folder, run.state.step, run.logger.evaluation_rows())):
        place, best = found
        _checkpoint(run)
        _export(run, place, best.write)
        run.topology.from_lead(lambda: _discard_old_checkpoints(run))


def _tell(run: Run, callbacks: Callbacks, event: Event) -> Wishes:
    return _on_lead(run, lambda: callbacks.tell(event))


def _on_lead(run: Run, call: Callable[[], T]) -> T:
    """For a user's code. Every rank gets its result or, once the finished steps are saved, its error."""
    results: list[T] = []
    with _saving_on_failure(run):
        run.supervisor.together(lambda: results.append(call()) if run.topology.is_lead else None)
    return run.topology.from_lead(results.pop)


@contextmanager
def _sparing_the_collector() -> Iterator[None]:
    """The libraries hold a million objects, and looking through them for garbage would stall a step for a second."""
    with ExitStack() as stack:
        if not gc.get_freeze_count():  # or the caller's program sees to it
            gc.freeze()
            stack.callback(gc.unfreeze)
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(20_000)  # at 700, thousands of episodes under way are looked through again and again
        yield


@contextmanager
def _saving_on_failure(run: Run) -> Iterator[None]:
    """For work between updates, while the models are those of `run.state`."""
    try:
        yield
    except Exception as error:
        if run.state.step and run.supervisor.halt():
            clear_frames(error)  # they may hold the memory that ran out
            try:
                _save_finished_steps(run)
            except Exception as second:
                first, then = (describe_failure(each)[1].removeprefix("error: ") for each in (error, second))
                separator = "\n" if "\n" in first else " "
                raise RunError(f"{first}{separator}The finished steps were not saved: {then}") from error
            run.logger.console.say(f"Saved after step {run.state.step}. The same command resumes.")
            run.supervisor.leave_report_to_lead()
        raise


def _save_finished_steps(run: Run) -> None:
    run.method.source.release()
    _checkpoint(run)


def _checkpoint(run: Run) -> None:
    exists = run.topology.from_lead(checkpoint_path(run.folder, run.state.step).exists)
    if run.state.step and not exists:
        save_checkpoint(run.folder, run.recipe, run.state, run.models, run.policy)
        if run.topology.is_lead:
            _discard_old_checkpoints(run)


def _discard_old_checkpoints(run: Run, has_ended: bool = False) -> None:
    """Keep the newest and the best, and a healthy one for as long as the newest weights may have diverged."""
    keep, learner = run.recipe.train.keep_checkpoints, run.state.learner
    if len(saved_steps(run.folder.checkpoints)) <= keep:
        return
    spared = [checkpoint_path(run.folder, step) for step in best_steps(run.folder)]
    is_in_doubt = any(learner.nonfinite_streaks.values()) or (keep == 1 and not has_ended)
    if is_in_doubt and (healthy := last_healthy(run.folder, learner)):
        spared.append(healthy)
    discard_checkpoints(run.folder, keep, spared)


def _export(run: Run, folder: Path, label: Callable[[Path], None] = lambda _: None) -> None:
    with drafting(folder, "The last checkpoint is whole, and the same command tries again.") as draft:
        run.weights.export(draft)
        if run.topology.is_lead:
            label(draft)
            run.folder.note_written(draft)
        run.topology.from_lead(lambda: publish(folder))
