"""The logger of a training run, which the loop calls at each step and evaluation."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic

from rlhf.config.recipe import AnyRecipe, Recipe
from rlhf.evaluation.comparability import eval_settings, evaluation_fingerprint
from rlhf.evaluation.figures import Results, are_comparable, as_metrics, choose_metric, headlines, metric_of
from rlhf.reporting.console import Console
from rlhf.reporting.health import HealthMonitor, RewardHackMonitor
from rlhf.reporting.metrics import Throughput, sample_metrics
from rlhf.reporting.trackers import Excerpts, Tracker, evaluation_excerpts, step_excerpts
from rlhf.runs import logs
from rlhf.runs.folder import RunFolder
from rlhf.runs.inputs import input_fingerprints
from rlhf.runs.logs import EvaluationRow, JsonObject, Line, Parsed
from rlhf.runs.rollout_log import encode_rows
from rlhf.runs.writing import sync
from rlhf.runtime.clock import Clock
from rlhf.types import Sample

EXCERPTS_EVERY = 10  # trackers get excerpts of responses at most this often, in steps
MAX_EXCERPT_STEPS = 100  # and at about this many steps of a run at most
_INCOMPARABLE = "was evaluated on other held-out rows, settings or rewards, or by an older release"


@dataclass
class _LogFollower(Generic[Parsed]):
    """Reads a log that only grows, and parses each row once."""

    path: Path
    parse: Callable[[JsonObject], Parsed]
    offset: int = 0  # in bytes, of the first row that has not been read

    def new_lines(self) -> Iterator[Line[Parsed]]:
        """Yield the rows that were appended since the last call."""
        for line in logs.read_rows(self.path, self.parse, self.offset):
            self.offset = line.span.stop
            yield line


@dataclass
class RunLogger:
    """Records steps and evaluations in the run folder, on the console and in the trackers."""

    recipe: AnyRecipe
    folder: RunFolder
    console: Console
    throughput: Throughput
    trackers: list[Tracker] = field(default_factory=list)
    row_fingerprints: dict[str, str] = field(default_factory=dict)  # of the held-out sets, by name
    first_step: int = 0  # a fork's starting step

    def __post_init__(self) -> None:
        self._health, self._hacks = HealthMonitor(self.recipe), RewardHackMonitor()
        self.last_metrics: dict[str, float] = {}
        # Computed once, since later edits to the user's files do not change the code that is running.
        self._settings = eval_settings(self.recipe, input_fingerprints(self.recipe)) if self.recipe.data.eval else {}
        self._writer = ThreadPoolExecutor(1, "rollout-log")
        self._evaluation_log = _LogFollower(self.folder.path / logs.EVALUATIONS, EvaluationRow.model_validate)
        self._metrics_log = _LogFollower(self.folder.path / logs.METRICS, lambda row: row.get("reward/mean"))
        self._evaluation_rows: list[EvaluationRow] = []
        self._mean_rewards: dict[int, float] = {}  # by step

    def begin_step(self, step: int, samples: Sequence[Any]) -> None:
        """Start writing a step's rollouts on a background thread, so that the step trains meanwhile."""
        self._written = self._writer.submit(self._write_rollouts, step, samples)

    def end_step(self, step: int, steps: int, samples: Sequence[Any], metrics: dict[str, float], clock: Clock) -> None:
        """Wait for the step's rollouts to be written, log its metrics, and print any warnings. `steps` is the total."""
        with clock("log"):
            if isinstance(self.recipe, Recipe):
                metrics = metrics | sample_metrics(step, samples, self.recipe.has_rewards)
            wait([self._written])
        metrics |= clock.metrics()
        metrics = logs.finite_metrics(metrics | self.throughput.metrics(metrics))
        self.folder.append(logs.METRICS, [logs.encode_metrics(step, metrics)])
        self.last_metrics = metrics
        self._written.result()  # raises only now, as the metrics may fit on a disk that the rollouts did not
        self.console.step(step, steps, metrics)
        if isinstance(self.recipe, Recipe):
            self.console.show_group_if_due(step, steps, samples)
            for warning in self._hacks.after_step(samples):
                self.console.warn(warning)
        for warning in self._health.warnings(metrics, steps):
            self.console.warn(warning)
        is_due = (step - 1) % max(EXCERPTS_EVERY, steps // MAX_EXCERPT_STEPS) == 0 or step == steps
        shown = step_excerpts(samples) if self.trackers and is_due and isinstance(self.recipe, Recipe) else {}
        for tracker in self.trackers:
            tracker(step, metrics, shown)

    def evaluation(self, step: int, results: Results) -> None:
        """Log the results and responses of the evaluation after `step`, and warn if the reward seems to be hacked."""
        earlier, comparable = self.evaluation_rows(), self._comparable_rows()
        if earlier and earlier[-1] not in comparable:
            self.console.say(
                f"Step {earlier[-1].step} {_INCOMPARABLE}. The figures that follow are not compared with it."
            )
        evaluations = {row.step: row.sets for row in comparable} | {step: results}
        row = EvaluationRow(step=step, fingerprint=self._fingerprint(), sets=results)
        shown: Excerpts = {}
        if isinstance(self.recipe, Recipe):
            row.metric = choose_metric(self.recipe.eval.metric, evaluations.values())
            shown = self._log_responses(step)
        metric = metric_of([row])
        self.folder.append(logs.EVALUATIONS, [row.encode()])
        self.console.evaluation(f"After step {step}" if step else "Before training", results, metric)
        if step > self.first_step and isinstance(self.recipe, Recipe):
            self._mean_rewards |= {at: mean for at, _, mean in self._metrics_log.new_lines() if mean is not None}
            for warning in self._hacks.after_evaluation(evaluations, self._mean_rewards, metric):
                self.console.warn(warning)
        for tracker in self.trackers:
            tracker(step, as_metrics(results), shown)

    def evaluations(self) -> dict[int, Results]:
        """Return the results of the evaluations in the run folder, by step."""
        return {row.step: row.sets for row in self.evaluation_rows()}

    def evaluation_rows(self) -> list[EvaluationRow]:
        """Return the rows of the run's `eval.jsonl`, oldest first. Call it only after the folder was rewound."""
        self._evaluation_rows += (line.row for line in self._evaluation_log.new_lines())
        return list(self._evaluation_rows)

    def headlines(self) -> dict[int, float]:
        """Return the held-out score by step, for evaluations on the current rows and settings. Higher is better."""
        return headlines(self._comparable_rows())

    def finish(self, step: int) -> None:
        """Print where the trained model is, and the held-out figures at the start beside those at the last `step`."""
        self.console.say(f"The trained model is in {self.folder.model}")
        evaluated = {row.step for row in self.evaluation_rows()}
        rows = {row.step: row for row in self._comparable_rows()}
        if self.first_step in rows and step in rows:
            self.console.before_and_after(rows[self.first_step].sets, rows[step].sets, metric_of([rows[step]]))
        elif self.row_fingerprints and (incomparable := sorted({self.first_step, step} & evaluated - rows.keys())):
            self.console.say(
                f"The start and the end are not compared: step {incomparable[-1]} {_INCOMPARABLE}. "
                "`rlhf eval` scores a model on those of this recipe."
            )

    def close(self) -> None:
        """Wait for the rollout log's pending writes. Call it before the folder is unlocked for another run."""
        self._writer.shutdown()

    def _fingerprint(self) -> str:
        return evaluation_fingerprint(self._settings, self.row_fingerprints)

    def _comparable_rows(self) -> list[EvaluationRow]:
        now = EvaluationRow(fingerprint=self._fingerprint(), sets={})
        return [row for row in self.evaluation_rows() if are_comparable(row, now)]

    def _log_responses(self, step: int) -> Excerpts:
        """Append an evaluation's drafted responses and its settings to their logs, and return excerpts for trackers.

        Call it before the row of `eval.jsonl` is written, as that row marks the evaluation as complete.
        """
        draft = logs.responses_draft(self.folder.path)
        self.folder.append(logs.EVAL_SAMPLES, logs.read_lines(draft))
        self.folder.append(logs.EVAL_SETTINGS, [logs.SettingsRow(step=step, settings=self._settings).encode()])
        for log in logs.EVAL_DETAILS:
            sync(self.folder.path / log)
        shown = evaluation_excerpts(logs.read_responses(draft)) if self.trackers else {}
        draft.unlink()
        return shown

    def _write_rollouts(self, step: int, samples: Sequence[Sample]) -> None:
        if isinstance(self.recipe, Recipe) and (kept := self.recipe.log.rollouts) != "none":
            rows = encode_rows(step, samples, self.recipe.algorithm.teacher_key, with_tokens=kept == "all")
            self.folder.append(logs.ROLLOUTS, rows)
