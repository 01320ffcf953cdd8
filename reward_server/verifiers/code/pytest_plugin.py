"""Runs pytest and unittest files in the test process, from a loaded module, so that no file holds the tests."""

import inspect
import os
import tempfile
import unittest
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
from _pytest.compat import legacy_path

from reward_server.verifiers.code.proxies import Proxy
from reward_server.verifiers.code.records import Reporter

# Nothing is read from the working folder, which the program shares.
_FLAGS = ["-c", os.devnull, "--noconftest", "--disable-plugin-autoload", "--assert=plain", "--capture=sys", "--tb=no"]
_UNUSED = ("cacheprovider", "faulthandler", "tmpdir", "legacypath", "junitxml", "pastebin", "doctest", "stepwise")
_FLAGS += [f"-pno:{plugin}" for plugin in (*_UNUSED, "unraisableexception", "threadexception", "warnings")]


def run_with_pytest(module: ModuleType, targets: list[str], reporter: Reporter) -> None:
    """Have pytest run the tests in `module`, and send each result to `reporter`.

    `targets` are the names that the program defines. They are hidden from pytest, so that none is collected as a test.
    """
    # pytest probes all that a module holds, which would start the program, and a function may be named like a test.
    tests_only = ModuleType(module.__name__)
    vars(tests_only).update(
        (name, value) for name, value in vars(module).items() if name not in targets and not isinstance(value, Proxy)
    )
    plugin = _Plugin(tests_only, reporter)
    pytest.main(["-qq", "--no-header", "--no-summary", *_FLAGS], [plugin])
    if plugin.unfinished or not plugin.passed:
        reporter.fail("not every test ran" if plugin.unfinished else "no test passed")


def _plugin_need(item: Any) -> str | None:
    """Return why a test needs a pytest plugin, such as a missing fixture, or None if it needs none.

    This is checked before the program runs, so that it counts as bad data and not as a wrong answer.
    """
    if any(item.iter_markers("skip")) or not hasattr(item, "_fixtureinfo"):
        return None
    if inspect.iscoroutinefunction(item.obj) and not issubclass(item.cls or object, unittest.TestCase):
        return "its being async"
    lacking = set(item.fixturenames) - item._fixtureinfo.name2fixturedefs.keys() - {"request"}
    return f"the fixture {min(lacking)}" if lacking else None


class _Module(pytest.Module):
    """A pytest collector for a module that is already loaded."""

    def _getobj(self) -> ModuleType:
        return self.config.stash[_MODULE]


_MODULE = pytest.StashKey[ModuleType]()


class _Plugin:
    """A pytest plugin that collects the tests from a loaded module, and sends their results to `reporter`."""

    def __init__(self, module: ModuleType, reporter: Reporter) -> None:
        self._module, self._reporter = module, reporter
        self._marks_are_trusted = not reporter.program_ran  # else the program may have chosen what is skipped
        self._outcomes: set[str] = set()  # of the present test's phases and subtests
        self.unfinished = self.passed = 0

    @pytest.fixture
    def tmp_path(self) -> Path:
        """Return a new temporary folder. pytest's own fixture makes links, and its name shows the test's parameters."""
        return Path(tempfile.mkdtemp())

    @pytest.fixture
    def tmpdir(self, tmp_path: Path) -> Any:
        return legacy_path(tmp_path)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        session.config.stash[_MODULE] = self._module
        session.items = list(session.genitems(_Module.from_parent(session, path=Path(os.devnull), nodeid="tests")))
        self.unfinished = session.testscollected = len(session.items)
        for item in session.items:
            self._reporter.report("collected")
            if lack := _plugin_need(item):
                self._reporter.fail(f"{item.name} needs a pytest plugin, for {lack}, and none is loaded")
        return True

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            cause = str(report.longrepr).strip().rpartition("\n")[2]
            self._reporter.fail(f"the tests cannot be collected: {cause}")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Any:
        report = yield
        if report.skipped and self._is_excused(item):
            self._outcomes.add("excused")
        elif not report.passed and "failed" not in self._outcomes:
            self._outcomes.add("failed")
            cause = call.excinfo.exconly() if call.excinfo else str(report.longrepr)
            self._reporter.fail(f"{item.name}: {cause}")
        return report

    def _is_excused(self, item: Any) -> bool:
        """Return True if a skipped test does not count, as its author turned it off. Other skips are failures."""
        flags = ("__unittest_skip__", "__unittest_expecting_failure__")
        is_marked = any(mark.name in ("skip", "xfail") for mark in item.iter_markers())
        is_marked |= any(getattr(holder, flag, False) for holder in (item.obj, item.cls) for flag in flags)
        is_marked |= any(all(mark.args[:1]) for mark in item.iter_markers("skipif"))
        return not self._reporter.program_ran or (is_marked and self._marks_are_trusted)

    def pytest_runtest_logfinish(self) -> None:
        self.unfinished -= 1
        if not self._outcomes:
            self.passed += 1
            self._reporter.report("passed")
        elif self._outcomes == {"excused"}:
            self._reporter.report("excused")
        self._outcomes.clear()
