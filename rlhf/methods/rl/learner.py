"""The learning half of an RL step: from scored samples to advantages, token weights and new model weights."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from torch import Tensor

from rlhf.algorithms.advantages import assign_advantages, cut_into_updates
from rlhf.algorithms.filters import apply_masks, sample_dynamically, shaped_reward
from rlhf.algorithms.losses import (
    Band,
    PolicyInputs,
    ValueInputs,
    adapt_kl_coef,
    can_skip_zero_advantages,
    fixed_band,
    m2po_band,
    policy_loss,
    value_loss,
)
from rlhf.algorithms.mismatch import mask_by_sequence_error, mismatch_metrics
from rlhf.algorithms.trajectory import Trajectory, in_loss, joined
from rlhf.config.recipe import Recipe
from rlhf.models.heads import HeadOptions
from rlhf.runs.state import LearnerState
from rlhf.trainer.client import Batch, Model, PassResult
from rlhf.trainer.engine import LossFunction
from rlhf.trainer.packing_check import check_on_samples
from rlhf.trainer.recipe_models import Models, teacher_of
from rlhf.trainer.schedule import schedule_factor, updates_of_a_step
from rlhf.types import Sample

_COUNTS = (
    "num_loss_samples",
    "num_loss_tokens",
    "skipped_updates",
    "nonfinite_updates",
    "tokens/unshared",
    "tokens/computed",
    "tokens/predicted",
    "tokens/attention_pairs",
)


class RLLearner:
    """Turns a step's scored samples into advantages and token weights, and makes the step's updates."""

    def __init__(self, recipe: Recipe, models: Models, state: LearnerState, last_step: Callable[[int], int]) -> None:
        self._last_step = last_step
        self.recipe, self.config, self.models, self.state = recipe, recipe.algorithm, models, state

    def learn(self, step: int, samples: Sequence[Sample]) -> dict[str, float]:
        if self.config.kl_target and self.state.kl_coef is not None:
            self.config = self.config.model_copy(update={"kl_coef": self.state.kl_coef})
        config, rollout = self.config, self.recipe.rollout
        metrics: dict[str, float] = {}
        if not self.state.updates.get("policy"):  # the weights are still those on disk
            check_on_samples(self.models.policy, [segment for sample in samples for segment in sample.segments])
        if config.dynamic_sampling:
            samples, metrics = sample_dynamically(samples, rollout.prompts_per_step)
        trajectories = [Trajectory(sample, shaped_reward(sample, config, rollout.max_new_tokens)) for sample in samples]
        if not self.recipe.has_rewards:
            trajectories = [
                Trajectory(t.sample, None if t.sample.environment_reward is None else 0.0) for t in trajectories
            ]
        metrics |= apply_masks(trajectories, config)

        unmasked = in_loss(trajectories)
        self._run_frozen_passes(unmasked)
        advantage_metrics, self.state.running = assign_advantages(trajectories, config, self.state.running)
        updates = cut_into_updates(trajectories, config, self.recipe.train.updates_per_step)
        metrics |= advantage_metrics | self._run_updates(step, updates)
        if config.kl_target:
            self.state.kl_coef, kl_metrics = adapt_kl_coef(in_loss(trajectories), config)
            metrics |= kl_metrics
        return metrics | mismatch_metrics(unmasked, config)

    def _run_frozen_passes(self, trajectories: list[Trajectory]) -> None:
        """Compute the logprobs and values that masks and advantages depend on, before any weight changes."""
        config, spec, models = self.config, self.config.spec, self.models
        threshold = config.seq_logprob_error_threshold
        if threshold is not None or config.reward_kl_coef or spec.needs_teacher or callable(spec.estimator):
            self._predict("old", models.policy, trajectories)
        if threshold is not None:
            mask_by_sequence_error(trajectories, threshold)
        trajectories = in_loss(trajectories)
        if config.needs_reference:
            self._predict("reference", models.reference or models.policy, trajectories, adapters=bool(models.reference))
        if models.critic:
            self._predict("values", models.critic, trajectories)
        for name, teacher in models.teachers.items():
            self._predict("teacher", teacher, [t for t in trajectories if teacher_of(t.sample.prompt, config) == name])

    def _run_updates(self, step: int, updates: list[list[Trajectory]]) -> dict[str, float]:
        config, passes = self.config, self.recipe.train.passes_per_step
        train_policy, skip_zeros = step > config.critic_warmup_steps, can_skip_zero_advantages(config)
        batches = [
            [t for t in update if not skip_zeros or t.advantages[0] or t.advantages.any()]
            for update in updates
            if update
        ]
        self._predict("old", self.models.policy, self._needing_old(batches, train_policy))

        logged: dict[str, list[float]] = defaultdict(list)
        logged["num_loss_samples"] = [len(update) for update in updates]
        logged["num_loss_tokens"] = [t.length for update in updates for t in update]
        logged["skipped_updates"] = [passes * (len(updates) - len(batches))]
        total = passes * len(batches) + max(self._last_step(step) - step, 0) * updates_of_a_step(self.recipe)
        failed: set[int] = set()  # not tried again, or one bad batch would make the streak that ends a run
        for made, (index, batch) in enumerate(passes * list(enumerate(batches))):
            if index in failed:
                logged["skipped_updates"].append(int(train_policy))
                continue
            results = [self._update_critic(batch, total - made)] if self.models.critic else []
            if train_policy:
                results.append(self._update_policy(batch, total - made, weights_moved=made > 0))
            for name, value in (item for row in results for item in row.items()):
                logged[name].append(value)
                if name == "nonfinite_updates":
                    failed.add(index)
        return {name: sum(logged.pop(name, [])) for name in _COUNTS} | {
            name: fmean(row) for name, row in logged.items()
        }

    def _needing_old(self, batches: list[list[Trajectory]], train_policy: bool) -> list[Trajectory]:
        """Return the trajectories whose logprobs at the old weights need a pass of their own."""
        if not train_policy:
            batches = batches if self.config.kl_target else []
        elif self.config.force_on_policy_ratio:
            batches = []
        elif updates_of_a_step(self.recipe) > 1:
            batches = batches[1:]  # the first of several updates still runs at the old weights
        return [t for batch in batches for t in batch]

    def _update_policy(self, batch: list[Trajectory], updates_left: int, weights_moved: bool) -> dict[str, float]:
        band, band_metrics = self._band(batch, weights_moved)
        lr = self._learning_rate("policy", self.recipe.optimizer.lr, updates_left)
        policy, loss = self.models.policy, functools.partial(policy_loss, config=self.config, band=band)
        work = replace(_batch(batch, loss, PolicyInputs.of), head=HeadOptions(self.config.entropy_coef > 0))
        result = policy.forward_backward(work, {"logprobs": ()}, self.config.router_balance_coef)
        grad_norm = policy.optim_step(lr)
        _fill("old", batch, _by_episode(batch, result.outputs["logprobs"]))
        work_metrics = policy.work_metrics(work, result)
        if not self.state.count_update("policy", grad_norm):
            return {"skipped_updates": 1, "nonfinite_updates": 1, **work_metrics}
        terms = dict.fromkeys(("loss/policy", "loss/kl", "loss/entropy"), 0.0) | result.terms
        summary = {"loss": math.fsum(terms.values()), **terms, "grad_norm": grad_norm, "lr": lr}
        return summary | _token_means(work, result) | band_metrics | work_metrics

    def _update_critic(self, batch: list[Trajectory], updates_left: int) -> dict[str, float]:
        assert self.models.critic
        peak = self.recipe.optimizer.lr if self.config.critic_lr is None else self.config.critic_lr
        work = _batch(batch, functools.partial(value_loss, config=self.config), ValueInputs.of)
        result = self.models.critic.forward_backward(work)
        grad_norm = self.models.critic.optim_step(self._learning_rate("critic", peak, updates_left))
        if not self.state.count_update("critic", grad_norm):
            return {"nonfinite_updates": 1}
        return result.terms | _token_means(work, result) | {"value_grad_norm": grad_norm}

    def _band(self, batch: list[Trajectory], weights_moved: bool) -> tuple[Band, dict[str, float]]:
        """Return the range to which the importance ratio is clipped. M2PO solves for it at the current weights."""
        if self.config.spec.objective != "m2po":
            return fixed_band(self.config), {}
        in_ratio = self.config.sampler_correction == "in_ratio"
        batch = batch if weights_moved or in_ratio else []  # otherwise every ratio is 1
        log_ratios, now = [], self._outputs(self.models.policy, batch)
        for trajectory, current in zip(batch, now, strict=True):
            behaviour = (
                trajectory.sampler_logprobs if in_ratio and trajectory.sampler_logprobs is not None else trajectory.old
            )
            log_ratios.append(current - (current if behaviour is None else behaviour))
        return m2po_band(joined(log_ratios), joined(t.advantages for t in batch), self.config)

    def _predict(self, name: str, model: Model, trajectories: list[Trajectory], adapters: bool = True) -> None:
        missing = [t for t in trajectories if getattr(t, name) is None]
        _fill(name, missing, self._outputs(model, missing, adapters))

    def _outputs(self, model: Model, batch: list[Trajectory], adapters: bool = True) -> list[Tensor]:
        return _by_episode(batch, model.predict([segment for t in batch for segment in t.segments], adapters))

    def _learning_rate(self, model: str, peak: float, updates_left: int) -> float:
        return peak * schedule_factor(self.recipe, self.state.updates.get(model, 0), updates_left)


def _batch(trajectories: list[Trajectory], loss: LossFunction, inputs: Callable[[list[Trajectory]], Any]) -> Batch:
    """Lay out trajectories for the trainer. An episode's segments stay together, so the loss sees whole samples."""
    episodes = [index for index, t in enumerate(trajectories) for _ in t.segments]

    def loss_inputs(indices: list[int]) -> Any:
        return inputs([trajectories[episode] for episode in dict.fromkeys(episodes[index] for index in indices)])

    return Batch([segment for t in trajectories for segment in t.segments], loss, loss_inputs, units=episodes)


def _token_means(batch: Batch, result: PassResult) -> dict[str, float]:
    tokens = sum(sequence.length for sequence in batch.sequences)
    return {name: total / tokens for name, total in result.sums.items()}


def _by_episode(batch: list[Trajectory], outputs: list[Tensor]) -> list[Tensor]:
    """Join the outputs of each trajectory's segments into one tensor."""
    rest = iter(outputs)
    return [next(rest) if len(t.segments) == 1 else joined(next(rest) for _ in t.segments) for t in batch]


def _fill(name: str, trajectories: list[Trajectory], outputs: list[Tensor]) -> None:
    """Set the field `name` of each trajectory to its output, unless an earlier pass has set it."""
    for trajectory, output in zip(trajectories, outputs, strict=True):
        if getattr(trajectory, name) is None:
            setattr(trajectory, name, output)
