"""What a person sees while a run goes on."""

import logging
import os
import sys
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from rich.console import Console as Terminal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from reward_server.secrets import redact
from rlhf.evaluation.figures import MODES, why_no_headline
from rlhf.evaluation.headline import interval_of, on_one_floor, written
from rlhf.runtime.text import printable
from rlhf.types import Message, Sample, by_group

_COLUMNS = (
    ("reward/mean", "reward {:.3f}"), ("loss", "loss {:+.4f}"), ("value_loss", "value {:.4f}"),
    ("grad_norm", "grad {:.3g}"), ("kl", "kl {:.3g}"), ("entropy", "entropy {:.2f}"),
    ("response_len/mean", "length {:.1f}"), ("time/step", "{:.1f} s"),
)  # fmt: skip
_FIGURES = (
    ("loss", "loss {:.4f}"), ("token_accuracy", "token accuracy {:.1%}"), ("accuracy", "accuracy {:.1%}"),
    ("margin", "margin {:.3f}"),
)  # fmt: skip
_OFFLINE_COLUMNS = (("epoch", "epoch {:.2f}"), *_FIGURES, ("grad_norm", "grad {:.3g}"), ("time/step", "{:.1f} s"))
SAMPLE_PRINTS = 4  # a run


class _Output:
    """A stream that goes quiet once its terminal or pipe has closed, so that the run can still save its steps."""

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
    """Silent on every rank but the first."""

    def __init__(self) -> None:
        output: Any = _Output(sys.stdout)
        self._terminal = Terminal(
            file=output, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._bar = Progress(
            BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "elapsed,", TimeRemainingColumn(), "left",
            console=self._terminal, transient=True, disable=not (self._terminal.is_terminal),
            refresh_per_second=1, speed_estimate_period=3600,
        )  # fmt: skip
        self._seconds: list[float] = []

    def say(self, text: str, style: str | None = None) -> None:
        self._terminal.print(printable(redact(text)), style=style)

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}", "yellow")

    @contextmanager
    def progress(self, done: int, steps: int) -> Iterator[None]:
        self._task = self._bar.add_task("", total=steps, completed=done)
        self._bar.start()
        try:
            yield
        finally:
            self._bar.live.stop()

    def step(self, step: int, steps: int, row: dict[str, float]) -> None:
        self._seconds = [*self._seconds[-19:], row["time/step"]]
        cells = [
            f"step {step:>{len(str(steps))}}/{steps}",
            *(form.format(row[key]) for key, form in (_OFFLINE_COLUMNS if "epoch" in row else _COLUMNS) if key in row),
        ]
        if self._bar.disable and step < steps:  # a log file has no bar to show it
            minutes, seconds = divmod(round(sum(self._seconds) / len(self._seconds) * (steps - step)), 60)
            cells.append(f"{minutes}:{seconds:02} left")
        self.say("  ".join(cells))
        self._bar.update(self._task, completed=step, total=steps)

    def sometimes_show(self, step: int, steps: int, samples: Sequence[Sample]) -> None:
        if (step - 1) % max(5, steps // SAMPLE_PRINTS) == 0 and samples[0].prompt.content:
            self._show_group(by_group(samples)[0])

    def evaluation(self, title: str, results: dict[str, dict[str, Any]], metric: str = "accuracy") -> None:
        for name, result in results.items():
            if "rows" in result:
                figures = [form.format(result[key]) for key, form in _FIGURES if key in result]
            else:
                figures = [f"{mode} {_headline(result[mode], metric)}" for mode in MODES if mode in result]
            self.say(f"{title}, {name} ({_size(result)}): {', '.join(figures)}", "cyan")
            if reason := result.get("no_headline"):
                self.warn(f"This evaluation has no headline, and cannot be the best: in {name}, {reason}.")

    def before_and_after(
        self, before: dict[str, dict[str, Any]], after: dict[str, dict[str, Any]], metric: str = "accuracy"
    ) -> None:
        for name in (name for name in after if name in before):
            if reason := why_no_headline(after[name]) or why_no_headline(before[name]):
                when = "end" if why_no_headline(after[name]) else "start"
                self.say(f"The start and the end are not compared on {name}: at the {when}, {reason}.")
                continue
            if "loss" in before[name] and "loss" in after[name]:
                self.say(
                    f"Held-out loss ({name}): {before[name]['loss']:.4f} before, {after[name]['loss']:.4f} after",
                    "bold",
                )
            for mode in MODES:
                first, last = on_one_floor([results[name].get(mode, {}) for results in (before, after)], metric)
                if first is not None and last is not None:
                    change = f"{written(first, metric)} before, {written(last, metric)} after"
                    self.say(f"Held-out {mode} {metric} ({name}): {change}", "bold")

    def _show_group(self, group: list[Sample]) -> None:
        self.say(f"    prompt: {gist(group[0].prompt.content)}", "dim")
        ranked = sorted(group, key=lambda sample: sample.reward or 0.0)
        for sample in dict.fromkeys((ranked[-1], ranked[0])):
            reward = "unscored" if sample.reward is None else f"reward {sample.reward:g}"
            self.say(f"    {reward}{', cut off' * sample.truncated}: {gist(sample.response)}", "dim")


def silence_libraries() -> None:
    import huggingface_hub
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    huggingface_hub.utils.logging.set_verbosity_error()
    logging.getLogger("torch").setLevel(logging.ERROR)
    # PyTorch 2.11 says so as it compiles the output head. Its text begins with a line break.
    warnings.filterwarnings("ignore", r"\s*Online softmax is disabled")
    # Without a CUDA toolkit, for every kernel that keeps eager roundings. It concerns only the last bit of `pow`.
    warnings.filterwarnings("ignore", r".*using Triton's bundled libdevice")


def _size(result: dict[str, Any]) -> str:
    unit = "rows" if "rows" in result else "prompts"
    if dropped := result[f"dropped_{unit}"]:
        return f"{result[unit] + dropped} {unit}, {dropped} dropped and counted as wrong"
    return f"{result[unit]} {unit}"


def _headline(figures: dict[str, Any], metric: str) -> str:
    causes = {"failed": figures["failed"], "met an outage": figures["outages"]}
    counts = [f"{count} of {figures['samples']} responses {cause}" for cause, count in causes.items() if count]
    if metric not in figures:
        return f"unscored ({', '.join(counts)})" if counts else "unscored"
    text, interval = written(figures[metric], metric), interval_of(figures, metric)
    if metric != "accuracy":
        text = f"{metric} {text}"
    if interval:
        low, high = (f"{end:.0%}" if metric == "accuracy" else written(end, metric) for end in interval)
        text += f" [{low}, {high}]"
    text += "".join(f", {key} {value:.1%}" for key, value in figures.items() if key.startswith("maj@"))
    return f"{text} ({', '.join(counts)}; unscored, and counted as wrong)" if counts else text


def gist(content: str | list[Message]) -> str:
    """One short line of a text, or of a chat's last message. The end matters most: that is where the answer is."""
    text = content if isinstance(content, str) else "".join(str(last.get("content")) for last in content[-1:])
    text = " ".join(text.split())
    return text if len(text) <= 160 else f"{textwrap.shorten(text, 60, placeholder='')} … {text[-95:]}"
