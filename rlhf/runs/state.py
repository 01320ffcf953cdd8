"""The state that a run carries from step to step, apart from its models. Checkpoints store it."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlhf.algorithms.advantages import Moments
from rlhf.config.data import training_sources
from rlhf.data.order import Order, PromptRecord, SourcePlace
from rlhf.models.precision import rounding_key
from rlhf.runs.inputs import Inputs
from rlhf.runtime.errors import InputError
from rlhf.runtime.text import printable

log = logging.getLogger(__name__)

# DPO's reference logprobs as [rows, 2], by the `tokens_key` of the rows' table. NaN until a row is computed.
ReferenceLogprobs = dict[str, NDArray[np.float64]]


@dataclass(frozen=True)
class DataState:
    """A run's place in its data, after its finished steps."""

    position: int = 0  # in the stream of rows
    groups: int = 0  # drawn so far, and so the next group's id, which seeds its samples. Offline: the rows trained on.
    fingerprint: str | None = None  # of data.train's rows; without `sources`, of its weights too
    replayed: str | None = None  # a hash of the rows that were replayed so far
    epoch: float = 0.0
    unscored_steps: int = 0  # consecutive steps, up to the latest, in which no sample got a reward
    cursors: tuple[int, ...] = ()  # of informative sampling, one for each source
    decided: tuple[int, ...] = ()  # informative sampling's cursor after each prompt picked for a later step
    planned: tuple[int, ...] = ()  # under a schedule of weights, the step that each round drawn ahead was meant for
    sources: tuple[SourcePlace, ...] = ()  # older checkpoints have only `position`
    old_weights: tuple[float | None, ...] = ()  # without `sources`: the weights that led to `position`
    may_change_rows: bool = False  # a fork has yet to open its data

    def without_plans(self) -> "DataState":
        """Return a copy that forgets the draws made for later steps, which do not hold under other settings."""
        return replace(self, decided=(), planned=())

    def with_old_weights(self, settings: dict[str, Any]) -> "DataState":
        """Return a copy with the weights in a checkpoint's `settings`, if it needs them to find each source's place."""
        if self.sources or self.old_weights or not self.fingerprint:
            return self
        return replace(self, old_weights=tuple(source.get("weight") for source in training_sources(settings["data"])))

    def for_order(
        self,
        order: Order,
        output_dir: str,
        record: PromptRecord | None = None,
        legacy_fingerprints: Callable[[], Sequence[str | None]] | None = None,
    ) -> "DataState":
        """Return a copy that has a place for each source of `order`, whatever their weights are now.

        Other rows raise InputError, except in a fork, whose `record` is then rearranged to match. `legacy_fingerprints`
        gives the sources' fingerprints as an earlier release computed them.
        """
        state = self if self.sources else self._with_sources(order, legacy_fingerprints)
        if state.fingerprint != order.fingerprint:
            if not self.may_change_rows:
                raise InputError(
                    f"output_dir={output_dir} holds a run that trained on other rows than data.train has now, or with "
                    "another data.chat_template. Restore the data, or choose another output_dir for a new run."
                )
            state = state._with_other_sources(order, record or PromptRecord())
        return replace(state, fingerprint=order.fingerprint, replayed=None, old_weights=(), may_change_rows=False)

    def _with_sources(
        self, order: Order, legacy_fingerprints: Callable[[], Sequence[str | None]] | None
    ) -> "DataState":
        """Return a new or an older state with `sources`, or unchanged if it is not of the rows in `order`."""
        if self.fingerprint is None:
            return replace(self, fingerprint=order.fingerprint, sources=order.to_save(order.start))
        saved = self.fingerprint, self.position, self.old_weights
        place = order.old_place(*saved, order.fingerprints)
        if place is None and legacy_fingerprints:
            place = order.old_place(*saved, legacy_fingerprints())
        return self if place is None else replace(self, fingerprint=order.fingerprint, sources=order.to_save(place))

    def _with_other_sources(self, order: Order, record: PromptRecord) -> "DataState":
        """Return a copy in which each source of `order` has the place of a saved one with its rows, or else starts."""
        unclaimed, origins = dict(enumerate(self.sources)), list[int | None]()
        sources = list(order.to_save(order.start))
        for index, fingerprint in enumerate(order.fingerprints):
            origin = next((old for old, saved in unclaimed.items() if saved.fingerprint == fingerprint), None)
            origins.append(origin)
            if origin is None:
                path = printable(order.sources[index].path)
                log.warning("%s has other rows than the parent run trained on, so it starts at its beginning.", path)
            else:
                sources[index] = unclaimed.pop(origin)
        record.rearrange(origins)
        cursors = tuple(0 if origin is None else self.cursors[origin] for origin in origins) if self.cursors else ()
        position = sum(source.drawn for source in sources)
        return replace(self.without_plans(), sources=tuple(sources), cursors=cursors, position=position, epoch=0.0)


@dataclass
class LearnerState:
    """What a learner carries from step to step, apart from the weights and the optimizer."""

    running: Moments = field(default_factory=Moments)  # of the rewards
    updates: dict[str, int] = field(default_factory=dict)  # applied so far, by model; sets the learning rate
    nonfinite_streaks: dict[str, int] = field(default_factory=dict)  # consecutive skipped updates, by model
    kl_coef: float | None = None  # the next step's, once `kl_target` has adapted it

    def count_update(self, model: str, grad_norm: float) -> bool:
        """Record an optimizer step of `model`, and return whether its gradient was finite, and so was applied."""
        applied = math.isfinite(grad_norm)
        self.updates[model] = self.updates.get(model, 0) + applied
        self.nonfinite_streaks[model] = 0 if applied else self.nonfinite_streaks.get(model, 0) + 1
        return applied


@dataclass
class RunState:
    """Everything but the models that a run's next step depends on. Sampling seeds follow from its place in the data."""

    step: int = 0
    data: DataState = field(default_factory=DataState)
    learner: LearnerState = field(default_factory=LearnerState)
    bases: dict[str, str] = field(default_factory=dict)  # each pretrained model's fingerprint, by its recipe key
    base_checksums: dict[str, str] = field(default_factory=dict)  # of all their bytes; format 3 has none
    inputs: Inputs = field(default_factory=dict)  # the fingerprints of the code and files that the recipe names
    rounding_key: str | None = None  # of float32 weights to bfloat16; formats 1 and 2 have none
    micro_batch_tokens: int | None = None  # what `auto` chose on a GPU, which a resume keeps
    local_batch_size: int | None = None  # the same, for the local engine
    engine: str | None = None  # the `rollout.engine` in use, never `auto`; older releases did not record it
    first_step: int = 0  # the step that a fork started after; its logs begin there
    forked_from: str | None = None  # the `train.fork_from` that it started with
    optimizer_start: dict[str, int] = field(default_factory=dict)  # by model: the updates of a parent's other optimizer

    def __post_init__(self) -> None:
        # These are not fields, as each has a file of its own.
        self.reference: ReferenceLogprobs = {}
        self.prompts = PromptRecord()

    def free_data(self, settings: dict[str, Any]) -> None:
        """Let a fork go on from this state with any data. `settings` are the parent's, as its checkpoint has them."""
        self.data = replace(self.data.with_old_weights(settings), replayed=None, may_change_rows=True)

    @property
    def has_trained(self) -> bool:
        """True once the run has finished a step of its own. Until then it has nothing to save."""
        return self.step > self.first_step

    def settle_rounding_key(self, seed: int) -> str:
        """Return the seed for stochastically rounding trained weights to bfloat16. The first call sets it.

        It depends on the starting weights too, so that SFT and the RL after it round differently under one seed.
        """
        self.rounding_key = self.rounding_key or rounding_key(seed, self.bases.get("model.name"))
        return self.rounding_key
