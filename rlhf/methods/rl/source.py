"""Where a step's samples come from when they are generated: prompts in order, ahead of training if allowed."""

import math
from collections import deque
from dataclasses import dataclass, replace

from rlhf.algorithms.failures import settle_failures
from rlhf.algorithms.filters import needs_another_round
from rlhf.algorithms.normalize import is_flat
from rlhf.algorithms.untrained import mark_untrained
from rlhf.config.recipe import Recipe
from rlhf.data import PromptStream
from rlhf.data.order import PromptRecord
from rlhf.data.prompts import Draw
from rlhf.episodes.dialogue import Task
from rlhf.episodes.worker import RolloutWorker, Round, Scored
from rlhf.runtime.errors import InputError, RunError
from rlhf.types import Prompt, Sample, by_group

MAX_FAILING_STEPS = 3  # in a row, in each of which over half of the episodes fail
MAX_STEPS_WITHOUT_A_REWARD = 10


@dataclass(frozen=True)
class DataState:
    """The data that finished steps have used up."""

    position: int = 0  # in the prompt stream
    groups: int = 0  # drawn so far: the next group's id, which also seeds its samples. Offline, the rows trained.
    fingerprint: str | None = None  # of data.train
    replayed: str | None = None  # of the replayed rows so far
    epoch: float = 0.0
    unscored_steps: int = 0  # the latest, in a row, in which the rewards scored no sample
    cursors: tuple[int, ...] = ()  # of informative sampling, one for each source
    decided: tuple[int, ...] = ()  # the cursor after each pick that it has made for later steps


def seek(stream: PromptStream, state: DataState, output_dir: str) -> DataState:
    state = with_fingerprint(state, stream.fingerprint, output_dir)
    stream.position = state.position
    return replace(state, epoch=stream.epoch() if state.position else 0.0)


def last_step(recipe: Recipe, rows: int, state: DataState, steps_done: int) -> int:
    """It assumes that rows go on being dropped, and rounds drawn, at the rates so far."""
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


def with_fingerprint(state: DataState, fingerprint: str, output_dir: str) -> DataState:
    if state.fingerprint not in (None, fingerprint):
        raise InputError(
            f"output_dir={output_dir} holds a run that trained on other rows than data.train has now, or with "
            "another data.chat_template. Restore the data, or choose another output_dir for a new run."
        )
    return replace(state, fingerprint=fingerprint, replayed=None)


@dataclass(frozen=True)
class _Drawn:
    """A round's prompts. Other ranks than the first have none."""

    draws: dict[str | int, Draw]  # by group
    state: DataState  # once it is used up
    skipped: dict[str, int]  # prompts, by cause


@dataclass(frozen=True)
class _Begun:
    drawn: _Drawn
    round: Round
    weights_version: int


class LiveSource:
    """Rank 0 alone has the `stream`, and keeps the `record`. Both `state` and `record` change only as a batch is taken.

    A resumed run draws again the rounds that were drawn ahead, and `state.decided` makes them the same.
    """

    def __init__(
        self, recipe: Recipe, worker: RolloutWorker, stream: PromptStream | None, state: DataState, record: PromptRecord
    ) -> None:
        self._recipe, self._worker, self._stream, self._record = recipe, worker, stream, record
        self._from_lead = worker.topology.from_lead
        self.state, self._rows = self._from_lead(lambda: self._open(state))
        self._newest = self.state  # after the last round that was drawn
        self._waiting: deque[_Drawn] = deque()
        self._ahead: deque[_Begun] = deque()
        self._used: list[_Drawn] = []  # by this step
        self._samples: list[Sample] = []
        self._rounds: list[dict[str, float]] = []  # the metrics of each that the step has used
        self._failed: list[Sample] = []  # of the step, those that a failure left without a reward of their own
        self._failing_steps, self._step = 0, 0

    def last_step(self, steps_done: int) -> int:
        return last_step(self._recipe, self._rows, self.state, steps_done)

    def sync(self, steps_done: int) -> None:
        self._worker.load(steps_done)

    def generate(self, step: int) -> None:
        rollout, self._step = self._recipe.rollout, step
        # Each step uses at least one round, so one begun k rounds ahead is at most k steps stale.
        ahead = rollout.max_staleness if rollout.engine == "vllm" else 0
        # Even rounds past the run's end are drawn, so that a run that is made longer gets the prompts of a long one.
        while len(self._ahead) + len(self._waiting) <= ahead:
            self._waiting.append(self._draw_round())
        while self._waiting and (not self._ahead or self._is_round_sure_to_be_used(step)):
            self._ahead.append(self._begin_round(self._waiting.popleft(), step))
        self._ahead[0].round.generate()

    def score(self) -> None:
        begun = self._ahead.popleft()
        samples, metrics = begun.round.score()
        for sample in samples:
            sample.weights_version = begun.weights_version
        self._failed += filter(_has_failed, samples)
        if self._recipe.has_rewards:
            settle_failures(samples)
        self._samples += samples
        self._rounds.append(metrics | begun.drawn.skipped)
        self._used.append(begun.drawn)

    def has_batch(self) -> bool:
        rounds, groups, algorithm = len(self._rounds), self._recipe.rollout.prompts_per_step, self._recipe.algorithm
        return rounds > 0 and not self._from_lead(lambda: needs_another_round(self._samples, rounds, groups, algorithm))

    def release(self) -> None:
        self._worker.engine.release()

    def take_batch(self) -> Scored:
        samples, rounds, used = self._samples, self._rounds, self._used
        self._samples, self._rounds, self._used = [], [], []
        self.state, metrics = self._from_lead(lambda: self._close_step(samples, used))
        if self._recipe.algorithm.dynamic_sampling:
            metrics["dynamic_sampling/rounds"] = len(rounds)
        return samples, combine_rounds(rounds) | metrics

    def finish(self, steps_done: int) -> None:
        if self._recipe.rollout.urls:
            self._worker.engine.load(steps_done)  # servers that outlive the run keep its last weights

    def _open(self, state: DataState) -> tuple[DataState, int]:
        stream = self._stream
        assert stream is not None
        self._record.resize(stream.sizes)
        if self._recipe.data.sampling == "informative":
            stream.pick_by(self._record, state.cursors, state.decided)
        return replace(state, cursors=tuple(stream.picker.cursors) if stream.picker else ()), sum(stream.sizes)

    def _draw_round(self) -> _Drawn:
        draws: dict[str | int, Draw] = {}
        self._newest, skipped = self._from_lead(lambda: self._draw_into(draws))
        return _Drawn(draws, self._newest, skipped)

    def _draw_into(self, draws: dict[str | int, Draw]) -> tuple[DataState, dict[str, int]]:
        stream, before = self._stream, self._newest
        assert stream is not None
        dropped, failed = stream.dropped, stream.failed
        draws.update(enumerate(stream.draw(self._recipe.rollout.prompts_per_step), before.groups))
        cursors = tuple(stream.picker.cursors) if stream.picker else ()
        state = replace(
            before, position=stream.position, groups=before.groups + len(draws), epoch=stream.epoch(), cursors=cursors
        )
        return state, {"num_overlong_prompts": stream.dropped - dropped, "num_template_errors": stream.failed - failed}

    def _is_round_sure_to_be_used(self, step: int) -> bool:
        """The one after those that have begun."""
        train = self._recipe.train
        has_steps_left = step + len(self._ahead) <= (train.steps or math.inf)
        return has_steps_left and self._ahead[-1].drawn.state.epoch < (train.epochs or math.inf)

    def _begin_round(self, drawn: _Drawn, step: int) -> _Begun:
        rollout = self._recipe.rollout
        sizes = rollout.samples_per_prompt, rollout.temperature, rollout.max_new_tokens
        tasks = [task for group, draw in drawn.draws.items() for task in tasks_of(group, draw.prompt, *sizes)]
        return _Begun(drawn, self._worker.begin(tasks, step + len(self._ahead)), step - 1)

    def _close_step(self, samples: list[Sample], used: list[_Drawn]) -> tuple[DataState, dict[str, float]]:
        assert self._stream is not None
        state, picker = used[-1].state, self._stream.picker
        failed, self._failed = self._failed, []
        self._stop_if_episodes_keep_failing(failed, len(samples))
        state = replace(state, unscored_steps=self._stop_if_nothing_is_scored(samples, state), decided=())
        mark_untrained(samples, self._recipe)
        draws = {group: draw for drawn in used for group, draw in drawn.draws.items()}
        new = {(draw.source, draw.row) for draw in draws.values() if self._record.is_new(draw.source, draw.row)}
        for group in by_group(samples):
            draw, rewards = draws[group[0].group], [sample.reward for sample in group if sample.reward is not None]
            self._record.add(draw.source, draw.row, self._step, draw.epoch, rewards, is_flat(rewards))
        metrics = {"data/epoch": state.epoch}
        if picker:
            later = [*(begun.drawn for begun in self._ahead), *self._waiting]
            cursors = [draw.cursor for drawn in later for draw in drawn.draws.values() if draw.cursor]
            state = replace(state, decided=(*cursors, *picker.decided))
            metrics["data/new_prompts"] = len(new)
            metrics["data/passed_over"] = sum(state.cursors) - sum(self.state.cursors) - len(draws)
            metrics["data/flat_share"] = self._record.flat_share()
        return state, metrics

    def _stop_if_episodes_keep_failing(self, failed: list[Sample], total: int) -> None:
        self._failing_steps = self._failing_steps + 1 if len(failed) > total / 2 else 0
        if self._failing_steps == MAX_FAILING_STEPS:
            subject = "The environment" if "environment" in failed[-1].details else "Sampling or scoring"
            share = "every sample" if len(failed) == total else "most samples"
            raise RunError(
                f"{subject} failed on {share} of {self._failing_steps} steps in a row ({len(failed)} of {total} in "
                f"the latest), last with {failed[-1].details.get('environment') or _causes(failed[-1])}"
            )

    def _stop_if_nothing_is_scored(self, samples: list[Sample], state: DataState) -> int:
        """Returns how many steps in a row have had no reward."""
        played = [sample for sample in samples if not _has_failed(sample)]
        is_unscored = self._recipe.has_rewards and played and all(sample.reward is None for sample in samples)
        steps = self.state.unscored_steps + 1 if is_unscored else 0
        is_whole_run = steps == self._step == last_step(self._recipe, self._rows, state, self._step)
        if steps >= MAX_STEPS_WITHOUT_A_REWARD or is_whole_run:
            raise RunError(
                f"No sample of {steps} step{'s' * (steps > 1)} in a row has a reward, so nothing was learnt. "
                f"The last one's cause is: {_causes(played[-1]) or 'no reward gave it a number'}"
            )
        return steps


def _has_failed(sample: Sample) -> bool:
    """Whether its environment failed, or its response kept it from being scored."""
    return sample.reward is None and (sample.failure == "response" or "environment" in sample.details)


def _causes(sample: Sample) -> str:
    return "; ".join(f"{name}: {detail}" for name, detail in sample.details.items())


def tasks_of(group: str | int, prompt: Prompt, count: int, temperature: float, max_tokens: int) -> list[Task]:
    return [
        Task(group=group, member=member, prompt=prompt, temperature=temperature, max_tokens=max_tokens)
        for member in range(count)
    ]


def combine_rounds(rounds: list[dict[str, float]]) -> dict[str, float]:
    """Counts add up, and anything else is averaged over the rounds that have it."""
    counts = ("/errors", "/timeouts", "/invalid_references", "num_overlong_prompts", "num_template_errors")
    values = {name: [metrics[name] for metrics in rounds if name in metrics] for row in rounds for name in row}
    return {name: sum(row) if name.endswith(counts) else sum(row) / len(row) for name, row in values.items()}
