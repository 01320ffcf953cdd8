import ast
import dataclasses

import pytest

import rlhf
from rlhf.config.registry import ALGORITHMS
from tests.support.oracle import PAPERS
from tests.support.runs import ROOT


def test_no_code_outside_the_registry_spells_or_tests_an_algorithms_name():
    names = set(PAPERS) - {"sapo", "cispo", "m2po"}  # these three are also keys of objectives
    offences = []
    for path in (ROOT / "rlhf").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if path.name != "registry.py" else ():
            if isinstance(node, ast.Constant) and node.value in names and path.name != "algorithm.py":
                offences.append((path.name, node.value))
            tested = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
            tested += [node.subject] if isinstance(node, ast.Match) else []
            tested += [node.value] if isinstance(node, ast.Attribute) else []
            if any(ast.unparse(part).endswith(("algorithm.name", "spec.name", "config.name")) for part in tested):
                offences.append((path.name, ast.unparse(node).splitlines()[0]))
    assert [code for _, code in offences] == ["config.name == 'sgd'"], offences  # that one is the optimizer's


@pytest.mark.parametrize(
    "fields",
    [{"norm_std": "global"}, {"objective": "ppo"}, {"estimator": "gae"}, {"estimator": "distill"},
     {"locked": ("kl_coef",)}, {"allows_reward_kl": True}],
)  # fmt: skip
def test_a_spec_is_checked_when_it_is_made(fields):
    with pytest.raises(ValueError, match="mine"):
        rlhf.AlgorithmSpec(name="mine", **fields)


def test_a_shipped_algorithm_cannot_be_changed_or_replaced():
    with pytest.raises(dataclasses.FrozenInstanceError):
        ALGORITHMS["dr_grpo"].norm_std = "group"
    with pytest.raises(ValueError, match="already registered"):
        rlhf.register_algorithm(rlhf.AlgorithmSpec(name="dr_grpo"))
