"""Comparing outputs and results with expected values."""

import pytest

from reward_server.verifiers.code.compare import close, same_output


@pytest.mark.parametrize(
    ("output", "expected", "is_same"),
    [
        ("0.6666667 x", "0.666666667 x", True),
        ("2", "2.000000", True),
        ("[1e-9, 3]", "[0.0, 3]", True),
        ("1000000.5", "1000000.0", True),
        ("0.667", "0.666666667", False),
        ("2000000001", "2000000000", False),
        ("2.0", "2", False),
        ("nan", "0.5", False),
        ("0.5 0.5", "0.5", False),
        ("0.5\n1", "0.5 1", False),
        ("100000", "1e5", False),
    ],
)
def test_outputs_within_the_tolerance(output, expected, is_same):
    assert same_output(output, expected, 1e-6) is is_same


def test_no_tolerance_compares_text_and_integers_stay_exact():
    assert not same_output("0.50", "0.5", 0)
    assert close({"a": [0.1 + 0.2, 1]}, {"a": [0.3, 1]}, 1e-6)
    assert not any(
        close(result, wanted, 1e-6) for result, wanted in [(1e9 + 1, 10**9), (10**400, 1.0), (True, 1.0000001)]
    )
