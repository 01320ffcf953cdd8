"""`rlhf report --watch`: rewrites the page whenever a run's logs change, until every run has finished.

A page at a file:// address may load scripts, but cannot fetch. So two scripts lie beside it meanwhile: a tiny one with
the data's version, which the page polls, and one with the data.
"""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from rlhf.config.stored import CONFIG
from rlhf.reporting.report.metric_log import file_stamp
from rlhf.reporting.report.page import RunReader, check_out, encode, is_run, page_data, render, require_run, write_out
from rlhf.runs import logs
from rlhf.runs.folder import RunFolder
from rlhf.runs.logs import JsonObject
from rlhf.runtime.interrupts import catching_signals, interruptibly

POLL_SECONDS = 2.0
REST_PER_WORK = 10  # a refresh is followed by this many times its CPU time, which bounds its share of a core


def watch_report(runs: Sequence[Path], out: Path, say: Callable[[str], None]) -> None:
    """Keep the report of `runs` at `out` current until all have finished, or a signal raises `Stopped`.

    Either way, `out` is left as an ordinary report. `say` prints a line for the user.
    """
    watcher = Watcher(runs, out, say)
    with catching_signals():
        try:
            while True:
                started = time.process_time()
                if not watcher.refresh():
                    break
                _sleep(max(POLL_SECONDS, REST_PER_WORK * (time.process_time() - started)))
        finally:
            watcher.close()
    say("Every run has finished.")


def _sleep(seconds: float) -> None:
    interruptibly(lambda: time.sleep(seconds))


class Watcher:
    """Writes the live page of some run folders, which need not exist yet."""

    def __init__(self, runs: Sequence[Path], out: Path, say: Callable[[str], None]) -> None:
        self._out, self._say = check_out(out), say
        self._folders = list(dict.fromkeys(run.expanduser().resolve() for run in runs))
        self._readers: dict[Path, RunReader] = {}
        self._stamps: object = None  # of the files, when the page was last written
        self._report: JsonObject | None = None
        self._scripts = {kind: self._out.with_name(f"{self._out.name}.{kind}.js") for kind in ("data", "version")}
        for folder in self._folders:
            if not _is_awaited(folder):
                require_run(folder)
        for folder in filter(_is_awaited, self._folders):
            say(f"Waiting for {folder} to start.")

    def refresh(self) -> bool:
        """Rewrite the page if a run's files have changed. Return whether any run is still to finish."""
        is_live = not all(map(_has_finished, self._folders))  # asked first, so that the last page misses nothing
        stamps = self._file_stamps()
        started = [folder for folder in self._folders if is_run(folder)]
        # A run refuses to start in a folder that holds other files, such as this page.
        would_block = any(self._out.resolve().is_relative_to(one) for one in self._folders if one not in started)
        if stamps == self._stamps or not started or would_block:
            return is_live
        self._readers = {folder: self._readers.get(folder) or RunReader(folder, self._folders) for folder in started}
        try:
            report = page_data(list(self._readers.values()))
        except Exception:
            if self._file_stamps() == stamps:
                raise
            self._readers = {}  # a resume cut the logs as they were being read
            return True
        is_first, self._report, self._stamps = self._report is None, report, stamps
        if is_live:
            self._publish(report)
            if is_first:
                self._say(f"Open {self._out.resolve().as_uri()}, which follows the training. Ctrl-C stops watching.")
        return is_live

    def close(self) -> None:
        """Leave the last page as an ordinary report, without the scripts beside it."""
        try:
            if self._report:
                write_out(self._out, render(self._report, encode(self._report)))
                self._say(f"Wrote {self._out}")
        finally:
            for script in self._scripts.values():
                with suppress(OSError):
                    script.unlink()

    def _publish(self, report: JsonObject) -> None:
        """Write the data, then its version, then the page, so that no file names one that is not there yet."""
        version = str(time.time_ns())
        data = encode(report | {"live": {"name": self._out.name, "version": version}})
        write_out(self._scripts["data"], f"receiveReport({json.dumps(data)});\n")
        write_out(self._scripts["version"], f"receiveVersion({json.dumps(version)});\n")
        write_out(self._out, render(report, data, is_live=True))

    def _file_stamps(self) -> object:
        """Return a value that changes whenever the page would. A step's rollouts are logged before its metrics."""
        names = (CONFIG, logs.METRICS, logs.CHANGES, logs.EVALUATIONS, logs.EVAL_FIGURES)
        paths = [folder / name for folder in self._folders for name in names]
        paths += [best for folder in self._folders for best in RunFolder(folder).best_folders()]
        return list(map(file_stamp, paths))


def _is_awaited(folder: Path) -> bool:
    """Return whether a run may yet start in `folder`: it is missing, empty, or claimed by a run that is loading."""
    if not folder.exists():
        return "*" not in str(folder)  # that is a pattern for which the shell found no folder
    if not folder.is_dir() or is_run(folder):
        return False
    return RunFolder(folder).is_marked() or all(path.name.startswith(".") for path in folder.iterdir())


def _has_finished(folder: Path) -> bool:
    """Return whether a run has exported its model since it last started, or `rlhf eval` has written its figures.

    The folder's lock would tell more, but a run that starts while it is being tested would be refused.
    """
    exported, *written = (
        file_stamp(path) for path in (RunFolder(folder).model, folder / CONFIG, folder / logs.METRICS)
    )
    if not any(written):
        return (folder / logs.EVAL_FIGURES).exists()
    return exported is not None and all(stamp.modified <= exported.modified for stamp in written if stamp)
