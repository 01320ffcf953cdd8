"""Says once, in plain words, when a run cannot learn."""

from collections import deque
from collections.abc import Iterator
from statistics import fmean

from rlhf.config.offline import AnyRecipe
from rlhf.config.recipe import Recipe

WINDOW = 3  # steps, so that one odd batch raises no alarm


class Health:
    def __init__(self, recipe: AnyRecipe) -> None:
        self._recipe = recipe
        self._rows: deque[dict[str, float]] = deque(maxlen=min(WINDOW, recipe.train.steps or WINDOW))
        self._first_entropy: float | None = None
        self._said: set[str] = set()

    def warnings(self, row: dict[str, float], last_step: int | None = None) -> list[str]:
        self._rows.append(row)
        if self._first_entropy is None:
            self._first_entropy = row.get("entropy")
        problems = [*self._problems(row), *(self._endless_warmups(last_step) if last_step else ())]
        new = {topic: message for topic, message in problems if topic not in self._said}
        self._said |= new.keys()
        return list(new.values())

    def _recent(self, name: str) -> float | None:
        if len(self._rows) == self._rows.maxlen and all(name in row for row in self._rows):
            return fmean(row[name] for row in self._rows)
        return None

    def _problems(self, row: dict[str, float]) -> Iterator[tuple[str, str]]:
        if row.get("nonfinite_updates"):
            yield "nonfinite", "A gradient was not finite, and its update was skipped; nonfinite_updates counts these."
        if row.get("num_overlong_rows"):
            yield "overlong", "Rows that are too long are dropped; num_overlong_rows counts them at each step."
        if isinstance(self._recipe, Recipe):
            yield from self._problems_of_rl(self._recipe, row)

    def _endless_warmups(self, last_step: int) -> Iterator[tuple[str, str]]:
        recipe = self._recipe
        waited = recipe.algorithm.critic_warmup_steps if isinstance(recipe, Recipe) else 0
        if waited >= last_step:
            yield "warmup", (
                f"The run ends at step {last_step}, within algorithm.critic_warmup_steps={waited}, so the policy "
                "never trains."
            )  # fmt: skip
        elif waited + recipe.optimizer.warmup_steps > last_step:
            yield "warmup", (
                f"The run ends at step {last_step}, within optimizer.warmup_steps={recipe.optimizer.warmup_steps}, so "
                "the learning rate never reaches optimizer.lr."
            )  # fmt: skip

    def _problems_of_rl(self, recipe: Recipe, row: dict[str, float]) -> Iterator[tuple[str, str]]:
        algorithm, rollout = recipe.algorithm, recipe.rollout
        log = "rollouts.jsonl" + ("" if recipe.log.rollouts == "all" else " (with log.rollouts=all)")
        flat, truncated = self._recent("flat_group_fraction") or 0, self._recent("truncated_fraction") or 0
        if flat >= 0.9 and "group" in (algorithm.norm_mean, algorithm.norm_std):
            yield "flat", (
                f"{flat:.0%} of groups are flat: all their samples get one reward, so they teach nothing. The task is "
                f"too easy or too hard, or the reward cannot read the answers; look at {log}."
            )  # fmt: skip
        if truncated >= 0.9:
            turns = f" or rollout.environment.max_turns={rollout.environment.max_turns}" if rollout.environment else ""
            yield "truncated", (
                f"{truncated:.0%} of responses are truncated at rollout.max_new_tokens={rollout.max_new_tokens}"
                f"{turns}. Raise it, or ask for shorter answers."
            )  # fmt: skip
        entropy = self._recent("entropy")
        if entropy is not None and entropy < max(0.01, 0.05 * (self._first_entropy or 0)):
            yield "entropy", (
                f"Entropy has collapsed to {entropy:.3f}, so the samples of a group hardly differ. Lower optimizer.lr, "
                "or raise algorithm.entropy_coef or algorithm.clip_high."
            )  # fmt: skip
        if (error := self._recent("token_mult_prob_error") or 1) > 1.1:
            yield "mismatch", (
                f"The sampler and the trainer disagree: their token probabilities differ by a factor of {error:.2f} "
                "on average. Check the servers' model and dtype, or lower rollout.max_staleness."
            )  # fmt: skip
        if row.get("num_unscored"):
            yield "unscored", (
                f"{row['num_unscored']:.0f} samples got no reward and were left out. Their `details` in {log} "
                "say why, and num_unscored counts them at each step."
            )  # fmt: skip
        if row.get("num_response_failures"):
            yield "failures", (
                f"{row['num_response_failures']:.0f} responses crashed or hung their environment or a reward, or "
                f"filled the context, and rank last in their groups. Their `details` in {log} say why, and "
                "num_response_failures counts them at each step."
            )  # fmt: skip
        if row.get("num_overlong_prompts"):
            yield "overlong", "Prompts that are too long are dropped; num_overlong_prompts counts them at each step."
        if row.get("dynamic_sampling/kept_groups", rollout.prompts_per_step) < rollout.prompts_per_step:
            yield "dynamic", (
                f"Dynamic sampling found only {row['dynamic_sampling/kept_groups']:.0f} of {rollout.prompts_per_step} "
                "groups whose rewards differ, and trains on those. See algorithm.dynamic_sampling_max_rounds."
            )  # fmt: skip
        if algorithm.kl_estimator == "k1" and algorithm.loss_kl_coef:
            yield "k1", "algorithm.kl_estimator=k1 has an expected gradient of 0, so it does not hold the policy back."
