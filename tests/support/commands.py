"""Runs the installed `rlhf` command in this process, which saves a test the seconds that importing PyTorch takes."""

import contextlib
import io
from importlib.metadata import entry_points


def run_command(*arguments):
    """Returns the exit status, and all that the command printed or logged."""
    (entry,) = entry_points(group="console_scripts", name="rlhf")
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            status = entry.load()(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
    return status, output.getvalue()
