"""The `eval` section of online RL."""

from collections.abc import Collection
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from rlhf.config.section import Section
from rlhf.runtime.errors import InputError


class EvalConfig(Section):
    every: int | None = Field(default=None, ge=1)
    """Steps between evaluations. `data.eval` is always scored before the first step and after the last."""
    samples_per_prompt: int = Field(default=4, ge=0)
    """Sampled responses per prompt, beside the greedy one."""
    max_new_tokens: int | None = Field(default=None, ge=1)
    """`rollout.max_new_tokens` if null."""
    temperature: float | None = Field(default=None, gt=0)
    """Of the sampled responses; `rollout.temperature` if null."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample from the likeliest tokens that together hold this much probability."""
    top_k: int | None = Field(default=None, ge=1)
    """Sample from this many of the likeliest tokens, before `top_p` applies; all if null."""
    metric: str | None = None
    """The headline: `accuracy`, `reward` or `reward/NAME`. If null, accuracy while rewards are only right or wrong."""
    endpoint: str | None = None
    """For `rlhf eval`: an OpenAI-style API, such as `http://host:8000/v1`, that is asked for `model.name`."""
    endpoint_concurrency: int = Field(default=16, ge=1)
    """Requests in flight to it."""
    load_weights: bool = False
    """For `rlhf eval` on `rollout.urls`: replace the servers' weights with those of `model.name` first."""

    @field_validator("metric")
    @classmethod
    def _is_a_figure(cls, metric: str | None) -> str | None:
        if metric not in (None, "accuracy", "reward") and not (metric or "").startswith("reward/"):
            raise ValueError("should be accuracy, reward or reward/NAME")
        return metric

    @field_validator("endpoint")
    @classmethod
    def _is_a_url(cls, url: str | None) -> str | None:
        if url is not None and not _is_http(url):
            raise ValueError("not a URL. It should look like http://host:8000/v1")
        return url

    def require_known_metric(self, rewards: Collection[str], has_rewards: bool) -> None:
        """Not part of loading a recipe, since a Python program may pass its rewards later."""
        choices = ["accuracy", "reward", *(f"reward/{name}" for name in rewards)]
        if self.metric and not has_rewards:
            raise InputError(f"eval.metric={self.metric}, but the recipe has no reward. Add one, or remove the key.")
        if self.metric and self.metric not in choices:
            raise InputError(f"eval.metric={self.metric} names no reward. Choose from {', '.join(choices)}.")


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:  # a port that is no number
        return False
    is_one_word = url.isprintable() and " " not in url
    return parts.scheme in ("http", "https") and has_host and is_one_word
