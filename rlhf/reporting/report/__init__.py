"""One offline page that shows or compares runs. It reads their logs as plain JSON, so it needs no torch."""

from rlhf.reporting.report.page import write_report

__all__ = ["write_report"]
