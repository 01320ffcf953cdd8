from tests.support.browser import browser, make_run, open_report, report_of

__all__ = ["browser", "make_run", "open_report", "report_of"]
