"""The `algorithm` section, for RL and for the offline methods."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, field_serializer

from rlhf.config.registry import ALGORITHMS, AlgorithmSpec, Reduction, Statistic
from rlhf.config.section import FreeForm, Section

KlEstimator = Literal["k1", "k2", "k3", "k3_ratio"]
SIMPO_BETA = 2.0


class AlgorithmConfig(Section):
    """The `algorithm` section of RL. Where the named algorithm has its own default for a key, null takes that."""

    name: str = "grpo"
    """A name that `rlhf algorithms` lists, or that `plugin` registers."""
    plugin: str | None = None
    """A Python file or module that calls `rlhf.register_algorithm`."""
    options: FreeForm = Field(default_factory=dict)
    """The plug-in's own settings, which it reads as `config.options`."""

    credit: Literal["outcome", "process"] = "outcome"
    """`process` leaves the rewards of turns, steps and tokens where they were earned. `outcome` uses only their sum."""
    norm_mean: Statistic | None = None
    """The rewards whose mean is subtracted from each reward."""
    norm_std: Statistic | None = None
    """The rewards whose standard deviation divides each reward."""
    whiten_advantages: bool | None = None
    """Give the step's token advantages mean 0 and variance 1."""
    reduction: Reduction | None = None
    """How token losses are weighted."""
    token_budget: int | None = Field(default=None, gt=0)
    """The constant length of the `token_budget` reduction; if null, the largest `max_new_tokens` in training."""

    clip_low: float | None = Field(default=None, ge=0, le=1)
    """The ratio is clipped below at 1 − this."""
    clip_high: float | None = Field(default=None, ge=0)
    """The ratio is clipped above at 1 + this."""
    dual_clip: float | None = Field(default=None, gt=1)
    """Caps the ratio of tokens whose advantage is negative."""
    sapo_tau_pos: float = Field(default=1.0, gt=0)
    """SAPO's gate temperature for positive advantages."""
    sapo_tau_neg: float = Field(default=1.05, gt=0)
    """SAPO's gate temperature for the other advantages."""
    m2po_budget: float = Field(default=0.04, gt=0)
    """M2PO's bound on the mean squared log-ratio."""

    kl_coef: float = Field(default=0.0, ge=0)
    """Weight of the KL to the reference model; with `kl_target`, its first value."""
    kl_target: float | None = Field(default=None, gt=0)
    """Adapt `kl_coef` after each step to bring the KL of a whole response to this many nats; if null, it is fixed."""
    kl_horizon: int = Field(default=10_000, ge=1)
    """Samples over which the adaptive `kl_coef` moves by about a fifth at most."""
    kl_estimator: KlEstimator = "k3"
    """The per-token estimate of that KL in the loss."""
    kl_in_reward: bool | None = None
    """Put the KL penalty into the token rewards, and not into the loss."""
    log_kl: bool = False
    """Log `kl` even when `kl_coef` is 0."""
    reference_model: str | None = None
    """The reference model; `model.name` if null."""
    entropy_coef: float = Field(default=0.0, ge=0)
    """Weight of the entropy bonus."""
    router_balance_coef: float = Field(default=0.0, ge=0)
    """Weight of the experts' load-balancing loss, taken over a whole update. It costs one more forward pass."""

    sampler_correction: Literal["tis", "icepop", "in_ratio", "none"] = "tis"
    """How the gap between the sampler's and the trainer's probabilities is corrected."""
    sampler_clip_low: float = Field(default=0.0, ge=0, le=1)
    """Lower bound of `tis` and `icepop`."""
    sampler_clip_high: float = Field(default=2.0, ge=1)
    """Upper bound of `tis` and `icepop`."""
    seq_logprob_error_threshold: float | None = Field(default=None, ge=1)
    """Mask samples whose sequence logprob error is above this."""
    force_on_policy_ratio: bool | None = None
    """Make the ratio exactly 1 and skip the `old` pass; if null, on wherever that is exact."""

    overlong_filtering: bool = False
    """Keep truncated samples out of the loss."""
    overlong_buffer: int | None = Field(default=None, ge=0)
    """The last tokens of the budget, over which the length penalty grows; 0 turns it off."""
    overlong_penalty: float = Field(default=1.0, ge=0)
    """The length penalty at the full budget."""
    dynamic_sampling: bool | None = None
    """Replace groups whose rewards are all equal with fresh ones."""
    dynamic_sampling_max_rounds: int = Field(default=10, ge=1)
    """The most rounds of prompts that one step draws."""

    invalid_tool_call_advantage: float | None = None
    """Replaces the advantage of a turn whose tool call did not parse."""
    malformed_thinking_advantage: float | None = None
    """Replaces the advantage of a turn with a repeated or stray thinking tag."""
    advantage_clip_low: float | None = None
    """Advantages are clipped below at this signed value."""
    advantage_clip_high: float | None = None
    """Advantages are clipped above at this signed value."""

    gamma: float = Field(default=1.0, ge=0, le=1)
    """Discount per token."""
    gae_lambda: float = Field(default=1.0, ge=0, le=1)
    """GAE's λ."""
    value_clip: float | None = Field(default=0.2, gt=0)
    """How far a value may move in a step before its loss is clipped; null never clips."""
    critic_warmup_steps: int = Field(default=0, ge=0)
    """Steps at the start in which only the critic trains."""
    critic_model: str | None = None
    """The critic's backbone; `model.name` if null. Its value head starts at zero, unless it is a reward model."""
    critic_lr: float | None = Field(default=None, ge=0)
    """The critic's learning rate; `optimizer.lr` if null."""

    teachers: dict[str, str] = Field(default_factory=dict)
    """Teacher models by alias."""
    teacher_key: str = "data_source"
    """The column that holds a row's teacher alias."""
    default_teacher: str | None = None
    """The alias for rows that name no known teacher; if null, the only teacher."""

    @field_serializer("options")
    def _options_as_dict(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return dict(options)  # a plug-in's copy of this section holds another kind of mapping

    @property
    def spec(self) -> AlgorithmSpec:
        return ALGORITHMS[self.name]

    @property
    def needs_reference(self) -> bool:
        return self.kl_coef > 0 or self.log_kl or self.spec.needs_reference

    @property
    def reward_kl_coef(self) -> float:
        """The weight of the KL penalty in the token rewards: 0 if the penalty is in the loss."""
        return self.kl_coef if self.kl_in_reward else 0.0

    @property
    def loss_kl_coef(self) -> float:
        """The weight of the KL penalty in the loss: 0 if the penalty is in the token rewards."""
        return 0.0 if self.kl_in_reward else self.kl_coef

    def overlong_buffer_of(self, max_new_tokens: int) -> int:
        """Return the overlong buffer of a response with this limit. By default it is a fifth of that, or 0."""
        if self.overlong_buffer is not None:
            return self.overlong_buffer
        return max_new_tokens // 5 if self.spec.overlong_shaping else 0

    def with_defaults(self, response_limits: Sequence[int], updates: int) -> "AlgorithmConfig":
        """Return a copy in which each null key has this algorithm's default, if it has one.

        `response_limits` has each training source's `max_new_tokens`, and `updates` is the number of optimizer steps
        in one training step, over all its passes. `overlong_buffer` stays null if it differs between the sources.
        """
        spec, buffers = self.spec, {self.overlong_buffer_of(limit) for limit in response_limits}
        defaults = {
            "norm_mean": spec.norm_mean,
            "norm_std": spec.norm_std,
            "whiten_advantages": spec.whiten_advantages,
            "reduction": spec.reduction,
            "token_budget": max(response_limits) if (self.reduction or spec.reduction) == "token_budget" else None,
            "clip_low": spec.clip_low if spec.reads_clip_range else None,
            "clip_high": spec.clip_high if spec.reads_clip_range else None,
            "kl_in_reward": spec.allows_reward_kl,
            "force_on_policy_ratio": updates == 1 and self.sampler_correction != "in_ratio",
            "overlong_buffer": buffers.pop() if len(buffers) == 1 else None,
            "dynamic_sampling": spec.dynamic_sampling,
            "default_teacher": next(iter(self.teachers)) if len(self.teachers) == 1 else None,
        }
        filled = self.model_copy(update={"options": {**spec.options, **self.options}} if spec.options else None)
        for key, value in defaults.items():
            if getattr(self, key) is None:
                filled.set_default(key, value)
        return filled


@dataclass(frozen=True, kw_only=True)
class OfflineSpec:
    """An offline method's defaults and needs, as `AlgorithmSpec` holds an RL algorithm's."""

    lr: float  # the default learning rate, without LoRA
    keys: tuple[str, ...]  # the keys of `algorithm` that it reads
    reads_pairs: bool = False
    needs_reference: bool = False
    scores: bool = False  # its model gives a sequence one number, and no logprobs


METHODS = {
    "sft": OfflineSpec(lr=2e-5, keys=("train_on",)),
    "reward_model": OfflineSpec(lr=1e-5, keys=("center_coef",), reads_pairs=True, scores=True),
    "dpo": OfflineSpec(
        lr=1e-6,
        keys=("train_on", "loss", "beta", "label_smoothing", "simpo_gamma", "sft_coef", "reference_model"),
        reads_pairs=True,
        needs_reference=True,
    ),
}


class OfflineAlgorithmConfig(Section):
    """The `algorithm` section of SFT, reward models and DPO."""

    name: Literal["sft", "reward_model", "dpo"]
    """The method."""
    train_on: Literal["assistant", "last", "all"] = "assistant"
    """Which tokens are trained: those of each assistant turn, of the last one, or, in SFT, of the whole row."""
    loss: Literal["sigmoid", "hinge", "ipo", "simpo", "orpo"] = "sigmoid"
    """DPO's loss. `simpo` and `orpo` load no reference model."""
    beta: float = Field(default=0.1, gt=0)
    """DPO's β; 2 by default with `simpo`."""
    simpo_gamma: float = Field(default=0.5, ge=0)
    """SimPO's target margin."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=0.5)
    """The share of pairs that the `sigmoid` loss assumes to be mislabelled."""
    sft_coef: float = Field(default=0.0, ge=0)
    """Weight in DPO of the SFT loss on the chosen completions."""
    reference_model: str | None = None
    """DPO's reference; `model.name` if null."""
    center_coef: float = Field(default=0.0, ge=0)
    """Weight of the term that keeps a reward model's scores near 0."""
    router_balance_coef: float = Field(default=0.0, ge=0)
    """Weight of the experts' load-balancing loss."""

    @property
    def spec(self) -> OfflineSpec:
        return METHODS[self.name]

    @property
    def needs_reference(self) -> bool:
        return self.spec.needs_reference and self.loss not in ("simpo", "orpo")

    @property
    def default_beta(self) -> float:
        return SIMPO_BETA if self.loss == "simpo" else type(self).model_fields["beta"].default
