"""One entry of the `rewards` list."""

from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import Field, field_serializer, field_validator, model_validator

from rlhf.config.section import FreeForm, Section, as_list
from rlhf.runtime.network import is_http
from rlhf.runtime.user_code import PASSED


class RewardConfig(Section):
    """One entry of `rewards`: a verifier of the reward service, or a Python function."""

    verifier: str | None = Field(default=None, min_length=1)
    """A verifier of the reward service, or your own as `name=file.py:function`."""
    url: list[str] = Field(default_factory=list)
    """Where it is served: one URL, or a list of replicas. If null, a server is started for the run."""
    function: str | None = Field(default=None, min_length=1)
    """A Python function with TRL's or verl's signature, as `file.py:name`."""
    name: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_-]+$")
    """Its name in metrics; if null, the verifier's or the function's."""
    weight: float = 1.0
    """Its weight in the sum."""
    data_sources: list[str] = Field(default_factory=list)
    """It scores only rows whose `data_source` is one of these, where `*` matches anything; if empty, all rows."""
    options: FreeForm = Field(default_factory=dict)
    """Settings of a verifier that the run starts, or keyword arguments of a function."""
    timeout: float = Field(default=100.0, gt=0)
    """The run stops when the verifier has answered nothing for this many seconds. With `process`, one call's limit."""
    concurrency: int = Field(default=16, ge=1)
    """Requests in flight to each replica."""
    process: bool = False
    """Run the function in a process of its own, which is killed after `timeout`. For `file.py:name` only."""
    fallback_for: str | None = None
    """The name of an earlier reward. This one scores only the samples to which that one gave 0 or less."""

    @property
    def kind(self) -> str | None:
        """The verifier without the name that it is served under: `math` for `strict=math`."""
        return self.verifier and self.verifier.split("=", 1)[-1]

    @field_validator("url", "data_sources", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return as_list(value)

    @field_validator("url")
    @classmethod
    def _are_http(cls, urls: list[str]) -> list[str]:
        if not all(is_http(url) and not urlsplit(url).query for url in urls):
            raise ValueError("should look like http://host:8000")
        return urls

    @field_serializer("url")
    def _url_in_short_form(self, urls: list[str]) -> Any:
        return urls[0] if len(urls) == 1 else urls or None

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        if (self.verifier is None) == (self.function is None):
            raise ValueError("needs either a verifier or a function, and not both")
        if self.process and (not self.function or self.function.startswith(PASSED)):
            raise ValueError("process needs a function that is given as file.py:name, so that another can load it")
        if self.function:
            for key in ("url", "concurrency") if self.process else ("url", "concurrency", "timeout"):
                if not self.has_default(key):
                    raise ValueError(f"{key} has no effect on a function. Remove the key")
        if self.url and self.options:
            raise ValueError("options do not reach a service at a url. Start it with --option instead")
        if self.url and "=" in (self.verifier or ""):
            raise ValueError("a service at a url loads its own verifiers. Give only the verifier's name")
        return self


def by_name(rewards: list[RewardConfig]) -> dict[str, RewardConfig]:
    """Return the rewards by their names in metrics. A repeated name gets a suffix: `math`, `math_2`."""
    entries: dict[str, RewardConfig] = {}
    for entry in rewards:
        name = first = entry.name or (entry.verifier or "").partition("=")[0] or (entry.function or "").split(":")[-1]
        repeat = 1
        while name in entries:
            repeat += 1
            name = f"{first}_{repeat}"
        entries[name] = entry
    return entries
