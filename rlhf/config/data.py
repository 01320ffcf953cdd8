"""The `data` section."""

from typing import Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, field_serializer, field_validator, model_validator

from rlhf.config.section import FreeForm, Section

GENERATOR_PREFIX = "reasoning-gym:"
_GENERATOR_KEYS = ("size", "seed", "options")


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
    weight: float | None = Field(default=None, gt=0)
    """Its share of a mix. If no source has a weight, each counts by its number of rows; else null is 1."""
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
    size: int | None = Field(default=None, ge=1)
    """How many rows a reasoning-gym generator makes; if null, 2,000 for training and 200 for evaluation."""
    seed: int | None = Field(default=None, ge=0)
    """A reasoning-gym generator's seed; if null, 0."""
    options: FreeForm | None = None
    """A reasoning-gym generator's own settings, such as `{max_animals: 4}`."""

    @property
    def is_generated(self) -> bool:
        return self.path.startswith(GENERATOR_PREFIX)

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
        keys = SourceConfig.model_fields.keys() - _GENERATOR_KEYS  # a set may be called `seed`
        is_named = isinstance(value, dict) and not value.keys() & keys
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


def column_changes(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """Compare two dumped `data` sections, and describe each training source that reads another column.

    Returns a sentence by recipe key. Only a change that involves a source's own `prompt_key` or `answer_key` counts.
    """
    changes, sources = {}, _as_sections(now["train"])
    for index, (old, new) in enumerate(zip(_as_sections(before.get("train")), sources, strict=False)):
        for key in ("prompt_key", "answer_key"):
            was, is_now = old.get(key) or before.get(key), new.get(key) or now[key]
            if was != is_now and (old.get(key) or new.get(key)):
                name = f"data.train.{index}.{key}" if len(sources) > 1 else f"data.train.{key}"
                changes[name] = f"{name} was {was}, and is now {is_now}"
    return changes


def _as_sections(train: Any) -> list[dict[str, Any]]:
    """Return a dumped `data.train` in its long form, as one dict for each source."""
    return [source if isinstance(source, dict) else {"path": source} for source in _listed(train)]


def _listed(sources: Any) -> list[Any]:
    if sources is None:
        return []
    return sources if isinstance(sources, list) else [sources]


def _short_form(source: dict[str, Any]) -> Any:
    """Return a dumped source without its null keys, or its path alone if it has no other key."""
    given = {key: value for key, value in source.items() if value is not None}
    return given["path"] if list(given) == ["path"] else given
