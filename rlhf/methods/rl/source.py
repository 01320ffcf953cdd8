"""The batches of online RL: prompts are drawn in order, sampled from and scored, ahead of training if allowed."""

import logging
import math
from collections import deque
from dataclasses import dataclass, field, replace
from itertools import islice
from statistics import median_low

from rlhf.algorithms.advantages import is_flat
from rlhf.algorithms.filters import label_untrained_for_log, needs_another_round, settle_failures
from rlhf.config.recipe import Recipe
from rlhf.data import PromptStream
from rlhf.data.order import PromptRecord
from rlhf.data.prompts import Draw
from rlhf.episodes.rollouts import PendingSamples, Rollouts
from rlhf.methods import Metrics
from rlhf.rewards.scorer import Scorer, needs_reference
from rlhf.runs.folder import RunFolder
from rlhf.runs.logs import METRICS, read_step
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
RECENT_STEPS = 8  # whose numbers of rounds decide how many rounds start at once
ROUNDS_METRIC = "dynamic_sampling/rounds"


@dataclass(frozen=True)
class _Prompts:
    """The prompts of one round. A step uses one round, or more with dynamic sampling."""

    draws: dict[str | int, Draw]  # by group
    step: int  # whose weights chose their sources
    state: DataState  # after these prompts
    skipped: dict[str, int]  # the prompts that were passed over, by cause


@dataclass
class _Round:
    """One draw of `prompts_per_step` prompts that no step has taken yet."""

    prompts: _Prompts
    wait: PendingSamples | None = None  # returns the samples; None while the episodes have not been started
    weights_version: int = 0  # of the engine when they started


@dataclass
class _Collected:
    """The prompts, scored samples and metrics that one step has collected so far, over its rounds of sampling."""

    prompts: list[_Prompts] = field(default_factory=list)
    metrics: list[Metrics] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    failed: list[Sample] = field(default_factory=list)  # those that a failure left without a reward of their own


class RolloutSource:
    """Supplies each step with freshly sampled and scored groups, in the order in which their prompts were drawn.

    On vLLM, rounds start before they are needed. One that no step takes within `rollout.max_staleness` is sampled
    again with newer weights, so no prompt is lost, and timing never decides what a step trains on.

    `state` and the prompts' record change only when a batch is complete. A resumed run draws again the rounds that
    were drawn ahead, and `state.decided` and `state.planned` make them the same.
    """

    def __init__(self, recipe: Recipe, stream: PromptStream, rollouts: Rollouts, scorer: Scorer, run: RunState) -> None:
        self._recipe, self._stream, self._rollouts, self._scorer = recipe, stream, rollouts, scorer
        self._record: PromptRecord = run.prompts
        self.state = self._seek(run.data, run.step)
        self._planned = deque(self.state.planned)
        self._newest = self.state  # after the last round that was drawn
        self._queue: deque[_Round] = deque()
        # The local engine decodes only while it is waited for, so it gains nothing from an early start.
        self._starts_early = recipe.rollout.engine == "vllm"
        self._max_staleness = recipe.rollout.max_staleness if self._starts_early else 0
        self._recent_rounds = deque(_logged_rounds(recipe, run.step) if self._starts_early else (), RECENT_STEPS)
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
                self._start_rounds(step, batch, self._plan(step, rounds_taken=len(batch.prompts)))
                round_ = self._queue.popleft()
                assert round_.wait  # a plan begins with the current step
                samples = round_.wait()  # from `Rollouts.start`; the local engine does all its decoding in here
            with clock("reward"):
                self._score(step, round_, samples, batch)
        with clock("generate"):
            early_metrics = self._prepare_next_step(step, batch) if self._starts_early else {}
        with clock("sync"):
            self._rollouts.release()
        return batch.samples, self._close_step(step, batch) | early_metrics

    def last_step(self, steps_done: int) -> int:
        return last_step(self._recipe, self._stream.order.epoch_size, self.state, steps_done)

    def _seek(self, saved: DataState, steps_done: int) -> DataState:
        """Move the prompt stream to the `saved` position, and return the data state to go on from."""
        stream, recipe, epochs = self._stream, self._recipe, self._recipe.train.epochs
        state = saved.for_order(stream.order, recipe.output_dir, self._record)
        stream.place = stream.order.seek(state.sources, state.position)
        epoch = stream.epoch(steps_done) if state.position else 0.0
        # Format 1, or a replay, saved no epoch for `state_to_resume` to check.
        if epochs and saved.epoch < epochs < epoch:
            raise too_few_epochs(epochs, recipe.output_dir, epoch)
        self._record.resize(stream.order.sizes)
        if recipe.data.sampling == "informative":
            stream.pick_by(self._record, state.cursors, state.decided)
        return replace(state, epoch=epoch, cursors=self._cursors())

    def _warn_if_steps_cut_epochs_short(self, steps_done: int) -> None:
        train = self._recipe.train
        uncapped = self._recipe.model_copy(update={"train": train.model_copy(update={"steps": None})})
        needed = last_step(uncapped, self._stream.order.epoch_size, self.state, steps_done)
        if train.epochs and needed > self.last_step(steps_done):
            log.warning(
                "train.steps=%d may end the run before train.epochs=%g, which takes about %d steps. "
                "Set train.steps=null to train them all.", train.steps, train.epochs, needed,
            )  # fmt: skip

    def _needs_a_round(self, batch: _Collected) -> bool:
        rounds, groups = len(batch.prompts), self._recipe.rollout.prompts_per_step
        return rounds == 0 or needs_another_round(batch.samples, rounds, groups, self._recipe.algorithm)

    def _expected_rounds(self) -> int:
        """Return how many rounds to start for a step, from the numbers that recent steps needed."""
        recent = sorted(self._recent_rounds) or [1]
        if self._max_staleness:  # a spare round is generated behind training, while a missing one stalls it
            return recent[len(recent) * 3 // 4]
        return median_low(recent)

    def _plan(self, step: int, rounds_taken: int = 0) -> list[int]:
        """Return the step that each upcoming round is meant for, from `step` to `max_staleness` steps after it.

        Later steps get only the fewest rounds that a recent step needed, so that few rounds become too stale.
        """
        own = [step] * max(self._expected_rounds() - rounds_taken, 1)
        later = range(step + 1, step + 1 + self._max_staleness)
        return own + [each for each in later for _ in range(min(self._recent_rounds, default=1))]

    def _start_rounds(self, step: int, batch: _Collected, plan: list[int]) -> None:
        """Start a round for each entry of `plan`, with the weights of `step`, unless it is under way already.

        By default a plan has one entry, so this draws and starts exactly one round.
        """
        rollout, train = self._recipe.rollout, self._recipe.train
        # Even rounds past the run's end are drawn, so that a run that is made longer gets the prompts of a long one.
        while len(self._queue) < len(plan):
            meant_for = self._planned.popleft() if self._planned else plan[len(self._queue)]
            self._queue.append(_Round(self._draw_prompts(meant_for)))
        epoch = batch.prompts[-1].state.epoch if batch.prompts else self.state.epoch
        for planned_step, round_ in zip(plan, self._queue, strict=False):
            is_past_the_end = planned_step > (train.steps or math.inf) or epoch >= (train.epochs or math.inf)
            if planned_step > step and is_past_the_end:
                break
            if not round_.wait:
                sizes = rollout.samples_per_prompt, rollout.temperature, rollout.max_new_tokens
                draws = round_.prompts.draws.items()
                tasks = [task for group, draw in draws for task in tasks_of(group, draw.prompt, *sizes)]
                round_.wait, round_.weights_version = self._rollouts.start(tasks, self._on_finished), step - 1
            epoch = round_.prompts.state.epoch

    def _prepare_next_step(self, step: int, batch: _Collected) -> Metrics:
        """Discard the samples that would be too stale for the next step, and start its rounds if staleness allows.

        `batch` is the complete batch of `step`. Returns the number of discarded rounds, as a metric.
        """
        self._recent_rounds.append(len(batch.prompts))
        discarded = 0
        for round_ in self._queue:
            if round_.wait and step - round_.weights_version > self._max_staleness:
                if not self._max_staleness:  # the servers may share GPUs with the trainer, so they must fall idle
                    round_.wait()
                round_.wait = None
                discarded += 1
        self._start_rounds(step, batch, [each for each in self._plan(step + 1) if each <= step + self._max_staleness])
        return {"dynamic_sampling/discarded_rounds": discarded} if self._recipe.algorithm.dynamic_sampling else {}

    def _draw_prompts(self, step: int) -> _Prompts:
        """Take the next `prompts_per_step` rows by the weights of `step`, tokenized, and number their groups."""
        stream, before = self._stream, self._newest
        dropped, failed = stream.dropped, stream.failed
        draws: dict[str | int, Draw] = dict(
            enumerate(stream.draw(self._recipe.rollout.prompts_per_step, step), before.groups)
        )
        self._newest = replace(
            before,
            position=stream.place.position,
            sources=stream.order.to_save(stream.place),
            groups=before.groups + len(draws),
            epoch=stream.epoch(step),
            cursors=self._cursors(),
        )
        skipped = {"num_overlong_prompts": stream.dropped - dropped, "num_template_errors": stream.failed - failed}
        return _Prompts(draws, step, self._newest, skipped)

    def _cursors(self) -> tuple[int, ...]:
        return tuple(self._stream.picker.cursors) if self._stream.picker else ()

    def _on_finished(self, sample: Sample) -> None:
        """Start scoring a finished sample, without waiting, while the other samples are still being generated."""
        self._scorer.start(sample)
        if self._recipe.rollout.engine == "vllm" and self._recipe.log.rollouts == "all":
            encode_early(sample)

    def _score(self, step: int, round_: _Round, samples: list[Sample], batch: _Collected) -> None:
        """Wait for a round's rewards, and add it to the batch."""
        metrics = interruptibly(lambda: self._scorer.finish(samples, step, self._rollouts.chat))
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
        state = replace(state.without_plans(), unscored_steps=self._count_unscored_steps(step, batch.samples, state))
        if self._stream.order.mix.has_schedule:
            state = replace(state, planned=(*(round_.prompts.step for round_ in self._queue), *self._planned))
        label_untrained_for_log(batch.samples, self._recipe)
        draws = {group: draw for prompts in batch.prompts for group, draw in prompts.draws.items()}
        new = {(draw.source, draw.row) for draw in draws.values() if record.is_new(draw.source, draw.row)}
        for group in by_group(batch.samples):
            draw, rewards = draws[group[0].group], [sample.reward for sample in group if sample.reward is not None]
            record.add(draw.source, draw.row, step, draw.epoch, rewards, is_flat(rewards))
        metrics = combine_rounds(batch.metrics) | {"data/epoch": state.epoch}
        if picker:
            cursors = [draw.cursor for round_ in self._queue for draw in round_.prompts.draws.values() if draw.cursor]
            state = replace(state, decided=(*cursors, *picker.decided))
            metrics["data/new_prompts"] = len(new)
            metrics["data/passed_over"] = sum(state.cursors) - sum(self.state.cursors) - len(draws)
            metrics["data/flat_share"] = record.flat_share()
        if self._recipe.algorithm.dynamic_sampling:
            metrics[ROUNDS_METRIC] = len(batch.prompts)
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
        is_whole_run = steps == step == last_step(self._recipe, self._stream.order.epoch_size, state, step)
        if steps >= MAX_STEPS_WITHOUT_A_REWARD or is_whole_run:
            raise RunError(
                f"No sample of {steps} {'step' if steps == 1 else 'steps'} in a row has a reward, so nothing was "
                f"learnt. The last one's cause is: {_causes(played[-1]) or 'no reward gave it a number'}"
            )
        return steps


def open_stream(recipe: Recipe, rollouts: Rollouts) -> PromptStream:
    """Open the sources in `data.train`, each with its own chat format and token budget."""
    return PromptStream(recipe.data, rollouts.format_of, recipe.seed, needs_reference(recipe.rewards))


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
        groups_left *= state.groups / max(state.epoch * rows, state.groups)  # a fork may have left rows behind
        if algorithm.dynamic_sampling:
            rounds = min(max(state.groups / (steps_done * prompts), 1), algorithm.dynamic_sampling_max_rounds)
    steps = steps_done + max(math.ceil(round(groups_left / (prompts * rounds), 6)), 1)
    return min(steps, train.steps or steps)


def tasks_of(group: str | int, prompt: Prompt, count: int, temperature: float, max_tokens: int) -> list[Task]:
    """Return `count` tasks that each ask for one sample of `prompt`. `group` is the id that they share.

    `max_tokens` holds unless the prompt's source has a limit of its own.
    """
    max_tokens = prompt.max_new_tokens or max_tokens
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


def _logged_rounds(recipe: Recipe, steps_done: int) -> list[int]:
    """Return how many rounds dynamic sampling needed in each of the last steps of a resumed run, from its metrics."""
    path = RunFolder(recipe.output_dir).path / METRICS
    if not (recipe.algorithm.dynamic_sampling and path.exists()):
        return []
    steps = range(1, steps_done + 1)[-RECENT_STEPS:]
    # Only a step's own row is parsed, since a crash may have damaged what follows the checkpoint.
    return [int(line.row.get(ROUNDS_METRIC, 1)) for step in steps for line in islice(read_step(path, step, dict), 1)]


def _has_failed(sample: Sample) -> bool:
    """Return whether a sample is unscored because its environment failed, or because of its own response."""
    return sample.reward is None and (sample.failure == "response" or "environment" in sample.details)


def _causes(sample: Sample) -> str:
    return "; ".join(f"{name}: {detail}" for name, detail in sample.details.items())
