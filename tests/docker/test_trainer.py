"""The trainer in a container without a GPU. Its image installs torch, which takes minutes the first time."""

import shutil

import pytest

from tests.docker.stack import docker, moving_tag
from tests.support.runs import read_rows, write_rows

pytestmark = [pytest.mark.docker, pytest.mark.slow]

IMAGE = "rlhf-test-trainer-cpu:cache"  # it is kept, as the next build's cache


def test_the_cpu_trainer_is_scored_by_the_services_and_exports_a_model(compose_project, tiny, tmp_path):
    data, runs = tmp_path / "data", tmp_path / "runs"
    shutil.copytree(tiny(), data / "model")
    runs.mkdir()
    no_comma = '{"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}'
    rows = [
        {"prompt": "w5 w6", "answer": "4", "data_source": "math"},
        {"prompt": "w7 w8", "answer": '{"asserts": ["assert f() == 1"]}', "data_source": "code"},
        {"prompt": "w9 w10", "answer": no_comma, "data_source": "instructions"},
    ]
    write_rows(data / "train.jsonl", rows)
    override = {"services": {"trainer-cpu": {"image": IMAGE}}}
    with compose_project(override, DATA=str(data), RUNS=str(runs), MODEL="data/model") as stack:
        with moving_tag(IMAGE):
            stack.compose("build", "trainer-cpu", timeout=3600)
        settings = ["data.train=data/train.jsonl", "train.steps=2", "rollout.prompts_per_step=3"]
        settings += ["rollout.samples_per_prompt=4", "rollout.max_new_tokens=6"]
        try:
            stack.compose("run", "--rm", "trainer-cpu", *settings, timeout=1200)
        finally:
            docker("run", "--rm", f"--volume={runs}:/runs", IMAGE, "chmod", "-R", "a+rwX", "/runs")  # they are root's
        # `instructions` is also asked once, before training, whether it knows the data's constraint.
        for service, count in {"math": 8, "code": 8, "instructions": 9}.items():
            counted = f'reward_items_total{{status="ok",verifier="{service}"}} {count}.0'
            assert counted in stack.metrics(stack.url(service))
    assert [row["step"] for row in read_rows(runs / "compose/metrics.jsonl")] == [1, 2]
    assert (runs / "compose/model/config.json").is_file()
