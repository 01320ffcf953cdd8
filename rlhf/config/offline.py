"""The recipe of SFT, reward models and DPO, which train on a data set as it is."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from rlhf.config.data import OfflineDataConfig
from rlhf.config.recipe import EngineConfig, ModelConfig, OptimizerConfig, Recipe, Tracker
from rlhf.config.section import Section, WholeRecipe


@dataclass(frozen=True, kw_only=True)
class OfflineSpec:
    lr: float
    keys: tuple[str, ...]  # of `algorithm`, that it reads
    reads_pairs: bool = False
    needs_reference: bool = False
    scores: bool = False  # its model gives a sequence one number, and no logprobs


METHODS = {
    "sft": OfflineSpec(lr=2e-5, keys=("train_on",)),
    "reward_model": OfflineSpec(lr=1e-5, keys=("center_coef",), reads_pairs=True, scores=True),
    "dpo": OfflineSpec(
        lr=1e-6,
        keys=("train_on", "loss", "beta", "label_smoothing", "sft_coef", "reference_model"),
        reads_pairs=True,
        needs_reference=True,
    ),
}


class OfflineAlgorithmConfig(Section):
    name: Literal["sft", "reward_model", "dpo"]
    """The method."""
    train_on: Literal["assistant", "last", "all"] = "assistant"
    """Which tokens are trained: those of each assistant turn, of the last one, or, in SFT, of the whole row."""
    loss: Literal["sigmoid", "hinge", "ipo"] = "sigmoid"
    """DPO's loss."""
    beta: float = Field(default=0.1, gt=0)
    """DPO's β."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=0.5)
    """The share of pairs that the `sigmoid` loss takes to be the wrong way round."""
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
        return self.spec.needs_reference


class OfflineTrainConfig(EngineConfig):
    steps: int | None = Field(default=None, ge=1)
    """Updates. With `train.epochs` beside it, the run ends at whichever comes first."""
    epochs: float | None = Field(default=None, gt=0, le=1e6)
    """Passes over the data; one if this and `train.steps` are both null."""
    batch_size: int = Field(default=32, ge=1)
    """Rows of an update, over all ranks."""

    @property
    def epoch_limit(self) -> float | None:
        return self.epochs or (None if self.steps else 1.0)


class OfflineEvalConfig(Section):
    every: int | None = Field(default=None, ge=1)
    """Steps between evaluations. `data.eval` is always scored before the first step and after the last."""


class OfflineRecipe(WholeRecipe):
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Decides the order of the data, every sample and the adapters' first values."""
    output_dir: str = Field(default="runs/default", min_length=1)
    """The run folder."""
    model: ModelConfig
    data: OfflineDataConfig = Field(default_factory=OfflineDataConfig)
    algorithm: OfflineAlgorithmConfig
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    train: OfflineTrainConfig = Field(default_factory=OfflineTrainConfig)
    eval: OfflineEvalConfig = Field(default_factory=OfflineEvalConfig)
    trackers: list[Tracker] = Field(default_factory=list)
    """Where metrics go besides `metrics.jsonl`."""


AnyRecipe = Recipe | OfflineRecipe


def offline_refusals(recipe: OfflineRecipe) -> Iterator[str]:
    algorithm = recipe.algorithm
    unread = {key for spec in METHODS.values() for key in spec.keys} - set(algorithm.spec.keys)
    for key, field in OfflineAlgorithmConfig.model_fields.items():
        if key in unread and (value := getattr(algorithm, key)) != field.default:
            yield f"algorithm.{key}={value} has no effect with algorithm.name={algorithm.name}. Remove the key."
    if algorithm.label_smoothing and algorithm.loss != "sigmoid":
        yield f"algorithm.label_smoothing has no effect with algorithm.loss={algorithm.loss}. Remove the key."
    if algorithm.train_on == "all" and algorithm.needs_reference:
        yield "algorithm.train_on=all would put the prompt into a pair's loss. Use assistant or last."
    named = [source.answer_key for source in (*recipe.data.train, *recipe.data.eval.values())]
    if algorithm.spec.reads_pairs and (any(named) or recipe.data.answer_key != OfflineDataConfig().answer_key):
        yield "data.answer_key has no effect on pairs, whose columns are chosen and rejected. Remove the key."
