"""Warnings about a run's health: that it cannot learn, or that the policy may be hacking its reward."""

import textwrap
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from rlhf.config.recipe import AnyRecipe, Recipe
from rlhf.evaluation.figures import Results, interval_of
from rlhf.reporting.console import format_metric
from rlhf.types import Sample, by_group

HEALTH_WINDOW = 3  # steps that are averaged, so that one odd batch raises no alarm

WINNER_WINDOW = 10  # steps over which the highest-rewarded responses are counted
MIN_PROMPTS_WON = 5
MIN_SHARE_WON = 0.25  # of the prompts on which any response was rewarded
REWARD_WINDOW = 5  # steps that are averaged for the training reward next to an evaluation
_HACK_ADVICE = "Read rollouts.jsonl, and run `rlhf verify RECIPE --audit`."


class HealthMonitor:
    """Watches the step metrics and warns, once for each kind of problem, when a run cannot learn."""

    def __init__(self, recipe: AnyRecipe) -> None:
        self._recipe = recipe
        self._recent: deque[dict[str, float]] = deque(maxlen=min(HEALTH_WINDOW, recipe.train.steps or HEALTH_WINDOW))
        self._first_entropy: float | None = None
        self._warned: set[str] = set()

    def warnings(self, metrics: dict[str, float], last_step: int | None = None) -> list[str]:
        """Record a step's metrics, and return a warning for each problem that has not been reported before."""
        self._recent.append(metrics)
        if self._first_entropy is None:
            self._first_entropy = metrics.get("entropy")
        problems = list(self._problems(metrics))
        if last_step:
            problems += self._warmup_problems(last_step)
        new = {topic: message for topic, message in problems if topic not in self._warned}
        self._warned |= new.keys()
        return list(new.values())

    def _recent_mean(self, name: str) -> float | None:
        """Return a metric's mean over the last few steps, or None unless all of them have it."""
        if len(self._recent) == self._recent.maxlen and all(name in metrics for metrics in self._recent):
            return fmean(metrics[name] for metrics in self._recent)
        return None

    def _problems(self, metrics: dict[str, float]) -> Iterator[tuple[str, str]]:
        """Yield the topic and message of each problem that the metrics show."""
        if metrics.get("nonfinite_updates"):
            yield "nonfinite", "A gradient was not finite, and its update was skipped; nonfinite_updates counts these."
        if metrics.get("num_overlong_rows"):
            yield "overlong", "Rows that are too long are dropped; num_overlong_rows counts them at each step."
        if isinstance(self._recipe, Recipe):
            yield from self._rl_problems(self._recipe, metrics)

    def _warmup_problems(self, last_step: int) -> Iterator[tuple[str, str]]:
        """Yield a topic and message if the run ends before the warm-up of its critic or learning rate does."""
        recipe = self._recipe
        critic_steps = recipe.algorithm.critic_warmup_steps if isinstance(recipe, Recipe) else 0
        if critic_steps >= last_step:
            yield "warmup", (
                f"The run ends at step {last_step}, within algorithm.critic_warmup_steps={critic_steps}, so the policy "
                "never trains."
            )  # fmt: skip
        elif critic_steps + recipe.optimizer.warmup_steps > last_step:
            yield "warmup", (
                f"The run ends at step {last_step}, within optimizer.warmup_steps={recipe.optimizer.warmup_steps}, so "
                "the learning rate never reaches optimizer.lr."
            )  # fmt: skip

    def _rl_problems(self, recipe: Recipe, metrics: dict[str, float]) -> Iterator[tuple[str, str]]:
        algorithm, rollout = recipe.algorithm, recipe.rollout
        log = "rollouts.jsonl" + ("" if recipe.log.rollouts == "all" else " (with log.rollouts=all)")
        flat = self._recent_mean("flat_group_fraction") or 0
        if flat >= 0.9 and "group" in (algorithm.norm_mean, algorithm.norm_std):
            yield "flat", (
                f"{flat:.0%} of groups are flat: all their samples get one reward, so they teach nothing. The task is "
                f"too easy or too hard, or the reward cannot read the answers; look at {log}."
            )  # fmt: skip
        if (truncated := self._recent_mean("truncated_fraction") or 0) >= 0.9:
            sources: list[str | None] = [*recipe.data.train_keys] or [None]
            limits, played = dict(map(recipe.response_limit, sources)), list(map(recipe.environment_of, sources))
            for key, environment in recipe.environments.items():
                if any(environment is one for one in played):
                    limits[f"{key}.max_turns"] = environment.max_turns
            where = " or ".join(f"{key}={value}" for key, value in limits.items())
            yield "truncated", (
                f"{truncated:.0%} of responses are truncated at {where}. Raise it, or ask for shorter answers."
            )  # fmt: skip
        entropy = self._recent_mean("entropy")
        if entropy is not None and entropy < max(0.01, 0.05 * (self._first_entropy or 0)):
            yield "entropy", (
                f"Entropy has collapsed to {entropy:.3f}, so the samples of a group hardly differ. Lower optimizer.lr, "
                "or raise algorithm.entropy_coef or algorithm.clip_high."
            )  # fmt: skip
        if (error := self._recent_mean("token_mult_prob_error") or 1) > 1.1:
            yield "mismatch", (
                f"The sampler and the trainer disagree: their token probabilities differ by a factor of {error:.2f} "
                "on average. Check the servers' model and dtype, or lower rollout.max_staleness."
            )  # fmt: skip
        if metrics.get("num_unscored"):
            yield "unscored", (
                f"{metrics['num_unscored']:.0f} samples got no reward and were left out. Their `details` in {log} "
                "say why, and num_unscored counts them at each step."
            )  # fmt: skip
        if metrics.get("num_response_failures"):
            yield "failures", (
                f"{metrics['num_response_failures']:.0f} responses crashed or hung their environment or a reward, or "
                f"filled the context, and rank last in their groups. Their `details` in {log} say why, and "
                "num_response_failures counts them at each step."
            )  # fmt: skip
        if metrics.get("num_overlong_prompts"):
            yield "overlong", "Prompts that are too long are dropped; num_overlong_prompts counts them at each step."
        if (kept := metrics.get("dynamic_sampling/kept_groups", rollout.prompts_per_step)) < rollout.prompts_per_step:
            yield "dynamic", (
                f"Dynamic sampling found only {kept:.0f} of {rollout.prompts_per_step} "
                "groups whose rewards differ, and trains on those. See algorithm.dynamic_sampling_max_rounds."
            )  # fmt: skip
        if algorithm.kl_estimator == "k1" and algorithm.loss_kl_coef:
            yield "k1", "algorithm.kl_estimator=k1 has an expected gradient of 0, so it does not hold the policy back."


class RewardHackMonitor:
    """Warns, once each, if one response wins on many prompts, or if the reward rises as the held-out score falls."""

    def __init__(self) -> None:
        # For each step: the hashes of each highest-rewarded response and of its task.
        self._wins: deque[set[tuple[int, int]]] = deque(maxlen=WINNER_WINDOW)
        self._warned: set[str] = set()

    def after_step(self, samples: Sequence[Sample]) -> Iterator[str]:
        """Yield a warning if one and the same response has lately had the highest reward on many different prompts.

        Prompts with the same reference answer count as one, since the same response is right for all of them.
        """
        wins, texts = set(), {}
        for group in by_group(sample for sample in samples if (sample.reward or 0) > 0):
            prompt, best = group[0].prompt, max(sample.reward or 0 for sample in group)
            task = hash(repr(prompt.content if prompt.reference is None else prompt.reference))
            for text in (sample.response.strip() for sample in group if sample.reward == best):
                wins.add((hash(text), task))
                texts[hash(text)] = text
        self._wins.append(wins)
        recent = {win for step in self._wins for win in step}
        tasks = len({task for _, task in recent})
        for response, count in Counter(response for response, _ in recent if response in texts).most_common(1):
            if count >= max(MIN_PROMPTS_WON, MIN_SHARE_WON * tasks) and self._is_first_warning("winner"):
                shown = textwrap.shorten(texts[response][:1000], 80, placeholder=" …")
                yield (
                    f"One response wins on {count} different prompts, so the reward may be gamed: {shown!r}. "
                    f"{_HACK_ADVICE}"
                )

    def after_evaluation(
        self, results: Mapping[int, Results], rewards: Mapping[int, float], metric: str = "accuracy"
    ) -> Iterator[str]:
        """Yield a warning if the training reward has risen while the held-out `metric` has fallen.

        `results` and the mean training `rewards` are by step. The metric has fallen once it is below the interval of
        the best earlier evaluation.
        """
        *earlier, now = sorted(results)
        for name, result in results[now].items():
            mode = "sampled" if "sampled" in result else "greedy"
            figures = {step: results[step].get(name, {}).get(mode, {}) for step in (*earlier, now)}
            intervals = {step: interval for step in earlier if (interval := interval_of(figures[step], metric))}
            if not intervals or metric not in figures[now]:
                continue
            best = max(intervals, key=lambda step: figures[step][metric])
            has_fallen = figures[now][metric] < intervals[best][0]
            window = max(1, min(REWARD_WINDOW, (now - best) // 2))
            then = [rewards[step] for step in range(best + 1, best + 1 + window) if step in rewards]
            lately = [rewards[step] for step in range(now - window + 1, now + 1) if step in rewards]
            if has_fallen and then and lately and fmean(lately) > fmean(then) and self._is_first_warning("held-out"):
                before, after = (format_metric(figures[step][metric], metric) for step in (best, now))
                yield (
                    f"The reward may be gamed: since step {best} it has risen from {fmean(then):.3g} to "
                    f"{fmean(lately):.3g}, while held-out {metric} ({name}) fell from {before} to {after}. "
                    f"{_HACK_ADVICE}"
                )

    def _is_first_warning(self, topic: str) -> bool:
        is_first = topic not in self._warned
        self._warned.add(topic)
        return is_first
