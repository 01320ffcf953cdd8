"""The batches of online RL: prompts are drawn in order, sampled from and scored, ahead of training if allowed."""

import logging
import math
from collections import deque
from dataclasses import dataclass, field, replace

from rlhf.algorithms.advantages import is_flat
from rlhf.algorithms.filters import label_untrained_for_log, needs_another_round, settle_failures
from rlhf.config.recipe import Recipe
from rlhf.data import PromptStream
from rlhf.data.order import PromptRecord
from rlhf.data.prompts import Draw
from rlhf.episodes.rollouts import PendingSamples, Rollouts
from rlhf.methods import Metrics
from rlhf.rewards.scorer import Scorer
from rlhf.runs.resume import too_few_epochs
from rlhf.runs.rollout_log import encode_early
from rlhf.runs.state import DataState, RunState
from rlhf.runtime.clock import Clock
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.interrupts import interruptibly
from rlhf.types import Prompt, Sample, Task, by_group

log = logging.getLogger(__name__)

MAX_FAILING_STEPS = 3  # in a row, in each of which over half of the episodes fail
MAX_STEPS_WITHOUT_A_REWARD = 10


@dataclass(frozen=True)
class _Prompts:
    """The prompts of one round. A step uses one round, or more with dynamic sampling."""

    draws: dict[str | int, Draw]  # by group
    state: DataState  # after these prompts
    skipped: dict[str, int]  # the prompts that were passed over, by cause


@dataclass(frozen=True)
class _Round:
    """One draw of `prompts_per_step` prompts whose episodes have been started. `wait()` returns their samples."""

    prompts: _Prompts
    wait: PendingSamples
    step: int  # the earliest that will train on it
    weights_version: int


@dataclass
class _Collected:
    """The prompts, scored samples and metrics that one step has collected so far, over its rounds of sampling."""

    prompts: list[_Prompts] = field(default_factory=list)
    metrics: list[Metrics] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    failed: list[Sample] = field(default_factory=list)  # those that a failure left without a reward of their own


class RolloutSource:
    """Supplies each step with freshly sampled and scored groups, in the order in which their prompts were drawn.

    `state` and the prompts' record change only when a batch is complete. A resumed run draws again the rounds that
    were drawn ahead, and `state.decided` makes them the same.
    """

    def __init__(self, recipe: Recipe, stream: PromptStream, rollouts: Rollouts, scorer: Scorer, run: RunState) -> None:
        self._recipe, self._stream, self._rollouts, self._scorer = recipe, stream, rollouts, scorer
        self._record: PromptRecord = run.prompts
        self.state = self._seek(run.data)
        self._newest = self.state  # after the last round that was drawn
        self._drawn: deque[_Prompts] = deque()  # not started yet
        self._started: deque[_Round] = deque()
        self._failing_steps = 0
        self._warn_if_steps_cut_epochs_short(run.step)

    def next_batch(self, step: int, clock: Clock) -> tuple[list[Sample], Metrics]:
        """Sync the policy's weights to the engine, and return the scored samples and metrics of `step`, counted from 1.

        It samples `prompts_per_step` prompts, repeatedly under dynamic sampling. With `rollout.max_staleness`, samples
        may come from older weights. The engine's memory is released, and `state` advances past the batch.
        """
        batch = _Collected()
        with clock("sync"):
            self._rollouts.sync(step - 1)
        while self._needs_a_round(batch):
            with clock("generate"):
                self._start_rounds(step)
                round_ = self._started.popleft()
                samples = round_.wait()  # from `Rollouts.start`; the local engine does all its decoding in here
            with clock("reward"):
                self._score(round_, samples, batch)
        with clock("sync"):
            self._rollouts.release()
        return batch.samples, self._close_step(step, batch)

    def last_step(self, steps_done: int) -> int:
        return last_step(self._recipe, sum(self._stream.sizes), self.state, steps_done)

    def _seek(self, saved: DataState) -> DataState:
        """Move the prompt stream to the `saved` position, and return the data state to go on from."""
        stream, recipe, epochs = self._stream, self._recipe, self._recipe.train.epochs
        state = saved.for_rows(stream.fingerprint, recipe.output_dir)
        stream.position = state.position
        epoch = stream.epoch() if state.position else 0.0
        # Format 1, or a replay, saved no epoch for `state_to_resume` to check.
        if epochs and saved.epoch < epochs < epoch:
            raise too_few_epochs(epochs, recipe.output_dir, epoch)
        self._record.resize(stream.sizes)
        if recipe.data.sampling == "informative":
            stream.pick_by(self._record, state.cursors, state.decided)
        return replace(state, epoch=epoch, cursors=self._cursors())

    def _warn_if_steps_cut_epochs_short(self, steps_done: int) -> None:
        train = self._recipe.train
        uncapped = self._recipe.model_copy(update={"train": train.model_copy(update={"steps": None})})
        needed = last_step(uncapped, sum(self._stream.sizes), self.state, steps_done)
        if train.epochs and needed > self.last_step(steps_done):
            log.warning(
                "train.steps=%d may end the run before train.epochs=%g, which takes about %d steps. "
                "Set train.steps=null to train them all.", train.steps, train.epochs, needed,
            )  # fmt: skip

    def _needs_a_round(self, batch: _Collected) -> bool:
        rounds, groups = len(batch.prompts), self._recipe.rollout.prompts_per_step
        return rounds == 0 or needs_another_round(batch.samples, rounds, groups, self._recipe.algorithm)

    def _start_rounds(self, step: int) -> None:
        """Start the round that `step` needs next, unless it is under way, and as many more as staleness allows.

        By default no staleness is allowed, so this draws and starts exactly one round.
        """
        rollout = self._recipe.rollout
        # Each step uses at least one round, so one that starts k rounds ahead is at most k steps stale.
        ahead = rollout.max_staleness if rollout.engine == "vllm" else 0
        # Even rounds past the run's end are drawn, so that a run that is made longer gets the prompts of a long one.
        while len(self._started) + len(self._drawn) <= ahead:
            self._drawn.append(self._draw_prompts())
        while self._drawn and (not self._started or self._will_use_another_round(step)):
            prompts = self._drawn.popleft()
            sizes = rollout.samples_per_prompt, rollout.temperature, rollout.max_new_tokens
            tasks = [task for group, draw in prompts.draws.items() for task in tasks_of(group, draw.prompt, *sizes)]
            wait = self._rollouts.start(tasks, self._on_finished)
            self._started.append(_Round(prompts, wait, step + len(self._started), weights_version=step - 1))

    def _draw_prompts(self) -> _Prompts:
        """Take the next `prompts_per_step` rows of the shuffled data, already tokenized, and number their groups."""
        stream, before = self._stream, self._newest
        dropped, failed = stream.dropped, stream.failed
        draws: dict[str | int, Draw] = dict(
            enumerate(stream.draw(self._recipe.rollout.prompts_per_step), before.groups)
        )
        groups = before.groups + len(draws)
        self._newest = replace(
            before, position=stream.position, groups=groups, epoch=stream.epoch(), cursors=self._cursors()
        )
        skipped = {"num_overlong_prompts": stream.dropped - dropped, "num_template_errors": stream.failed - failed}
        return _Prompts(draws, self._newest, skipped)

    def _cursors(self) -> tuple[int, ...]:
        return tuple(self._stream.picker.cursors) if self._stream.picker else ()

    def _will_use_another_round(self, step: int) -> bool:
        """Return whether the run lasts long enough to train on one more round than have been started."""
        train = self._recipe.train
        has_steps_left = step + len(self._started) <= (train.steps or math.inf)
        return has_steps_left and self._started[-1].prompts.state.epoch < (train.epochs or math.inf)

    def _on_finished(self, sample: Sample) -> None:
        """Start scoring a finished sample, without waiting, while the other samples are still being generated."""
        self._scorer.start(sample)
        if self._recipe.rollout.engine == "vllm" and self._recipe.log.rollouts == "all":
            encode_early(sample)

    def _score(self, round_: _Round, samples: list[Sample], batch: _Collected) -> None:
        """Wait for a round's rewards, and add it to the batch."""
        metrics = interruptibly(lambda: self._scorer.finish(samples, round_.step))
        for sample in samples:
            sample.weights_version = round_.weights_version
        batch.failed += filter(_has_failed, samples)
        if self._recipe.has_rewards:
            settle_failures(samples)  # changes only the rewards of episodes that failed or broke off
        batch.samples += samples
        batch.metrics.append(metrics | round_.prompts.skipped)
        batch.prompts.append(round_.prompts)

    def _close_step(self, step: int, batch: _Collected) -> Metrics:
        """Advance `state` and the prompts' record past a complete batch, and return the batch's metrics."""
        state, picker, record = batch.prompts[-1].state, self._stream.picker, self._record
        self._stop_if_episodes_keep_failing(batch.failed, len(batch.samples))
        state = replace(state, unscored_steps=self._count_unscored_steps(step, batch.samples, state), decided=())
        label_untrained_for_log(batch.samples, self._recipe)
        draws = {group: draw for prompts in batch.prompts for group, draw in prompts.draws.items()}
        new = {(draw.source, draw.row) for draw in draws.values() if record.is_new(draw.source, draw.row)}
        for group in by_group(batch.samples):
            draw, rewards = draws[group[0].group], [sample.reward for sample in group if sample.reward is not None]
            record.add(draw.source, draw.row, step, draw.epoch, rewards, is_flat(rewards))
        metrics = combine_rounds(batch.metrics) | {"data/epoch": state.epoch}
        if picker:
            later = [*(round_.prompts for round_ in self._started), *self._drawn]
            cursors = [draw.cursor for prompts in later for draw in prompts.draws.values() if draw.cursor]
            state = replace(state, decided=(*cursors, *picker.decided))
            metrics["data/new_prompts"] = len(new)
            metrics["data/passed_over"] = sum(state.cursors) - sum(self.state.cursors) - len(draws)
            metrics["data/flat_share"] = record.flat_share()
        if self._recipe.algorithm.dynamic_sampling:
            metrics["dynamic_sampling/rounds"] = len(batch.prompts)
        self.state = state
        return metrics

    def _stop_if_episodes_keep_failing(self, failed: list[Sample], total: int) -> None:
        """Raise RunError once over half of the episodes have failed in `MAX_FAILING_STEPS` steps in a row."""
        self._failing_steps = self._failing_steps + 1 if len(failed) > total / 2 else 0
        if self._failing_steps == MAX_FAILING_STEPS:
            subject = "The environment" if "environment" in failed[-1].details else "Sampling or scoring"
            share = "every sample" if len(failed) == total else "most samples"
            raise RunError(
                f"{subject} failed on {share} of {self._failing_steps} steps in a row ({len(failed)} of {total} in "
                f"the latest), last with {failed[-1].details.get('environment') or _causes(failed[-1])}"
            )

    def _count_unscored_steps(self, step: int, samples: list[Sample], state: DataState) -> int:
        """Return how many steps in a row have had no reward at all. Raises RunError if that goes on too long."""
        played = [sample for sample in samples if not _has_failed(sample)]
        is_unscored = self._recipe.has_rewards and played and all(sample.reward is None for sample in samples)
        steps = self.state.unscored_steps + 1 if is_unscored else 0
        is_whole_run = steps == step == last_step(self._recipe, sum(self._stream.sizes), state, step)
        if steps >= MAX_STEPS_WITHOUT_A_REWARD or is_whole_run:
            raise RunError(
                f"No sample of {steps} {'step' if steps == 1 else 'steps'} in a row has a reward, so nothing was "
                f"learnt. The last one's cause is: {_causes(played[-1]) or 'no reward gave it a number'}"
            )
        return steps


def require_rewards_for_informative_sampling(recipe: Recipe) -> None:
    """Raise InputError if `data.sampling: informative` has no differences in reward to go by."""
    if recipe.data.sampling != "informative":
        return
    if not recipe.algorithm.spec.reads_rewards:
        raise InputError(
            f"data.sampling=informative goes by rewards, and algorithm.name={recipe.algorithm.name} does not learn "
            "from them. Remove the key."
        )
    if recipe.rollout.samples_per_prompt < 2:
        raise InputError(
            "data.sampling=informative compares the rewards of a group, so rollout.samples_per_prompt=1 is too few. "
            "Raise it, or remove the key."
        )


def last_step(recipe: Recipe, rows: int, state: DataState, steps_done: int) -> int:
    """Estimate the number of the run's last step, from `train.steps`, `train.epochs` and the data's `rows` rows.

    It assumes that rows are skipped, and that dynamic sampling draws extra prompts, at the rates so far.
    """
    train, algorithm, prompts = recipe.train, recipe.algorithm, recipe.rollout.prompts_per_step
    if train.epochs is None:
        return train.steps or 0
    if state.epoch >= train.epochs:
        return steps_done
    groups_left, rounds = (train.epochs - state.epoch) * rows, 1.0
    if steps_done and state.groups:
        groups_left *= state.groups / (state.epoch * rows)
        if algorithm.dynamic_sampling:
            rounds = min(max(state.groups / (steps_done * prompts), 1), algorithm.dynamic_sampling_max_rounds)
    steps = steps_done + max(math.ceil(round(groups_left / (prompts * rounds), 6)), 1)
    return min(steps, train.steps or steps)


def tasks_of(group: str | int, prompt: Prompt, count: int, temperature: float, max_tokens: int) -> list[Task]:
    """Return `count` tasks that each ask for one sample of `prompt`. `group` is the id that they share."""
    return [
        Task(group=group, member=member, prompt=prompt, temperature=temperature, max_tokens=max_tokens)
        for member in range(count)
    ]


def combine_rounds(rounds: list[Metrics]) -> Metrics:
    """Merge the metrics of one step's rounds of sampling, of which dynamic sampling makes several.

    Counts of errors, timeouts, invalid references and skipped prompts add up. Any other metric is averaged over the
    rounds that have it.
    """
    counts = ("/errors", "/timeouts", "/invalid_references", "num_overlong_prompts", "num_template_errors")
    values = {name: [metrics[name] for metrics in rounds if name in metrics] for row in rounds for name in row}
    return {name: sum(row) if name.endswith(counts) else sum(row) / len(row) for name, row in values.items()}


def _has_failed(sample: Sample) -> bool:
    """Return whether a sample is unscored because its environment failed, or because of its own response."""
    return sample.reward is None and (sample.failure == "response" or "environment" in sample.details)


def _causes(sample: Sample) -> str:
    return "; ".join(f"{name}: {detail}" for name, detail in sample.details.items())
