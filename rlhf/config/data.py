"""The `data` section."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    SerializerFunctionWrapHandler,
    ValidatorFunctionWrapHandler,
    field_serializer,
    field_validator,
    model_validator,
)

from rlhf.config.environment import EnvironmentConfig
from rlhf.config.section import FreeForm, Section, one_message
from rlhf.runtime.errors import InputError

GENERATOR_PREFIX = "reasoning-gym:"
_GENERATOR_KEYS = ("size", "seed", "options")
# The key that each of a source's own settings stands in for.
GLOBAL_TWINS = {
    "system_prompt": "data.system_prompt",
    "chat_template_kwargs": "data.chat_template_kwargs",
    "max_new_tokens": "rollout.max_new_tokens",
    "environment": "rollout.environment",
}

Weight = Annotated[
    NonNegativeFloat | Annotated[dict[NonNegativeInt, NonNegativeFloat], Field(min_length=1)],
    one_message("should be a number of at least 0, or a mapping of steps to such numbers, as in {1: 3, 200: 0}"),
]


class SourceConfig(Section):
    """A source of prompts. A plain string stands for its `path`."""

    path: str = Field(min_length=1)
    """A JSONL, JSON, Parquet, CSV or TSV file, a folder of them, a hub data set, or `reasoning-gym:NAME`."""
    subset: str | None = None
    """A hub data set's configuration, or a subfolder."""
    split: str | None = None
    """A folder's or hub data set's split; if null, `train`, or for evaluation `validation` or `test`."""
    limit: int | None = Field(default=None, ge=1)
    """Read only this many rows, from the top."""
    weight: Weight | None = None
    """Its share of a mix, or a schedule such as `{1: 3, 200: 0}`. Null is 1 beside a weight above 0, else its rows."""
    data_source: str | None = None
    """Sets every row's `data_source` column, by which rewards are chosen."""
    prompt_key: str | None = Field(default=None, min_length=1)
    """Replaces `data.prompt_key` and `data.prompt_template` for this source."""
    answer_key: str | None = Field(default=None, min_length=1)
    """Replaces `data.answer_key` for this source."""
    prompt_template: str | None = None
    """Replaces `data.prompt_template` for this source."""
    max_new_tokens: int | None = Field(default=None, ge=1)
    """Replaces `rollout.max_new_tokens` or `eval.max_new_tokens` for this source."""
    system_prompt: str | None = None
    """Replaces `data.system_prompt` for this source. With `""` it has none."""
    chat_template_kwargs: FreeForm | None = None
    """Set over `data.chat_template_kwargs` for this source, key by key."""
    environment: EnvironmentConfig | Literal["none"] | None = None
    """Replaces the whole of `rollout.environment` for this source. With `none` its responses have one turn."""
    size: int | None = Field(default=None, ge=1)
    """How many rows a reasoning-gym generator makes; if null, 2,000 for training and 200 for evaluation."""
    seed: int | None = Field(default=None, ge=0)
    """A reasoning-gym generator's seed; if null, 0."""
    options: FreeForm | None = None
    """A reasoning-gym generator's own settings, such as `{max_animals: 4}`."""

    @property
    def is_generated(self) -> bool:
        return self.path.startswith(GENERATOR_PREFIX)

    def weight_at(self, step: int) -> Fraction:
        """Return its weight at a step, or 1 if it has none. A schedule is linear between steps, and level outside."""
        if not isinstance(schedule := self.weight, dict):
            return Fraction(str(1 if schedule is None else schedule))
        steps = sorted(schedule)
        after = bisect_right(steps, step)
        start, end = steps[max(after - 1, 0)], steps[min(after, len(steps) - 1)]
        first, last = Fraction(str(schedule[start])), Fraction(str(schedule[end]))
        return first if start == end else first + (last - first) * Fraction(step - start, end - start)

    @property
    def is_switched_off(self) -> bool:
        """True if its weight is 0 at every step."""
        return not any(self.weight.values()) if isinstance(self.weight, dict) else self.weight == 0

    @field_validator("environment", mode="wrap")
    @classmethod
    def _is_a_section_or_none(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        if isinstance(value, dict):  # by itself, so that an error names the key and not the union's member
            return EnvironmentConfig.model_validate(value)
        if value not in (None, "none") and not isinstance(value, EnvironmentConfig):
            raise ValueError("should be `none`, or a section with the keys of rollout.environment")
        return validate(value)

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        for key in ("subset",) if self.is_generated else _GENERATOR_KEYS:
            if getattr(self, key) is not None:
                kind = "a generator" if self.is_generated else f"a source that is not {GENERATOR_PREFIX}NAME"
                raise ValueError(f"{key} has no effect on {kind}. Remove the key")
        return self


SOURCE_KEYS = SourceConfig.model_fields.keys() - _GENERATOR_KEYS  # that mark a source; a set may be called `seed`


class SourcesConfig(Section):
    """The keys of `data` that every method has."""

    train: list[SourceConfig] = Field(default_factory=list)
    """One source, or a list that is mixed by weight. A source is a path, or a section with these keys."""
    eval: dict[str, SourceConfig] = Field(default_factory=dict)
    """Held-out prompts: one source, or a mapping of names to sources."""
    prompt_key: str = Field(default="prompt", min_length=1)
    """The column that holds text, or a list of chat messages."""
    answer_key: str = Field(default="answer", min_length=1)
    """The column that reaches verifiers as `reference`. `a.b` is a nested column; `a|b` is the first with a value."""
    prompt_template: str | None = None
    """Builds the prompt from a row's columns, in Jinja: `Solve {{ question }}`."""
    system_prompt: str | None = None
    """A system message for each prompt that has none."""
    chat_template_kwargs: FreeForm = Field(default_factory=dict)
    """Passed to the model's chat template, such as `{enable_thinking: false}`."""
    chat_template: str | None = Field(default=None, min_length=1)
    """A Jinja file, or a model whose template to use, in place of the model's own. With `none`, text stays as it is."""
    shuffle: bool = True
    """Reshuffle each epoch."""

    @property
    def train_keys(self) -> list[str]:
        """The recipe key of each training source."""
        return _train_keys(len(self.train))

    @property
    def eval_keys(self) -> list[str]:
        """The recipe key of each held-out set."""
        return ["data.eval"] if list(self.eval) == ["eval"] else [f"data.eval.{name}" for name in self.eval]

    @property
    def sources(self) -> dict[str, SourceConfig]:
        """The training sources and the held-out sets by recipe key, such as `data.train.1` or `data.eval.math`."""
        return dict(zip([*self.train_keys, *self.eval_keys], [*self.train, *self.eval.values()], strict=True))

    def key_of(self, source: SourceConfig) -> str | None:
        """Return the recipe key of one of `sources`, or None for any other."""
        return next((key for key, known in self.sources.items() if known is source), None)

    def for_source(self, source: SourceConfig) -> Self:
        """Return a copy of the section with the system prompt and template arguments that hold for one source."""
        system_prompt = self.system_prompt if source.system_prompt is None else source.system_prompt or None
        template_kwargs = self.chat_template_kwargs | (source.chat_template_kwargs or {})
        return self.model_copy(update={"system_prompt": system_prompt, "chat_template_kwargs": template_kwargs})

    def names_in_the_mix(self) -> dict[str, str]:
        """Return a distinct name for each training source by its recipe key, or nothing unless there are several.

        It is the source's `data_source`, or else its file's stem, with its folder or its index if that is ambiguous.
        """
        if len(self.train) < 2:
            return {}
        names = [source.data_source or _stem(source) for source in self.train]
        folders = [PurePath(source.path).parent.name for source in self.train]
        for marks in (folders, list(map(str, range(len(names))))):
            counts, pairs = Counter(names), list(zip(names, marks, strict=True))
            pair_counts = Counter(pairs)
            for index, (name, mark) in enumerate(pairs):
                if counts[name] > 1 and mark and pair_counts[name, mark] == 1 and not self.train[index].data_source:
                    names[index] = f"{name}-{mark}"
        return dict(zip(self.train_keys, names, strict=True))

    @field_validator("train", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return _listed(value)

    @field_validator("eval", mode="before")
    @classmethod
    def _as_mapping(cls, value: Any) -> Any:
        if value is None:
            return {}
        if isinstance(value, list):
            raise ValueError("give each source a name, as in {gsm8k: a.jsonl, math: b.jsonl}")
        is_named = isinstance(value, dict) and not value.keys() & (SOURCE_KEYS - {"environment"})
        return value if is_named else {"eval": value}

    @field_validator("eval")
    @classmethod
    def _has_no_weights(cls, sources: dict[str, SourceConfig]) -> dict[str, SourceConfig]:
        if any(source.weight is not None for source in sources.values()):
            raise ValueError("each set is scored whole, so a weight has no effect. Remove it")
        return sources

    @field_serializer("train", mode="wrap")
    def _train_in_short_form(self, value: list[SourceConfig], dump: SerializerFunctionWrapHandler) -> Any:
        sources = [_short_form(source) for source in dump(value)]
        return sources[0] if len(sources) == 1 else sources or None

    @field_serializer("eval", mode="wrap")
    def _eval_in_short_form(self, value: dict[str, SourceConfig], dump: SerializerFunctionWrapHandler) -> Any:
        sources = {name: _short_form(source) for name, source in dump(value).items()}
        return sources["eval"] if list(sources) == ["eval"] else sources or None


class DataConfig(SourcesConfig):
    """The `data` section of RL."""

    max_prompt_tokens: int | None = Field(default=None, ge=1)
    """Longer prompts are dropped and counted. So are those too long for the model to add a response."""
    sampling: Literal["uniform", "informative"] = "uniform"
    """`informative` seldom draws a prompt whose samples have lately all had the same reward."""


class OfflineDataConfig(SourcesConfig):
    """The `data` section of SFT, reward models and DPO."""

    answer_key: str = Field(default="completion|response", min_length=1)
    """The column that holds SFT's completion; `a|b` is the first with a value."""
    max_tokens: int | None = Field(default=None, ge=2)
    """Longer rows are dropped and counted, never cut. So are those over the model's context."""
    min_reward: float | None = None
    """From a `rollouts.jsonl`, use only the groups whose best response has at least this reward."""


@contextmanager
def naming_own_keys(source_key: str | None, source: SourceConfig | None) -> Iterator[None]:
    """Make an InputError of the block name a source's own keys, where it names the global keys that they replace."""
    try:
        yield
    except InputError as error:
        for name, twin in GLOBAL_TWINS.items():
            if source_key and getattr(source, name) is not None:
                error.args = (str(error).replace(twin, f"{source_key}.{name}"),)
        raise


def column_changes(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """Compare two dumped `data` sections, and describe each training source that reads another column.

    Returns a sentence by recipe key. Only a change that involves a source's own `prompt_key` or `answer_key` counts.
    """
    changes = {}
    for source_key, old, new in paired_sources(before, now):
        for key in ("prompt_key", "answer_key"):
            was, is_now = old.get(key) or before.get(key), new.get(key) or now[key]
            if was != is_now and (old.get(key) or new.get(key)):
                changes[f"{source_key}.{key}"] = f"{source_key}.{key} was {was}, and is now {is_now}"
    return changes


def paired_sources(before: dict[str, Any], now: dict[str, Any]) -> list[tuple[str, dict[str, Any], dict[str, Any]]]:
    """Pair the training sources of two dumped `data` sections by index, each after its recipe key."""
    sources = training_sources(now)
    return list(zip(_train_keys(len(sources)), training_sources(before), sources, strict=False))


def training_sources(data: dict[str, Any]) -> list[dict[str, Any]]:
    """Return `train` of a dumped `data` section in its long form, as one dict for each source."""
    return [source if isinstance(source, dict) else {"path": source} for source in _listed(data.get("train"))]


def _train_keys(count: int) -> list[str]:
    return ["data.train"] if count == 1 else [f"data.train.{index}" for index in range(count)]


def _stem(source: SourceConfig) -> str:
    """Return the name of a source's file without its extensions, or of its folder or data set, with any subset."""
    name = re.sub(r"(\.[A-Za-z]+)+$", "", PurePath(source.path).name) or "train"
    return f"{name}-{source.subset}" if source.subset else name


def _listed(sources: Any) -> list[Any]:
    if sources is None:
        return []
    return sources if isinstance(sources, list) else [sources]


def _short_form(source: dict[str, Any]) -> Any:
    """Return a dumped source without its null keys, or its path alone if it has no other key."""
    given = {key: value for key, value in source.items() if value is not None}
    return given["path"] if list(given) == ["path"] else given
