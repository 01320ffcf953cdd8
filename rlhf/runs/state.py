"""The state that a run carries from step to step, apart from its models. Checkpoints store it."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from rlhf.algorithms.advantages import Moments
from rlhf.data.order import PromptRecord
from rlhf.models.precision import rounding_key
from rlhf.runs.inputs import Inputs
from rlhf.runtime.errors import InputError

# DPO's reference logprobs as [rows, 2], by the fingerprint of the rows' table. NaN until a row is computed.
ReferenceLogprobs = dict[str, NDArray[np.float64]]


@dataclass(frozen=True)
class DataState:
    """A run's place in its data, after its finished steps."""

    position: int = 0  # in the stream of rows
    groups: int = 0  # drawn so far, and so the next group's id, which seeds its samples. Offline: the rows trained on.
    fingerprint: str | None = None  # of data.train
    replayed: str | None = None  # a hash of the rows that were replayed so far
    epoch: float = 0.0
    unscored_steps: int = 0  # consecutive steps, up to the latest, in which no sample got a reward
    cursors: tuple[int, ...] = ()  # of informative sampling, one for each source
    decided: tuple[int, ...] = ()  # informative sampling's cursor after each prompt picked for a later step

    def for_rows(self, fingerprint: str, output_dir: str) -> "DataState":
        """Return a copy that records the training data's `fingerprint`. Raise InputError if it has another."""
        if self.fingerprint not in (None, fingerprint):
            raise InputError(
                f"output_dir={output_dir} holds a run that trained on other rows than data.train has now, or with "
                "another data.chat_template. Restore the data, or choose another output_dir for a new run."
            )
        return replace(self, fingerprint=fingerprint, replayed=None)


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

    def __post_init__(self) -> None:
        # These are not fields, as each has a file of its own.
        self.reference: ReferenceLogprobs = {}
        self.prompts = PromptRecord()

    def settle_rounding_key(self, seed: int) -> str:
        """Return the seed for stochastically rounding trained weights to bfloat16. The first call sets it.

        It depends on the starting weights too, so that SFT and the RL after it round differently under one seed.
        """
        self.rounding_key = self.rounding_key or rounding_key(seed, self.bases.get("model.name"))
        return self.rounding_key
