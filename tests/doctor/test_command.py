"""`rlhf doctor` as a process: it passes on a sound machine, and names the part in which a fault is planted."""

import json
import os
import re
import resource
import signal
import sys
import time

import psutil
import pytest

from rlhf.doctor.parts import PARTS
from rlhf.doctor.tiny_runs import tiny_config, write_model
from tests.support.runs import command, finish, launcher, start

pytestmark = pytest.mark.integration

slow, vllm = pytest.mark.slow, pytest.mark.vllm
ON_VLLM = ["rollout.engine=vllm", f"rollout.vllm.program={os.environ.get('RLHF_VLLM', 'vllm')}"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), tiny_config("mistral", sliding_window=4096))


@pytest.fixture
def recipe(model, tmp_path):
    return ["quickstart", f"model.name={model}", f"output_dir={tmp_path / 'run'}"]


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


@pytest.fixture
def begin(scratch):
    def begin(faults, parts, *arguments, ranks=1, **options):
        words = ["tests.doctor.planted", faults, parts, *arguments]
        program = launcher(ranks, *words) if ranks > 1 else [sys.executable, "-m", *words]
        return start(program, env={"TMPDIR": str(scratch)}, **options)

    return begin


@pytest.fixture
def doctor(begin):
    return lambda *arguments, **options: Report(*finish(begin(*arguments, **options)))


class Report:
    def __init__(self, status, output):
        self.status, self.output = status, output
        found = re.findall(r"^(ok|warning|skipped|FAILED) +(\S+) +[\d.]+ s  (.*(?:\n {30}.*)*)", output, re.MULTILINE)
        self.labels = {name: label for label, name, _ in found}
        self.texts = {name: text for _, name, text in found}

    def assert_fails(self, causes):
        """Exactly these parts, each for its cause, and with advice."""
        assert self.status == 1, self.output
        assert [name for name, label in self.labels.items() if label == "FAILED"] == list(causes), self.output
        assert f"Failed: {', '.join(causes)}." in self.output
        for name, cause in causes.items():
            assert re.search(cause, self.texts[name]), self.output
            assert "\n" in self.texts[name] or "output_dir" in self.texts[name], self.output


def test_a_sound_machine_passes_on_two_ranks(recipe, scratch, tmp_path):
    arguments = command("doctor", "--gpus", 2, *recipe, "train.sequence_parallel=2", "model.lora.rank=4")
    report = Report(*finish(start(arguments, env={"TMPDIR": str(scratch)})))
    assert (report.status, report.labels) == (0, {part.name: "ok" for part in PARTS}), report.output
    assert re.search(r"all-reduce [\d.]+, .* all-to-all [\d.]+", report.texts["collectives"])
    assert re.search(r"Ulysses over 2 ranks: float32 \S+, bfloat16 \S+", report.texts["update-sp"])
    assert "mistral" in report.texts["family"]
    assert not list(scratch.glob("*rlhf-doctor*")) and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("fault", "parts", "ranks", "cause"),
    [
        ("old_transformers", "versions", 1, "transformers is too old"),
        pytest.param("other_library_on_one_rank", "devices", 2, "peft is .* and 99.0 on rank 1", marks=slow),
        pytest.param("corrupt_all_to_all", "collectives", 2, "on rank 1, wrong values .* all-to-all", marks=slow),
        pytest.param("wide_window", "attention", 1, "a window of 24", marks=slow),
        pytest.param("no_entropy_gradient", "head", 1, "gradient", marks=slow),
        ("one_wrong_gradient", "update-dp", 1, "float32: the update of model.layers.1.self_attn.k_norm.weight"),
        pytest.param("wrong_scale_across_ranks", "update-dp,update-sp", 2, "float32: the update of", marks=slow),
        pytest.param("failure_beside_a_stuck_rank", "update-dp", 2, "ZeroDivisionError: planted", marks=slow),
        pytest.param("killed_in_a_job", "update-dp", 2, "on rank 1, .*SIGKILL", marks=slow),
        pytest.param("forgotten_moment", "checkpoint", 1, "next update", marks=slow),
        ("no_confinement", "sandbox", 1, "read a file.*write.*connection.*start a process.*memory"),
        pytest.param("wide_window", "update-dp,family", 1, "the update of", marks=slow),
        pytest.param("stale_weights", "weight-sync", 1, "the sampler's mean logprob", marks=slow),
    ],
)
def test_a_planted_fault_fails_its_part(doctor, recipe, fault, parts, ranks, cause):
    doctor(fault, parts, *recipe, ranks=ranks).assert_fails({parts.split(",")[-1]: cause})


@slow
@vllm
@pytest.mark.parametrize("fault", ["", "stale_weights"])
def test_weight_sync_to_a_real_server(doctor, recipe, scratch, fault):
    report = doctor(fault, "weight-sync", *recipe, *ON_VLLM, "rollout.vllm.args=[--max-model-len=1000000]")
    if fault:
        report.assert_fails({"weight-sync": "the sampler's mean logprob"})
        assert list(scratch.glob(".rlhf-doctor-*/weight-sync/run/vllm/*.log"))
    else:
        assert (report.status, report.labels) == (0, {"weight-sync": "ok"}), report.output


def test_a_recipe_that_asks_too_much_fails(doctor, recipe, tmp_path):
    huge = write_model(tmp_path / "huge", tiny_config("llama"))
    config = json.loads((huge / "config.json").read_text())
    (huge / "config.json").write_text(json.dumps(config | {"intermediate_size": 10**13}))
    crowded = [f"model.name={huge}", "rollout.engine=vllm", "rollout.prompts_per_step=512", "rollout.max_staleness=1"]

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 2048))

    crowded.append("rewards=[{verifier: math, concurrency: 512}]")
    report = doctor("", "disk,descriptors", *recipe, *crowded, preexec_fn=limit)
    report.assert_fails({"disk": "free, and this run needs", "descriptors": "limit is 1,024\n.*ulimit -n 2048"})


@slow
def test_a_recipes_mistakes_are_named(doctor, recipe, tmp_path):
    (tmp_path / "run").touch()
    report = doctor("", "family,disk", *recipe, f"model.name={tmp_path / 'absent'}")
    assert (report.status, report.labels) == (1, {"family": "FAILED", "disk": "FAILED"}), report.output
    assert "is not a model folder" in report.texts["family"] and "Not a directory" in report.texts["disk"]


def test_what_is_only_absent_is_a_warning(doctor, recipe):
    absent = ["model.name=nobody/nothing", "rollout.engine=vllm", "rollout.vllm.program=no-such-vllm"]
    parts = ["update-sp", "sandbox", "family", "weight-sync", "disk"]
    report = doctor("no_landlock", ",".join(parts), *recipe, *absent)
    assert (report.status, report.labels) == (0, dict.fromkeys(parts, "warning")), report.output
    assert "vLLM is not installed" in report.texts["weight-sync"]
    assert "hf download nobody/nothing" in report.texts["family"]


@pytest.mark.parametrize(
    ("key", "label"),
    [
        ("rewards=[{verifier: code}]", "FAILED"),
        ("rollout.environment.tools=['rlhf.tools:python']", "FAILED"),
        ("rewards=[{verifier: code, url: 'http://127.0.0.1:1'}]", "warning"),
    ],
)
def test_no_sandbox_fails_only_a_recipe_that_needs_it(doctor, recipe, key, label):
    report = doctor("no_landlock", "sandbox", *recipe, key)
    assert (report.status, report.labels) == (int(label == "FAILED"), {"sandbox": label}), report.output


@slow
def test_compiled_layers_that_give_way_are_a_warning(doctor, recipe):
    report = doctor("no_compiler", "family", *recipe, "train.compile=true")
    assert (report.status, report.labels) == (0, {"family": "warning"}), report.output
    assert "does not build" in report.texts["family"]


def test_without_devices_the_other_parts_still_report(doctor):
    report = doctor("no_process_group", "versions,devices,attention,sandbox")
    report.assert_fails({"devices": "ModuleNotFoundError.*deepspeed"})
    assert report.labels == {"versions": "ok", "devices": "FAILED", "attention": "skipped", "sandbox": "ok"}


@pytest.mark.parametrize(("part", "ranks"), [("head", 1), pytest.param("checkpoint", 2, marks=slow)])
def test_a_lack_of_memory_is_blamed_on_another_process(doctor, part, ranks):
    report = doctor("no_memory", part, ranks=ranks)
    report.assert_fails({part: "CUDA out of memory.*\n +.*another process probably holds the memory"})
    assert not re.search(r"train\.|TMPDIR|pinned\.txt", report.texts[part]), report.output


def test_a_part_that_hangs_is_ended(doctor, recipe):
    report = doctor("hang", "sandbox:2,descriptors", *recipe)
    report.assert_fails({"sandbox": "did not end within 2 s"})
    assert report.labels["descriptors"] == "ok"


@slow
def test_one_ranks_accidents_hang_no_other_and_hide_no_line(doctor):
    report = doctor("accidents", "collectives,attention,update-dp,sandbox", ranks=2)
    raised = "ZeroDivisionError: planted"
    report.assert_fails(
        {"collectives": f"on rank 1, {raised}", "attention": "on rank 1, .*SIGKILL", "update-dp": raised}
    )
    assert report.labels["sandbox"] == "ok" and "\x1b" not in report.output


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_the_doctor(begin, scratch, number):
    process = begin("hang", "versions,sandbox")
    assert process.stdout.readline().startswith("ok")
    time.sleep(1)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    status, _ = finish(process)
    deadline = time.monotonic() + 30
    while any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert children
    if number == signal.SIGTERM:
        assert status == 143 and not list(scratch.glob("*rlhf-doctor*"))
