"""Decides how each shell line of the manual is tested. A line that fits no route fails the tests."""

import re

from tests.support.manual import PAGES, examples

# Another test runs these.
ELSEWHERE = {
    r"rlhf doctor|deepspeed .* doctor": "tests/doctor/test_command.py::test_a_sound_machine_passes_on_two_ranks",
    r"deepspeed --hostfile .*--module": "tests/end_to_end/test_two_nodes.py::test_two_nodes_give_the_weights_of_one",
    r"export VLLM_API_KEY=|rlhf vllm ": (
        "tests/samplers/vllm/test_training.py::test_the_manuals_command_starts_a_guarded_server_that_a_run_can_use"
    ),
    r"python benchmarks/gpu.py": (
        "tests/end_to_end/test_gpu_benchmark.py::test_the_gpu_benchmark_runs_at_its_small_size"
    ),
    r"make benchmark$|python benchmarks/table.py": "tests/end_to_end/test_benchmark_table.py::test_every_row_runs",
    r"rlhf export MODEL ": (
        "tests/runs/test_loading_and_exporting.py::test_a_quantized_model_is_refused_with_a_command_that_widens_it"
    ),
    r"for seed in |rlhf (compare|report) runs/\S*\*": (
        "tests/docs/test_experiments.py::test_the_guides_seeds_are_trained_watched_and_compared"
    ),
    r"make docs$": "tests/docs/test_manual.py::test_generated_tables_are_current",
    r"pip install \.$": "tests/end_to_end/test_installed.py::test_commands_work_from_an_installed_package",
    r"pip install (-r requirements/reward-server.txt|--no-deps \.)$": (
        "tests/reward_server/test_install.py::test_the_manuals_install_steps_give_a_server_without_torch"
    ),
}
# These cannot run in a test. test_commands.py checks their recipes, flags, targets, extras, services and files.
CANNOT_RUN = {
    r"rlhf train cluster/|python benchmarks/grpo_vs_dr_grpo.py comparison/paper": "needs 80 GB GPUs and a download",
    r"rlhf .*gpus: \[|.*vllm serve runs/|make test-gpu|.*pytest -m gpu": "needs GPUs",
    r"""(\w+=("[^"]*"|\S+) )*docker """: "needs a Docker engine; tests/docker runs the services",
    r"sbatch ": "needs Slurm; tests/runtime/test_nodes.py runs slurm.sbatch with stand-ins for it",
    r"pip install |make install$|hf download ": "needs a download",
    r"make (test|lint)|pytest |\. \.venv/bin/activate": "starts the tests, or enters their environment",
    r"python benchmarks/(scaling|staleness).py": "has no small size, and takes minutes on two idle cores",
}
# test_commands.py runs these, each route in a test of its own. The first route that fits is taken.
RUN = {
    "server": r"reward-server |curl localhost",
    "vllm": r"rlhf (train|eval) .*(rollout\.engine=vllm|rollout\.urls=)",
    "ranks": r"(\w+=\S+ )*rlhf (train|eval) .*--gpus|deepspeed ",
    "script": r"python (benchmarks|examples)/|make (pipeline|comparison)$",
    "page": r"(\w+=\S+ )*rlhf |make quickstart$|export \w+=|jq |python (-c |\w+\.py$)|transformers serve |curl ",
}
# In a sentence, a command without its required arguments only names a subcommand or a flag.
MENTION = re.compile(
    r"rlhf (train|eval|check|verify|export|report|compare|vllm)( --\S+( [A-Z0-9]\S*)?)*$"
    r"|deepspeed( --hostfile| --module rlhf\.train)$|vllm serve$"
)


def route(example):
    if example.inline and MENTION.match(example.text):
        return "mention"
    routes = [*(("elsewhere", p) for p in ELSEWHERE), *(("cannot run", p) for p in CANNOT_RUN), *RUN.items()]
    return next((name for name, pattern in routes if re.match(pattern, example.text)), None)


def shell_examples():
    return [example for page in PAGES for example in examples(page) if example.kind == "shell"]


def lines_of(name):
    return list(dict.fromkeys(example.text for example in shell_examples() if route(example) == name))
