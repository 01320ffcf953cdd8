"""A recipe on given hardware, and the record of a GPU's memory at one moment of it."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from rlhf.config.offline import AnyRecipe, OfflineRecipe
from rlhf.config.recipe import Recipe
from rlhf.memory.training import TrainerMemory, auto_micro_batch_tokens, shares_gpus_with_vllm
from rlhf.models.shape import ModelShape, read_shape
from rlhf.models.support import context_length
from rlhf.models.tensors import compute_dtype
from rlhf.runtime.errors import InputError

GPUS_A_NODE = 8


@dataclass(frozen=True)
class Moment:
    """The bytes on the fullest GPU in one phase of a step."""

    name: str
    parts: dict[str, float]
    spare: float  # what is left once recomputation and caches have given way; negative if it does not fit
    note: str = ""

    @property
    def total(self) -> float:
        return sum(self.parts.values())


@dataclass(frozen=True)
class Job:
    recipe: AnyRecipe
    shape: ModelShape
    gpus: int  # the trainer's, on each node
    nodes: int
    gpu_bytes: float
    device_type: str = "cuda"

    def __post_init__(self) -> None:
        if self.ranks % (width := self.recipe.train.sequence_parallel):
            raise InputError(f"--gpus {self.ranks} is not a multiple of train.sequence_parallel={width}")
        if self.gpus < (least := _gpus_of_a_shared_server(self.recipe)):
            raise InputError(f"--gpus {self.gpus} is too few for rollout.vllm.tensor_parallel={least}")

    @classmethod
    def of(cls, recipe: AnyRecipe, gpus: int | None, nodes: int | None, gpu_bytes: float) -> "Job":
        """Read the model's config. Without `gpus` the job has the fewest that it can; without `nodes`, 8 make one."""
        gpus = gpus or math.lcm(recipe.train.sequence_parallel, _gpus_of_a_shared_server(recipe))
        if nodes is None and gpus % GPUS_A_NODE == 0:
            gpus, nodes = GPUS_A_NODE, gpus // GPUS_A_NODE
        return cls(recipe, _read_shape(recipe), gpus, nodes or 1, gpu_bytes)

    @property
    def ranks(self) -> int:
        return self.gpus * self.nodes

    @property
    def width(self) -> int:
        return compute_dtype(self.recipe, torch.device(self.device_type)).itemsize

    @property
    def shares_gpus(self) -> bool:
        return shares_gpus_with_vllm(self.recipe, self.gpus)

    @cached_property
    def trainer(self) -> TrainerMemory:
        return TrainerMemory(self.recipe, self.shape, self.ranks, self.width)

    @cached_property
    def micro_batch_tokens(self) -> int:
        if self.recipe.train.micro_batch_tokens != "auto":
            return self.recipe.train.micro_batch_tokens
        return auto_micro_batch_tokens(self.recipe, self.shape, self.ranks, self.width, self.gpu_bytes)

    @property
    def longest_trained(self) -> int:
        """The tokens of the longest sample or pair, which runs alone if it exceeds a micro-batch."""
        recipe = self.recipe
        if isinstance(recipe, OfflineRecipe):
            return (recipe.data.max_tokens or 0) * (2 if recipe.algorithm.spec.reads_pairs else 1)
        return self._sample_tokens(recipe, recipe.rollout.max_new_tokens)

    @property
    def longest_generated(self) -> int:
        recipe = self.recipe
        assert isinstance(recipe, Recipe)
        held_out = recipe.eval.max_new_tokens if recipe.data.eval else None
        return self._sample_tokens(recipe, max(recipe.rollout.max_new_tokens, held_out or 0))

    def _sample_tokens(self, recipe: Recipe, new_tokens: int) -> int:
        tokens = (recipe.data.max_prompt_tokens or 0) + new_tokens
        if environment := recipe.rollout.environment:
            tokens += (environment.max_turns - 1) * environment.max_reply_tokens
        return min(tokens, context_length(self.shape.backbone.config))


def _gpus_of_a_shared_server(recipe: AnyRecipe) -> int:
    if isinstance(recipe, Recipe) and not recipe.rollout.vllm.gpus and shares_gpus_with_vllm(recipe, 1):
        return recipe.rollout.vllm.tensor_parallel
    return 1


def _read_shape(recipe: AnyRecipe) -> ModelShape:
    shape = read_shape(recipe.model.name, "model.name")
    return shape.as_classifier() if isinstance(recipe, OfflineRecipe) and recipe.algorithm.spec.scores else shape
