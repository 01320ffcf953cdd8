"""The learning half of an RL step: from scored samples to advantages, token weights and new model weights.

Each sample is wrapped in a `Trajectory`, a plain record that collects its reward, logprobs, advantages and weight. Its
`segments` are the token sequences to train on: one, prompt and response, unless a multi-turn history was rewritten.
"""

import functools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from torch import Tensor

from rlhf.algorithms.advantages import assign_advantages, cut_into_updates
from rlhf.algorithms.filters import apply_masks, sample_dynamically, training_reward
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
from rlhf.algorithms.plugins import Options
from rlhf.algorithms.trajectory import Trajectory, concatenate, in_loss
from rlhf.config.recipe import Recipe
from rlhf.methods import Metrics
from rlhf.models.heads import PLAIN, HeadOptions
from rlhf.rewards.functions import answer_columns
from rlhf.runs.state import LearnerState
from rlhf.runtime.errors import InputError, PluginError
from rlhf.trainer.client import Batch, Model, PassResult
from rlhf.trainer.engine import LossFunction
from rlhf.trainer.packing_check import check_packing
from rlhf.trainer.recipe_models import Models, teacher_of
from rlhf.trainer.schedule import schedule_factor, updates_of_a_step
from rlhf.types import Prompt, Sample

log = logging.getLogger(__name__)

# These metrics add up over a step's updates. The others are averaged.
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
        self._options = Options(self.config.options)
        self._failure: PluginError | None = None  # of the objective, after an earlier update of the same step
        if self.config.spec.has_functions:
            self.config = self.config.model_copy(update={"options": self._options})
        if (top_k := self.config.spec.top_k) > (vocabulary := models.policy.shard.network.source.vocabulary):
            raise InputError(f"algorithm.name={self.config.name} has top_k={top_k}, and the model {vocabulary} tokens.")

    def learn(self, step: int, samples: Sequence[Sample]) -> Metrics:
        """Update the policy, and any critic, on one step's scored samples, and return the metrics."""
        if self.config.kl_target and self.state.kl_coef is not None:
            self.config = self.config.model_copy(update={"kl_coef": self.state.kl_coef})
        config, recipe = self.config, self.recipe
        if not self.state.updates.get("policy"):  # the weights are still those on disk
            check_packing(self.models.policy, [segment for sample in samples for segment in sample.segments])

        # Choose the samples that are in the loss. By default that is every scored one, with its reward as it is.
        metrics: Metrics = {}
        if config.dynamic_sampling:
            samples, metrics = sample_dynamically(samples, recipe.rollout.prompts_per_step)
        trajectories = [Trajectory(sample, training_reward(sample, recipe)) for sample in samples]
        metrics |= apply_masks(trajectories, config)
        unmasked = in_loss(trajectories)
        if callable(config.spec.estimator):
            self._prepare_for_estimator(trajectories)
        self._run_frozen_passes(unmasked)

        # Give each of their tokens its advantage and its weight, and train.
        advantage_metrics, running = assign_advantages(trajectories, config, self.state.running)
        updates = cut_into_updates(trajectories, config, recipe.train.updates_per_step)
        metrics |= advantage_metrics | self._run_updates(step, updates)

        self.state.running = running
        if config.kl_target:
            self.state.kl_coef, kl_metrics = adapt_kl_coef(in_loss(trajectories), config)
            metrics |= kl_metrics
        metrics |= mismatch_metrics(unmasked, config)
        if self._failure:
            self._failure.step_metrics = metrics
            raise self._failure
        if "loss" in metrics:  # so both of a plug-in's functions have run
            self._warn_of_unread_options()
        return metrics

    def _prepare_for_estimator(self, trajectories: list[Trajectory]) -> None:
        """Fill in what only a plug-in's estimator reads: the data rows, and the policy's logprobs and entropies."""
        answers = answer_columns(self.recipe)
        for trajectory in trajectories:
            trajectory.columns = _row_of(trajectory.sample.prompt, self.recipe.data.prompt_key, answers)
        if trained := in_loss(trajectories):
            batch = Batch([segment for t in trained for segment in t.segments])
            outputs = self.models.policy.forward(batch, {"logprobs": (), "entropy": ()}).outputs
            columns = (_join_segments(trained, outputs[name]) for name in ("logprobs", "entropy"))
            for trajectory, logprobs, entropy in zip(trained, *columns, strict=True):
                trajectory.old, trajectory.entropy = logprobs.double(), entropy.double()

    def _warn_of_unread_options(self) -> None:
        """Name each option that the plug-in has not read, once. A plug-in that lists its options has been checked."""
        for name in sorted(self._options.unread.difference(self.config.spec.options)):
            log.warning("algorithm.name=%s has not read algorithm.options.%s. Is it misspelt?", self.config.name, name)
        self._options.unread.clear()

    def _run_frozen_passes(self, trajectories: list[Trajectory]) -> None:
        """Fill in the old, reference and teacher logprobs and the critic's values, as far as the advantages need them.

        It runs before any weight changes, and also masks the samples above `seq_logprob_error_threshold`.
        """
        config, spec, models = self.config, self.config.spec, self.models
        threshold = config.seq_logprob_error_threshold
        if threshold is not None or config.reward_kl_coef or spec.needs_teacher:
            _fill_in("old", models.policy, trajectories)
        if threshold is not None:
            mask_by_sequence_error(trajectories, threshold)
        trajectories = in_loss(trajectories)
        if config.needs_reference:  # with no model of its own, the reference is the policy without its adapters
            _fill_in("reference", models.reference or models.policy, trajectories, adapters=bool(models.reference))
        if models.critic:
            _fill_in("values", models.critic, trajectories)
        for name, teacher in models.teachers.items():
            _fill_in("teacher", teacher, [t for t in trajectories if teacher_of(t.sample.prompt, config) == name])

    def _run_updates(self, step: int, updates: list[list[Trajectory]]) -> Metrics:
        """Take an optimizer step on each update's trajectories, `passes_per_step` times over, and merge the metrics."""
        passes, trains_policy = self.recipe.train.passes_per_step, step > self.config.critic_warmup_steps
        batches = [update for update in updates if update]
        if can_skip_zero_advantages(self.config):
            # Drop the samples whose advantages are all 0. They add no gradient, and the others' weights have already
            # counted them. Testing the first token first spares reading the rest.
            batches = [[t for t in batch if t.advantages[0] or t.advantages.any()] for batch in batches]
        _fill_in("old", self.models.policy, self._needing_old_logprobs(batches, trains_policy))

        rows: list[Metrics] = [
            {
                "num_loss_samples": sum(map(len, updates)),
                "num_loss_tokens": sum(t.length for update in updates for t in update),
                "skipped_updates": passes * (len(updates) - len(batches)),
            }
        ]
        in_later_steps = max(self._last_step(step) - step, 0) * updates_of_a_step(self.recipe)
        nonfinite: set[int] = set()  # not tried again, or one bad batch would make the streak that ends a run
        for done in range(passes * len(batches)):
            index, updates_left = done % len(batches), passes * len(batches) - done + in_later_steps
            if index in nonfinite:
                rows.append({"skipped_updates": int(trains_policy)})
                continue
            results = []
            try:
                if trains_policy:
                    results.append(self._update_policy(batches[index], updates_left, weights_changed=done > 0))
            except PluginError as error:
                if done == 0:
                    raise
                self._failure = error
                rows.append({"skipped_updates": passes * len(batches) - done})
                break
            if self.models.critic:  # after the policy, so that a plug-in's mistake leaves both as they were
                results.append(self._update_critic(self.models.critic, batches[index], updates_left))
            if any("nonfinite_updates" in result for result in results):
                nonfinite.add(index)
            rows += results
        return _merge_metrics(rows)

    def _update_policy(self, trajectories: list[Trajectory], updates_left: int, weights_changed: bool) -> Metrics:
        """Take one optimizer step on the policy loss. `weights_changed` says that it is not the step's first."""
        config, policy = self.config, self.models.policy
        band, band_metrics = self._clip_band(trajectories, weights_changed)
        loss = functools.partial(policy_loss, config=config, band=band)
        is_plugin = callable(config.spec.objective)
        head = HeadOptions(entropy_gradient=is_plugin or config.entropy_coef > 0, top_k=config.spec.top_k)
        batch = _as_batch(trajectories, loss, functools.partial(PolicyInputs.of, for_plugin=is_plugin), head)
        lr = self._learning_rate("policy", self.recipe.optimizer.lr, updates_left)

        returns: dict[str, tuple[int, ...]] = {"logprobs": ()}
        if any(t.sample.prompt.data_source is not None for t in trajectories):
            returns["entropy"] = ()

        result = policy.forward_backward(batch, returns, balance_coef=config.router_balance_coef)
        grad_norm = policy.optim_step(lr)

        logprobs = _join_segments(trajectories, result.outputs["logprobs"])
        for trajectory, own in zip(trajectories, logprobs, strict=True):
            if trajectory.old is None:  # so this pass ran at the old weights
                trajectory.old = own
        work_metrics = policy.work_metrics(batch, result)
        if not self.state.count_update("policy", grad_norm):
            return {"skipped_updates": 1, "nonfinite_updates": 1, **work_metrics}
        terms = dict.fromkeys(("loss/policy", "loss/kl", "loss/entropy"), 0.0) | result.terms
        summary = {"loss": math.fsum(terms.values()), **terms, "grad_norm": grad_norm, "lr": lr}
        return (
            summary
            | _token_means(batch, result)
            | _source_entropies(trajectories, result)
            | band_metrics
            | work_metrics
        )

    def _update_critic(self, critic: Model, trajectories: list[Trajectory], updates_left: int) -> Metrics:
        """Take one optimizer step on the value loss."""
        peak = self.recipe.optimizer.lr if self.config.critic_lr is None else self.config.critic_lr
        batch = _as_batch(trajectories, functools.partial(value_loss, config=self.config), ValueInputs.of)
        result = critic.forward_backward(batch)
        grad_norm = critic.optim_step(self._learning_rate("critic", peak, updates_left))
        if not self.state.count_update("critic", grad_norm):
            return {"nonfinite_updates": 1}
        return result.terms | _token_means(batch, result) | {"value_grad_norm": grad_norm}

    def _needing_old_logprobs(self, batches: list[list[Trajectory]], trains_policy: bool) -> list[Trajectory]:
        """Return the trajectories whose logprobs at the old weights need a forward pass of their own."""
        if not trains_policy:
            batches = batches if self.config.kl_target else []
        elif self.config.force_on_policy_ratio:  # the default with one update a step, where every ratio is 1
            batches = []
        elif updates_of_a_step(self.recipe) > 1:
            batches = batches[1:]  # the first of several updates still runs at the old weights
        return [t for batch in batches for t in batch]

    def _clip_band(self, trajectories: list[Trajectory], weights_changed: bool) -> tuple[Band, Metrics]:
        """Return the importance ratio's (low, high) clipping range, and metrics. M2PO may run a forward pass."""
        if self.config.spec.objective != "m2po":
            return fixed_band(self.config), {}
        against_sampler = self.config.sampler_correction == "in_ratio"
        if not (weights_changed or against_sampler):  # every ratio is 1
            trajectories = []
        log_ratios = []
        for trajectory, current in zip(trajectories, _predict(self.models.policy, trajectories), strict=True):
            behavior = trajectory.sampler_logprobs if against_sampler else None
            if behavior is None:
                behavior = current if trajectory.old is None else trajectory.old
            log_ratios.append(current - behavior)
        return m2po_band(concatenate(log_ratios), concatenate(t.advantages for t in trajectories), self.config)

    def _learning_rate(self, model: str, peak: float, updates_left: int) -> float:
        """Return `peak` scaled by the recipe's warm-up and decay, of which there are none by default."""
        return peak * schedule_factor(self.recipe, self.state.updates.get(model, 0), updates_left)


def _as_batch(
    trajectories: list[Trajectory],
    loss: LossFunction,
    inputs_of: Callable[[list[Trajectory]], Any],
    head: HeadOptions = PLAIN,
) -> Batch:
    """Return the trajectories as a trainer `Batch`, in which each one's sequences stay in one micro-batch.

    `inputs_of` turns a micro-batch's trajectories into the first argument of `loss`.
    """
    segments = [segment for t in trajectories for segment in t.segments]
    owners = [t for t in trajectories for _ in t.segments]

    def loss_inputs(indices: list[int]) -> Any:
        return inputs_of(list(dict.fromkeys(owners[index] for index in indices)))

    return Batch(segments, loss, loss_inputs, units=owners, head=head)


def _predict(model: Model, trajectories: list[Trajectory], adapters: bool = True) -> list[Tensor]:
    """Return a model's logprobs, or a critic's values, for each trajectory."""
    segments = [segment for t in trajectories for segment in t.segments]
    return _join_segments(trajectories, model.predict(segments, adapters))


def _fill_in(field: str, model: Model, trajectories: list[Trajectory], adapters: bool = True) -> None:
    """Run `model` on the trajectories whose `field` is still None, and set that field to its output."""
    missing = [t for t in trajectories if getattr(t, field) is None]
    for trajectory, output in zip(missing, _predict(model, missing, adapters), strict=True):
        setattr(trajectory, field, output)


def _join_segments(trajectories: list[Trajectory], outputs: list[Tensor]) -> list[Tensor]:
    """Turn a tensor for each segment into a tensor for each trajectory."""
    rest = iter(outputs)
    return [next(rest) if len(t.segments) == 1 else concatenate(next(rest) for _ in t.segments) for t in trajectories]


def _token_means(batch: Batch, result: PassResult) -> Metrics:
    """Return the mean over the batch's sampled tokens of each figure that the loss summed."""
    tokens = sum(sequence.length for sequence in batch.sequences)
    return {name: total / tokens for name, total in result.sums.items()}


def _source_entropies(trajectories: list[Trajectory], result: PassResult) -> Metrics:
    """Return the mean entropy over the tokens of each data source, if the pass has returned the entropies."""
    if "entropy" not in result.outputs:
        return {}
    by_source: dict[str, list[Tensor]] = defaultdict(list)
    for trajectory, entropy in zip(trajectories, _join_segments(trajectories, result.outputs["entropy"]), strict=True):
        if (source := trajectory.sample.prompt.data_source) is not None:
            by_source[source].append(entropy)
    return {f"source/{source}/entropy": concatenate(own).mean().item() for source, own in by_source.items()}


def _row_of(prompt: Prompt, prompt_key: str, answer_keys: list[str]) -> dict[str, Any]:
    """Return a prompt's row of the data. The prompt and the answer are under their own names and the usual ones."""
    row = dict.fromkeys(["prompt", prompt_key], prompt.content) | dict.fromkeys(
        ["answer", *answer_keys], prompt.reference
    )
    return {"data_source": prompt.data_source} | row | prompt.metadata


def _merge_metrics(rows: list[Metrics]) -> Metrics:
    """Add up the counts of a step's updates, and average each other metric over the updates that have it."""
    values: dict[str, list[float]] = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            values[name].append(value)
    counts = {name: sum(values.pop(name, [])) for name in _COUNTS}
    return counts | {name: fmean(row) for name, row in values.items()}
