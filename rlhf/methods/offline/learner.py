"""From a batch of examples to new weights: one update a step."""

from collections.abc import Callable, Sequence

from rlhf.config.offline import OfflineRecipe
from rlhf.methods.offline.objective import Objectives, figures
from rlhf.methods.rl.learner import LearnerState, work_metrics
from rlhf.trainer.engine import ShardedModel
from rlhf.trainer.settings import share_of_peak
from rlhf.trainer.unlisted import check_on_samples
from rlhf.types import Example


class OfflineLearner:
    def __init__(
        self,
        recipe: OfflineRecipe,
        model: ShardedModel,
        objectives: Objectives,
        state: LearnerState,
        last_step: Callable[[int], int],
    ) -> None:
        self._recipe, self._model, self._objectives = recipe, model, objectives
        self._state, self._last_step = state, last_step

    def learn(self, step: int, examples: Sequence[Example]) -> dict[str, float]:
        """Every rank calls it. Rank 0 alone has examples, and gets metrics."""
        return self._objectives.ranks.lead(lambda: self._learn(step, examples)) or {}

    def _learn(self, step: int, examples: Sequence[Example]) -> dict[str, float]:
        ranks, optimizer, done = self._objectives.ranks, self._recipe.optimizer, self._state.updates.get("policy", 0)
        objective = self._objectives.of(examples)
        if not done:  # the weights are still those on disk
            check_on_samples(self._model, ranks, objective.sequences)
        updates = done + 1 + max(self._last_step(step) - step, 0)  # a skipped one is not made up for
        lr = optimizer.lr * share_of_peak(optimizer.schedule, done, optimizer.warmup_steps, updates)
        update = ranks.update(self._model, objective, lr, self._recipe.algorithm.router_balance_coef)
        metrics = work_metrics(self._model, objective.sequences, update)
        metrics |= {"num_rows": len(examples), "tokens/response": metrics["tokens/predicted"]}
        if not self._state.count("policy", update):
            return metrics | {"nonfinite_updates": 1}
        return figures(update) | {"grad_norm": update.grad_norm, "lr": lr, "nonfinite_updates": 0} | metrics
