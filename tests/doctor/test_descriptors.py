"""The doctor's estimate of how many requests a run has with vLLM at once."""

import resource

import pytest

from rlhf.doctor.parts import PartContext, Status
from rlhf.doctor.resource_checks import check_descriptors
from tests.support.scoring import recipe

HELD_OUT = {"data": {"train": "a.jsonl", "eval": "b.jsonl"}, "eval": {"samples_per_prompt": 2}}
DAPO = {"algorithm": {"name": "dapo", "dynamic_sampling_max_rounds": 3}}


@pytest.mark.parametrize(
    ("settings", "rollout", "requests"),
    [
        ({}, {}, 400),
        ({}, {"max_staleness": 2}, 3 * 400),
        (DAPO, {}, 3 * 400),
        (DAPO, {"max_staleness": 1}, 2 * 3 * 400),
        (HELD_OUT, {}, 512),
        (HELD_OUT, {"max_staleness": 1}, 400 + 512),
        (HELD_OUT, {"prompts_per_step": 8, "environment": {"tools": ["tools.py:add"]}}, 512 * 2),
        (HELD_OUT, {"environment": {"tools": ["tools.py:add"]}}, 400 * 4),
    ],
)
def test_rounds_and_held_out_sets_that_run_side_by_side_are_counted(settings, rollout, requests, tmp_path, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (600, 4096))
    rollout = {"engine": "vllm", "prompts_per_step": 400, "samples_per_prompt": 4} | rollout
    finding = check_descriptors(PartContext(recipe({"function": "own.py:f"}, rollout=rollout, **settings), tmp_path))
    assert finding.status == Status.WARNING
    assert f"lets 300 of its {requests:,} requests" in finding.text
