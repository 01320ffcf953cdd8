"""Terminal output: a run's progress, evaluations and sample responses, and the text of `rlhf compare`."""

import logging
import os
import sys
import textwrap
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from statistics import fmean
from typing import Any, TextIO

from rich.console import Console as Terminal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from reward_server.secrets import redact
from rlhf.evaluation.figures import MODES, Results, interval_of, is_offline, why_no_headline, with_common_floor
from rlhf.runtime.text import printable
from rlhf.types import Message, Sample, by_group

_RL_COLUMNS = (
    ("reward/mean", "reward {:.3f}"), ("loss", "loss {:+.4f}"), ("value_loss", "value {:.4f}"),
    ("grad_norm", "grad {:.3g}"), ("kl", "kl {:.3g}"), ("entropy", "entropy {:.2f}"),
    ("response_len/mean", "length {:.1f}"), ("time/step", "{:.1f} s"),
)  # fmt: skip
_OFFLINE_FIGURES = (
    ("loss", "loss {:.4f}"), ("token_accuracy", "token accuracy {:.1%}"), ("accuracy", "accuracy {:.1%}"),
    ("margin", "margin {:.3f}"),
)  # fmt: skip
_OFFLINE_COLUMNS = (
    ("epoch", "epoch {:.2f}"), *_OFFLINE_FIGURES, ("grad_norm", "grad {:.3g}"), ("time/step", "{:.1f} s"),
)  # fmt: skip
GROUPS_SHOWN_PER_RUN = 4
MIN_CHANGED_PROMPTS = 10  # with fewer, the differences are too far from normal for an interval to be trusted


class _UnbreakableStream:
    """A text stream that discards its output once its terminal or pipe has closed, so that the run can still save."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, self._stream.fileno())
            os.close(nowhere)


class Console:
    """Prints a run's messages, step lines, progress bar and evaluations to standard output."""

    def __init__(self) -> None:
        output: Any = _UnbreakableStream(sys.stdout)
        self._terminal = Terminal(file=output, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = Progress(
            BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "elapsed,", TimeRemainingColumn(), "left",
            console=self._terminal, transient=True, disable=not self._terminal.is_terminal,
            refresh_per_second=1, speed_estimate_period=3600,
        )  # fmt: skip
        self._step_seconds: deque[float] = deque(maxlen=20)

    def say(self, text: str, style: str | None = None) -> None:
        """Print `text`, with secrets masked and control characters escaped."""
        self._terminal.print(printable(redact(text)), style=style)

    def warn(self, text: str) -> None:
        """Print `text` as a warning."""
        self.say(f"warning: {text}", "yellow")

    @contextmanager
    def progress(self, done: int, steps: int) -> Iterator[None]:
        """Show a progress bar, starting at `done` of `steps`, if the output is a terminal."""
        self._task = self._bar.add_task("", total=steps, completed=done)
        self._bar.start()
        try:
            yield
        finally:
            self._bar.live.stop()

    def step(self, step: int, steps: int, metrics: dict[str, float]) -> None:
        """Print one line with a step's main metrics, and advance the bar. Call it inside `progress`."""
        self._step_seconds.append(metrics["time/step"])
        columns = _OFFLINE_COLUMNS if "epoch" in metrics else _RL_COLUMNS
        cells = [f"step {step:>{len(str(steps))}}/{steps}"]
        cells += [form.format(metrics[key]) for key, form in columns if key in metrics]
        if self._bar.disable and step < steps:  # a log file has no bar to show the time left
            minutes, seconds = divmod(round(fmean(self._step_seconds) * (steps - step)), 60)
            cells.append(f"{minutes}:{seconds:02} left")
        self.say("  ".join(cells))
        self._bar.update(self._task, completed=step, total=steps)

    def show_group_if_due(self, step: int, steps: int, samples: Sequence[Sample]) -> None:
        """Print the first prompt of `samples` with its best and worst response, at a few steps spread over the run."""
        if (step - 1) % max(5, steps // GROUPS_SHOWN_PER_RUN) or not samples[0].prompt.content:
            return
        group = by_group(samples)[0]
        self.say(f"    prompt: {one_line(group[0].prompt.content)}", "dim")
        for sample in best_and_worst(group):
            cut = ", cut off" if sample.truncated else ""
            self.say(f"    {describe_reward(sample.reward)}{cut}: {one_line(sample.response)}", "dim")

    def evaluation(self, title: str, results: Results, metric: str = "accuracy") -> None:
        """Print one line for each held-out set of an evaluation, and warn if too little of a set was scored."""
        for name, result in results.items():
            if is_offline(result):
                figures = [form.format(result[key]) for key, form in _OFFLINE_FIGURES if key in result]
            else:
                figures = [f"{mode} {_describe_figures(result[mode], metric)}" for mode in MODES if mode in result]
            self.say(f"{title}, {name} ({_describe_size(result)}): {', '.join(figures)}", "cyan")
            if reason := result.get("no_headline"):
                self.warn(f"This evaluation has no headline, and cannot be the best: in {name}, {reason}.")

    def before_and_after(self, before: Results, after: Results, metric: str = "accuracy") -> None:
        """Print each held-out set's loss or `metric` before and after training, or why they are not compared."""
        for name in (name for name in after if name in before):
            start, end = before[name], after[name]
            if reason := why_no_headline(end) or why_no_headline(start):
                when = "end" if why_no_headline(end) else "start"
                self.say(f"The start and the end are not compared on {name}: at the {when}, {reason}.")
                continue
            if "loss" in start and "loss" in end:
                self.say(f"Held-out loss ({name}): {start['loss']:.4f} before, {end['loss']:.4f} after", "bold")
            for mode in MODES:
                first, last = with_common_floor([start.get(mode, {}), end.get(mode, {})], metric)
                if first is not None and last is not None:
                    change = f"{format_metric(first, metric)} before, {format_metric(last, metric)} after"
                    self.say(f"Held-out {mode} {metric} ({name}): {change}", "bold")


def _describe_size(result: dict[str, Any]) -> str:
    unit = "rows" if is_offline(result) else "prompts"
    if dropped := result[f"dropped_{unit}"]:
        return f"{result[unit] + dropped} {unit}, {dropped} dropped and counted as wrong"
    return f"{result[unit]} {unit}"


def _describe_figures(figures: dict[str, Any], metric: str) -> str:
    """Return one mode's `metric` as text, with its interval, maj@k and the number of unscored responses."""
    causes = {"failed": figures["failed"], "met an outage": figures["outages"]}
    counts = [f"{count} of {figures['samples']} responses {cause}" for cause, count in causes.items() if count]
    if metric not in figures:
        return f"unscored ({', '.join(counts)})" if counts else "unscored"
    text, interval = format_metric(figures[metric], metric), interval_of(figures, metric)
    if metric != "accuracy":
        text = f"{metric} {text}"
    if interval:
        low, high = (f"{end:.0%}" if metric == "accuracy" else format_metric(end, metric) for end in interval)
        text += f" [{low}, {high}]"
    text += "".join(f", {key} {value:.1%}" for key, value in figures.items() if key.startswith("maj@"))
    return f"{text} ({', '.join(counts)}; unscored, and counted as wrong)" if counts else text


def describe_comparison(comparison: dict[str, Any]) -> str:
    """Return the result of `evaluation.compare.compare` as text for the terminal."""
    lines = [
        f"{run['group'] + ':':<7} {run['folder']}, {run.get('model') or 'step ' + str(run['step'])}"
        for run in comparison["runs"]
    ]
    lines += [f"warning: {warning}" for warning in comparison["warnings"]]
    for found in comparison["differences"]:
        lines += ["", *_difference_lines(found, comparison["metric"])]
    return printable("\n".join(lines))


def _difference_lines(found: dict[str, Any], metric: str) -> Iterator[str]:
    def signed(value: float) -> str:
        return ("+" if value >= 0 else "") + format_metric(value, metric).removesuffix("%")

    def change(first: float, second: float) -> str:
        return f"{format_metric(first, metric)} -> {format_metric(second, metric)}"

    changed, interval = found["better"] + found["worse"], found["interval"]
    prompts = f"{found['prompts']} prompts" if found["prompts"] > 1 else "1 prompt"
    yield f"{found['set']}, {found['mode']}, {prompts}: {metric} {change(found['first'], found['second'])}"
    unit = " points" if metric == "accuracy" else ""
    over = " over seeds and prompts" if "by_run" in found else ""
    bounds = f", 95% interval{over} [{', '.join(map(signed, interval))}]" if interval else ""
    yield f"  difference {signed(found['difference'])}{unit}{bounds}: {_verdict(changed, interval)}"
    for side, means in found.get("by_run", {}).items():
        yield f"  {side + ' by run:':<14} {', '.join(format_metric(mean, metric) for mean in means)}"
    yield f"  {found['better']} better, {found['worse']} worse, {found['prompts'] - changed} the same"
    for example in found["worst"]:
        first, second = example["first"], example["second"]
        after = "(the prompt was dropped)" if second["response"] is None else one_line(second["response"])
        yield f"  row {second['row']}, {change(first['value'], second['value'])}: {one_line(example['prompt'])}"
        yield f"    first:  {one_line(first['response'])}"
        yield f"    second: {after}"


def _verdict(changed: int, interval: tuple[float, float] | None) -> str:
    if not changed:
        return "no prompt changed"
    if changed < MIN_CHANGED_PROMPTS or not interval:
        return "too few prompts changed to trust an interval"
    low, high = interval
    if low > 0:
        return "the second is better"
    return "the second is worse" if high < 0 else "no clear difference"


def best_and_worst(group: Sequence[Sample]) -> list[Sample]:
    """Return [best, worst] of a group's samples by reward, counting None as 0. A group of one gives a list of one."""
    ranked = sorted(group, key=lambda sample: sample.reward or 0.0)
    return [ranked[-1], ranked[0]] if len(ranked) > 1 else ranked


def describe_reward(reward: float | None) -> str:
    """Return a response's reward as text, such as "reward 0.5", or "unscored" for None."""
    return "unscored" if reward is None else f"reward {reward:g}"


def format_metric(value: float, metric: str) -> str:
    """Return a metric's value as text: a percentage for accuracy, or else a decimal number."""
    if metric == "accuracy":
        return f"{value:.1%}"
    return f"{value:.3f}" if abs(value) >= 0.01 else f"{value:.3g}"


def one_line(content: str | list[Message]) -> str:
    """Shorten a text, or a chat's last message, to one line. More of the end is kept, as the answer is there."""
    text = content if isinstance(content, str) else "".join(str(last.get("content")) for last in content[-1:])
    text = " ".join(text.split())
    return text if len(text) <= 160 else f"{textwrap.shorten(text, 60, placeholder='')} … {text[-95:]}"


@contextmanager
def silenced_libraries() -> Iterator[None]:
    """Hide the log messages and progress bars of transformers, the hub and PyTorch, and restore them on exit."""
    from huggingface_hub import utils as hub
    from transformers import logging as transformers_logging

    with ExitStack() as restore:
        for name in ("transformers", "huggingface_hub", "torch"):
            logger = logging.getLogger(name)
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        # The switch of transformers also sets the hub's, so the hub's own state is restored last.
        restore.callback(hub.disable_progress_bars if hub.are_progress_bars_disabled() else hub.enable_progress_bars)
        if transformers_logging.is_progress_bar_enabled():
            restore.callback(transformers_logging.enable_progress_bar)
        transformers_logging.disable_progress_bar()
        restore.enter_context(warnings.catch_warnings())
        # PyTorch 2.11 warns of this as it compiles the output head. Its text begins with a line break.
        warnings.filterwarnings("ignore", r"\s*Online softmax is disabled")
        # This comes with each compiled kernel if there is no CUDA toolkit. It concerns only the last bit of `pow`.
        warnings.filterwarnings("ignore", r".*using Triton's bundled libdevice")
        yield
