"""`rlhf check --memory`, on the shapes of published models."""

import re
import shlex

import pytest
import yaml

import rlhf
from rlhf.cli import main
from rlhf.memory.job import Job, local_cache_bytes
from tests.support.published_shapes import published_config

GIB = 2**30
SMOL, SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3-0.6B", "Qwen/Qwen2.5-7B-Instruct"
LARGE = "Qwen/Qwen3-32B"
H100 = "--gpu-memory 79"


class Report:
    def __init__(self, status, output):
        self.status, self.recipe = status, yaml.safe_load(output)
        self.text = "\n".join(re.findall(r"^# (.*)", output[output.index("# An estimate") :], re.MULTILINE))
        tables = re.findall(r"^(?:During )?(.*):\n((?:  .* GiB\n)+)", self.text.split("It would fit")[0], re.MULTILINE)
        self.tables = {
            heading.split()[0]: {name: float(size) for name, size in re.findall(r"  (.*?) +([\d.]+) GiB", rows)}
            for heading, rows in tables
        }
        self.remedies = re.findall(r"^  (.*)  # the host", self.text, re.MULTILINE)


@pytest.fixture
def check(tmp_path, capsys):
    def run(recipe, arguments="", model=None):
        published_config(model or rlhf.load_recipe(recipe).model.name).save_pretrained(tmp_path)
        status = main(["check", recipe, f"model.name={tmp_path}", "--memory", *shlex.split(arguments)])
        return Report(status, capsys.readouterr().out)

    return run


def test_the_output_stays_a_recipe_and_each_table_adds_up(check):
    report = check("cluster/gpt-oss-20b", "--gpus 8")
    assert report.status == 0 and report.recipe["train"]["steps"] == 400
    assert list(report.tables) == ["training", "weight", "generation", "Host"] and "each of 8 GPUs" in report.text
    for *parts, total in (table.values() for table in report.tables.values()):
        assert total == pytest.approx(sum(parts), abs=0.05 * len(parts))


def test_there_is_no_verdict_without_the_gpus_size(check):
    report = check("cluster/32b-4node")
    assert report.status == 0 and report.tables["training"]["total"] > 80 and "not fit" not in report.text


@pytest.mark.parametrize(
    ("model", "keys", "measured"), [(SMALL, "", 28.8), ("Qwen/Qwen3-4B", "model.lora.rank=16", 55.3)]
)
def test_the_estimate_is_close_to_the_peak_on_an_h100(check, model, keys, measured):
    report = check("quickstart", f"{H100} train.micro_batch_tokens=16384 train.zero_stage=3 {keys}", model)
    parts = report.tables["training"]
    allocated = parts["total"] - parts["CUDA and NCCL"] - sum(parts[name] for name in parts if "vLLM" in name)
    assert "recomputes 0 of" in report.text and measured <= allocated <= 1.1 * measured


@pytest.mark.parametrize(
    ("recipe", "arguments", "training", "sync_beside_optimizer"),
    [
        ("1.5b-1gpu", "train.micro_batch_tokens=16384 rollout.vllm.args=[--gpu-memory-utilization=0.8]", 45, 40),
        ("7b-8gpu", "--gpus 4 train.micro_batch_tokens=16384", 57, None),
        ("32b-4node", "--gpus 24", 52, None),
        ("qwen3-30b-a3b", "--gpus 16", 60, 78),
        ("gpt-oss-20b", "--gpus 8", 78, 84),
    ],
)
def test_the_estimate_is_within_a_fifth_of_an_independent_one(
    check, recipe, arguments, training, sync_beside_optimizer
):
    """The figures are GB. Those for a sync were worked out with the optimizer and the gradients still on the GPU."""
    tables = check(f"cluster/{recipe}", f"{H100} {arguments} train.activation_checkpointing=true").tables
    assert tables["training"]["total"] * GIB / 1e9 == pytest.approx(training, rel=0.2)
    if sync_beside_optimizer:
        total = tables["weight"]["total"] + tables["training"]["optimizer"] + tables["training"]["gradients"]
        assert total * GIB / 1e9 == pytest.approx(sync_beside_optimizer, rel=0.2)


@pytest.mark.parametrize("engine", ["auto", "local"])
def test_the_quick_start_fits_a_card_of_8_gb_with_memory_to_spare(check, engine):
    report = check("quickstart", f"--gpu-memory 7.6 rollout.engine={engine}", SMOL)
    assert report.status == 0 and float(re.search(r"with ([\d.]+) GiB to spare", report.text)[1]) > 1


@pytest.mark.integration
@pytest.mark.parametrize(
    ("recipe", "model", "arguments", "moment", "remedy"),
    [
        ("cluster/qwen3-30b-a3b", None, f"--gpus 8 {H100}", "training", "train.offload=optimizer"),
        ("cluster/qwen3-30b-a3b", None, f"--gpus 8 {H100}", "training", "--gpus 8 --nodes 2"),
        ("cluster/7b-8gpu", None, f"--gpus 4 {H100} train.zero_stage=1", "training", "train.zero_stage=2"),
        ("cluster/32b-4node", None, f"--gpus 32 {H100} rollout.vllm.tensor_parallel=1", "generation", "parallel=2"),
        ("quickstart", SMALL, f"{H100} 'rollout.vllm.args=[--gpu_memory_utilization, \"1\"]'", "generation", "args=[]"),
        ("quickstart", SMALL, "--gpu-memory 24 rollout.vllm.args=[--max-model-len=256K]", "generation", "args=[]"),
        ("quickstart", MEDIUM, "--gpu-memory 32 model.lora.rank=8 rollout.weight_sync=stream", "weight sync", "=auto"),
        ("quickstart", LARGE, "--gpus 32 --gpu-memory 48 rollout.engine=local", "generation", "rollout.engine=vllm"),
        ("quickstart", LARGE, "--gpu-memory 24", "training", "tensor_parallel=4"),
    ],
)
def test_a_job_that_does_not_fit_gets_remedies_that_do(check, recipe, model, arguments, moment, remedy):
    report = check(recipe, arguments, model)
    assert report.status == 1 and f"It does not fit: {moment} is short of" in report.text
    assert any(remedy in line for line in report.remedies), report.remedies
    for line in report.remedies:
        assert check(recipe, f"{arguments} {line}", model).status == 0, line


def test_a_hopeless_job_is_told_so(check):
    report = check("quickstart", "--gpu-memory 1", SMOL)
    assert (report.status, report.remedies) == (1, []) and "smaller model" in report.text


def test_weights_go_through_a_folder_where_a_stream_does_not_fit(check):
    report = check("quickstart", "--gpu-memory 32 model.lora.rank=8", MEDIUM)
    assert report.status == 0 and "through a folder" in report.text
    assert "the policy's weights" not in report.tables["weight"]


def test_vllms_cache_is_counted_in_bytes_of_keys_and_values(check):
    """Qwen2.5-7B has 28 layers and 4 key heads of 128, so eight workers hold each head twice."""
    for workers, heads in ((1, 4), (2, 2), (8, 1)):
        report = check(
            "quickstart", f"--gpus 8 {H100} rollout.max_new_tokens=8192 rollout.vllm.tensor_parallel={workers}", MEDIUM
        )
        sequences = int(re.search(r"room for (\d+) sequences of 8,192", report.text)[1])
        cache = report.tables["generation"]["vLLM's cache"] * GIB
        assert sequences == pytest.approx(cache / (8192 * 28 * 2 * heads * 128 * 2), abs=1.5)


def test_the_host_holds_what_is_offloaded_and_changes_no_verdict(check):
    """gpt-oss-20b has 20.9B parameters. A shared GPU offloads 2 + 12 bytes of each, and train.offload 4 more.

    Without the optimizer the 2 bytes of weights can stay, unless vLLM is told to take their memory.
    """
    optimizer, large_cache = "train.offload=optimizer", "rollout.vllm.args=[--gpu-memory-utilization=0.85]"
    cases = {"": 14, optimizer: 16, f"{optimizer} {large_cache}": 18, "train.offload=all": 18}
    for keys, bytes_a_weight in cases.items():
        report = check("cluster/gpt-oss-20b", f"--gpus 8 {H100} {keys}")
        assert report.status == 0
        assert report.tables["Host"]["the trainer's offloaded state"] * GIB == pytest.approx(
            20.9e9 * bytes_a_weight, rel=0.01
        )


def test_long_prompts_and_an_environments_replies_make_the_pass_longer(check):
    keys = "rollout.max_new_tokens=30000 data.max_prompt_tokens=4000"
    assert "A pass of 34,000 tokens" in check("quickstart", keys, SMALL).text
    environment = "'rollout.environment={openenv: \"http://127.0.0.1:1\", max_turns: 3, max_reply_tokens: 500}'"
    assert "A pass of 35,000 tokens" in check("quickstart", f"{keys} {environment}", SMALL).text


def test_a_reward_model_on_the_trainers_gpu_counts_in_every_moment(check, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reward")
    published_config(MEDIUM).save_pretrained(folder)
    arguments = f"--gpu-memory 24 'rewards=[{{verifier: reward_model, options: {{model: {folder}}}}}]'"
    report = check("quickstart", arguments, SMALL)
    assert all(report.tables[moment]["reward models"] > 13 for moment in ("training", "weight", "generation"))
    assert report.status == 1 and "rewards.0.options.device=cpu" in report.remedies


def test_an_evaluation_gives_the_local_engine_the_memory_that_an_optimizer_would_take(tmp_path):
    published_config(MEDIUM).save_pretrained(tmp_path)
    recipe = rlhf.load_recipe("quickstart", [f"model.name={tmp_path}", "rollout.engine=local"])
    job = Job.of(recipe, 1, 1, 79 * GIB)
    training, evaluating = (local_cache_bytes(job, recipe, 64, trains) for trains in (True, False))
    assert training < 0 < 45 * GIB < evaluating


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            (f"--memory --gpu-memory={size}", "in GiB, from 1")
            for size in ("0", "-8", "nan", "inf", "80GB", "81559", "")
        ),
        ("--gpu-memory 80", "--gpu-memory goes with --memory"),
        ("--memory --nodes 2", "--nodes goes with --gpus"),
        ("--memory --gpus 0", "at least 1"),
    ],
)
def test_a_bad_flag_is_explained(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "quickstart", *arguments.split()])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--gpus 3 train.sequence_parallel=2", "not a multiple of train.sequence_parallel=2"),
        ("--gpus 1 rollout.vllm.tensor_parallel=2", "too few for rollout.vllm.tensor_parallel=2"),
        ("rollout.vllm.args=[--gpu-memory-utilization=90]", "above 0 and at most 1"),
        ("rollout.vllm.args=[--max-model-len]", "should be a number of tokens"),
    ],
)
def test_a_job_that_could_not_start_is_refused(tmp_path, capsys, arguments, message):
    published_config(SMOL).save_pretrained(tmp_path)
    assert main(["check", "quickstart", f"model.name={tmp_path}", "--memory", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
