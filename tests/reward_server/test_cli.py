"""Flags, and loading a user's own verifier."""

import socket
import subprocess
import sys

import pyseccomp
import pytest


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--verifiers maths", "unknown verifier 'maths'; choose from math, code"),
        ("--verifiers math,math", "named twice"),
        ("--workers 0", "not a positive whole number"),
        ("--option code.mode=all", "'code' is not in --verifiers"),
        ("--option mode", "VERIFIER.KEY=VALUE"),
        ("--verifiers code --option code.mode=some", "--option code.mode: Input should be 'all' or 'pass_rate'"),
        ("--verifiers format --option format.pattern=(", "--option format.pattern"),
        ("--verifiers format --option format.tag=a", "its options: timeout, memory_mb, tags, pattern"),
        ("--verifiers judge", "--option judge.url: Field required"),
        ("--verifiers mine=absent.py:f", "cannot load the verifier 'absent.py:f'"),
        ("--verifiers mine=json:dumps", "a parameter `response`"),
        ("--fd 99", "cannot listen on --fd 99"),
    ],
)
def test_a_mistake_exits_with_one_line(refusal, flags, message):
    [line] = refusal(*flags.split()).splitlines()
    assert message in line


@pytest.mark.parametrize("depth", [65, 50_000])
def test_an_option_that_is_nested_too_deeply_exits_with_one_line(refusal, depth):
    [line] = refusal("--option", f"math.timeout={'[' * depth}{']' * depth}").splitlines()
    assert "--option math.timeout is nested more than 64 levels" in line


def test_a_port_in_use_is_named(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen on 127.0.0.1:{port}" in refusal("--port", str(port))


def test_code_refuses_to_start_without_a_sandbox(refusal):
    no_landlock = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    no_landlock.add_rule(pyseccomp.ERRNO(38), 444)  # ENOSYS from landlock_create_ruleset, as an old kernel answers
    [line] = refusal("--verifiers", "code", preexec_fn=no_landlock.load).splitlines()
    assert "no working sandbox" in line


@pytest.mark.parametrize(("token", "access"), [("s3cret", "need the token"), ("", "need no token")])
def test_the_start_is_logged_with_what_is_served_and_to_whom(serve, capfd, token, access):
    with serve("format,again=format", env={"REWARD_SERVER_TOKEN": token}) as server:
        [line] = capfd.readouterr().err.splitlines()
    assert f"serving format, again=format at {server.http.base_url}; requests {access}" in line
    assert "s3cret" not in line


@pytest.mark.integration
def test_own_verifiers_by_file_module_and_entry_point(serve, tmp_path):
    (tmp_path / "mine.py").write_text("def same(response, reference):\n    return response == reference\n")
    (record := tmp_path / "mine-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[reward_server.verifiers]\ninstalled = mine:same\n")
    with serve("odd,file=mine.py:same,module=mine:same,installed", options=["odd.bonus=0.5"], cwd=tmp_path) as server:
        items = {"response": "a", "reference": "a", "metadata": {"note": "hi"}}, {"response": "a", "metadata": None}
        for name in ("file", "module", "installed"):
            assert server.verdicts(name, *items) == [(1, "ok"), (0, "ok")]
        assert [(each["reward"], each["detail"]) for each in server.score("odd", *items)] == [(1.5, "hi"), (1.5, "")]


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("reward_server.protocol", {"fastapi", "sympy"}),
        ("reward_server.cli, reward_server.verifiers.math.verifier, reward_server.verifiers.judge", {"torch", "rlhf"}),
    ],
)
def test_imports_stay_light(modules, unwanted):
    command = [sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"]
    assert not unwanted & set(subprocess.check_output(command, text=True).split())
