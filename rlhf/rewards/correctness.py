"""Decides whether a response is right. One reward has the say, so that a bonus cannot make a wrong answer right."""

import re
from collections.abc import Collection, Mapping, Sequence

from rlhf.config.rewards import RewardConfig

ENVIRONMENT = ""  # stands for the environment's own reward, as no reward can have this name
Values = Mapping[str, float | None]  # a sample's unweighted rewards, by name

MAX_BONUS = 0.5
_GIVE_PARTIAL_CREDIT = ("code", "instructions", "reasoning_gym")
_CHECK_ANSWERS = ("math", *_GIVE_PARTIAL_CREDIT)
_NAMES_ACCURACY = re.compile("accura|correct", re.IGNORECASE)
_NAMES_BONUS = re.compile("(?<!in)format|bonus|length|penalt", re.IGNORECASE)
_ENVIRONMENT_WEIGHT = 0.5  # an environment often leaves the verdict to `rewards`, but not to one of little weight


class Correctness:
    """Ranks the rewards of one batch. `extracting` report an answer, and `metric` is the recipe's `eval.metric`."""

    def __init__(
        self,
        entries: Mapping[str, RewardConfig],
        batch: Sequence[Values],
        extracting: Collection[str],
        metric: str | None,
    ) -> None:
        self._entries = entries

        def rank(name: str) -> tuple[float, ...]:
            entry = entries.get(name)
            weight, kind = (entry.weight, entry.kind) if entry else (_ENVIRONMENT_WEIGHT, None)
            # Only a small positive peak marks a bonus: where every answer is wrong, the judge gives 0 or less.
            peak = max((values.get(name) or 0.0 for values in batch), default=0.0)
            return (
                metric == f"reward/{name}",
                weight >= 0,
                name in extracting or kind in _CHECK_ANSWERS,
                kind != "format" and not _NAMES_BONUS.search(name),
                bool(_NAMES_ACCURACY.search(name)),
                weight >= MAX_BONUS and not 0 < peak <= MAX_BONUS,
                weight,
            )

        names = [name for name, entry in entries.items() if not entry.fallback_for or metric == f"reward/{name}"]
        self._ranking = sorted([*names, ENVIRONMENT], key=rank, reverse=True)

    def is_right(self, values: Values) -> bool:
        """Whether the highest-ranking reward that applies to the sample accepts it."""
        return next((self.accepts(name, values) for name in self._ranking if name in values), False)

    def accepts(self, name: str, values: Values) -> bool:
        """Whether that reward, or a fallback for it, takes the response for right."""
        fallbacks = (other for other, entry in self._entries.items() if entry.fallback_for == name)
        return self._is_enough(name, values.get(name)) or any(self.accepts(other, values) for other in fallbacks)

    def _is_enough(self, name: str, value: float | None) -> bool:
        entry = self._entries.get(name)
        if value is None or (entry and entry.weight < 0):
            return False
        if entry and entry.kind in _GIVE_PARTIAL_CREDIT:
            return value >= 1
        return value > (0 if entry and entry.kind == "reward_model" else MAX_BONUS)
