"""One evaluation, from the folder of a training run or of `rlhf eval`. The run may be writing at this moment."""

import hashlib
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rlhf.evaluation.figures import MODES
from rlhf.evaluation.responses import EVAL_SAMPLES, EVAL_SETTINGS
from rlhf.runtime.errors import InputError
from rlhf.types import Failure, Message

Model = TypeVar("Model", bound=BaseModel)

_STEP = re.compile(rb'\{"step": ?(\d+),')


class Response(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    step: int
    set: str
    row: int
    greedy: bool
    prompt: str | list[Message]
    response: str
    reward: float | None
    correct: bool | None = None  # older releases did not say
    failure: Failure | None = None
    reference: Any = None
    rewards: dict[str, float | None] = Field(default_factory=dict)


class _Figures(BaseModel):
    """A row of `eval.jsonl`, or `eval.json`."""

    step: int = 0
    model: str | None = None
    metric: str | None = None
    sets: dict[str, dict[str, Any]]


class _Settings(BaseModel):
    step: int
    settings: dict[str, Any]


@dataclass(slots=True)
class Answered:
    """A prompt's responses in one mode. Their text stays in the file."""

    row: int
    prompt: bytes  # digests
    reference: bytes
    scores: list[tuple[int, dict[str, float]]] = field(default_factory=list)  # a row's offset, and its figures
    unscored: list[int] = field(default_factory=list)  # the offsets of the other rows
    outages: int = 0

    @property
    def responses(self) -> int:
        return len(self.scores) + len(self.unscored)

    def has(self, metric: str) -> bool:
        return any(metric in figures for _, figures in self.scores)

    def mean(self, metric: str, floor: float) -> float:
        """Return the mean, with each unscored response at `floor`. A dropped prompt has no response at all."""
        values = [figures[metric] for _, figures in self.scores if metric in figures] + [floor] * len(self.unscored)
        return math.fsum(values) / len(values) if values else floor


class Evaluation:
    def __init__(self, folder: Path, step: int | None) -> None:
        """The latest, if `step` is None."""
        self.folder, self._path = folder, folder / EVAL_SAMPLES
        _require_responses(folder)
        figures = _figures(folder)
        steps = sorted({row.step for _, row in _rows(self._path, Response)} if figures is None else figures)
        if not steps:
            raise InputError(f"{folder} holds no finished evaluation yet.")
        if step is not None and step not in steps:
            raise InputError(f"{folder} has no evaluation of step {step}. It has {', '.join(map(str, steps))}.")
        self.step = steps[-1] if step is None else step
        self.sets: dict[str, dict[str, dict[int, Answered]]] = {}  # by name, mode and row
        self.metrics: dict[str, None] = {}  # those that it has, in order
        self.floors: dict[tuple[str, str], float] = defaultdict(float)  # by set and metric: the least value, or 0
        self._rewards: set[float] = set()  # a few of them
        self._read()
        self.results = figures[self.step].sets if figures else {}
        self.model = figures[self.step].model if figures else None
        if figures:
            self._require_all_rows(figures[self.step])
        told = figures[steps[-1]].metric if figures else None
        self.metric = told or ("accuracy" if self._rewards <= {0, 1} else "reward")
        path = folder / EVAL_SETTINGS
        settings = {row.step: row.settings for _, row in _rows(path, _Settings)} if path.exists() else {}
        self.settings = settings.get(self.step)

    def response_at(self, offset: int) -> Response:
        with self._path.open("rb") as file:
            file.seek(offset)
            return _parsed(file.readline(), Response, str(self._path))

    def dropped(self, name: str) -> int:
        return _count(self.results.get(name, {}).get("dropped_prompts"))

    def _read(self) -> None:
        for offset, row in _rows(self._path, Response, lambda step: step == self.step):
            if row.step != self.step:
                continue
            prompts = self.sets.setdefault(row.set, {}).setdefault("greedy" if row.greedy else "sampled", {})
            answered = prompts.setdefault(row.row, Answered(row.row, _digest(row.prompt), _digest(str(row.reference))))
            is_right = row.correct if row.correct is not None else (row.reward or 0) > 0
            scores = {} if row.reward is None else {"accuracy": float(is_right), "reward": row.reward}
            scores |= {f"reward/{name}": value for name, value in row.rewards.items() if value is not None}
            if row.reward is None or row.failure:
                answered.unscored.append(offset)
                answered.outages += row.failure != "response"
            else:
                answered.scores.append((offset, scores))
            for metric, value in scores.items():
                self.floors[row.set, metric] = min(self.floors[row.set, metric], value)
            self.metrics |= dict.fromkeys(scores)
            if row.reward is not None and len(self._rewards) < 3:
                self._rewards.add(row.reward)
        if not self.sets:
            raise InputError(
                f"{self._path} has no response of step {self.step}. It is damaged, or that step is from a release "
                "that kept none. Choose another step with --steps."
            )

    def _require_all_rows(self, figures: _Figures) -> None:
        found: Counter[tuple[str, str]] = Counter()
        for name, modes in self.sets.items():
            found.update({(name, mode): sum(one.responses for one in modes[mode].values()) for mode in modes})
        for name, result in figures.sets.items():
            for mode in (mode for mode in MODES if isinstance(result.get(mode), dict)):
                if (expected := result[mode].get("samples", found[name, mode])) != found[name, mode]:
                    raise InputError(
                        f"{self._path} is damaged: step {self.step} had {expected} {mode} responses to {name}, "
                        f"and it holds {found[name, mode]}."
                    )


def _count(value: Any) -> int:
    return value if isinstance(value, int) else 0


def _require_responses(folder: Path) -> None:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the output_dir of a training run or of `rlhf eval`.")
    if (folder / EVAL_SAMPLES).is_file():
        return
    if inner := next(folder.glob(f"*/{EVAL_SAMPLES}"), None):
        raise InputError(f"{folder} has no {EVAL_SAMPLES}. Did you mean {inner.parent}?")
    raise InputError(
        f"{folder} has no {EVAL_SAMPLES}. Runs of older releases have none, nor do SFT, reward model and DPO runs, or "
        "runs without data.eval. Score its model with `rlhf eval` and an RL recipe, and compare that folder."
    )


def _figures(folder: Path) -> dict[int, _Figures] | None:
    """Of the evaluations that are finished, by step. None if the responses were copied without them."""
    if (path := folder / "eval.jsonl").exists():
        return {row.step: row for _, row in _rows(path, _Figures)}
    if (path := folder / "eval.json").exists():
        return {0: _parsed(path.read_bytes(), _Figures, str(path))}
    return {} if (folder / "config.yaml").exists() else None  # a run that is writing its first evaluation


def _rows(path: Path, kind: type[Model], wanted: Callable[[int], bool] | None = None) -> Iterator[tuple[int, Model]]:
    """Each with its offset. Those that plainly are of another step are not parsed, as the file may be large."""
    with path.open("rb") as file:
        end = 0
        for number, line in enumerate(file, 1):
            start, end = end, end + len(line)
            if b"}\r{" in line:
                raise InputError(f"The lines of {path} end in CR alone. Save it with LF or CRLF.")
            if not line.strip() or (wanted and (step := _STEP.match(line)) and not wanted(int(step[1]))):
                continue
            try:
                yield start, _parsed(line, kind, f"{path}, line {number}")
            except InputError:
                if line.endswith(b"\n"):  # or else it is still being written
                    raise


def _parsed(text: bytes, kind: type[Model], place: str) -> Model:
    try:
        return kind.model_validate(json.loads(text))  # pydantic's own parser refuses lone surrogates
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{place} is damaged: {(*fault['loc'], 'the row')[0]}: {fault['msg'].lower()}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place} is damaged: it is not JSON ({getattr(error, 'msg', error)})") from None


def _digest(value: Any) -> bytes:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=16).digest()
