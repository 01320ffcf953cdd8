"""What the cluster recipes ask of their GPUs, the disk and their data, none of which a test can have."""

import re
from types import SimpleNamespace

import pytest
import transformers

import rlhf
from rlhf.chat.template import ChatFormat
from rlhf.cli import main
from rlhf.data import PromptStream
from rlhf.runs.disk_space import checkpoint_bytes, needed_bytes
from rlhf.samplers.vllm.launch import place
from tests.support.mixes import same_format
from tests.support.published_shapes import published_config
from tests.support.runs import ROOT, write_rows

RECIPE = ROOT / "configs/cluster/32b-4node.yaml"
RECIPES = [*sorted((ROOT / "configs/cluster").glob("*.yaml")), ROOT / "configs/comparison/paper.yaml"]


def hardware_of(path):
    """The GPUs of a node and the nodes, from the command at the top of the file."""
    [command] = re.findall(r"^#   (?:rlhf train|python) .*", path.read_text(), re.MULTILINE)
    flags = dict(re.findall(r"--(gpus|nodes) (\d+)", command))
    return flags.get("gpus", "1"), flags.get("nodes", "1")


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_each_recipe_fits_the_h100s_that_it_names(path, tmp_path, capsys):
    published_config(rlhf.load_recipe(path).model.name).save_pretrained(tmp_path)
    gpus, nodes = hardware_of(path)
    flags = ["--memory", "--gpus", gpus, "--nodes", nodes, "--gpu-memory", "79"]
    assert main(["check", str(path), f"model.name={tmp_path}", *flags]) == 0
    shown = capsys.readouterr().out
    assert "# It fits." in shown and "through a folder" not in shown


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_every_gpu_both_trains_and_generates_or_the_two_overlap_on_equal_halves(path):
    recipe, trainer = rlhf.load_recipe(path), [str(gpu) for gpu in range(int(hardware_of(path)[0]))]
    placement = place(recipe, trainer)
    assert sum(map(len, placement.servers)) == len(trainer)
    assert placement.shared or recipe.rollout.max_staleness > 0


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.sbatch")), ids=lambda path: path.stem)
def test_slurm_jobs_ask_for_all_of_a_nodes_memory(script):
    assert re.search(r"^#SBATCH .*--mem=0\b", script.read_text(), re.MULTILINE)


def test_the_comment_states_the_disk_that_the_run_needs(tmp_path):
    text = RECIPE.read_text()
    free, each = map(int, re.search(r"(\d+) GB free.*checkpoint takes (\d+) GB", text).groups())
    recipe = rlhf.load_recipe(RECIPE, [f"output_dir={tmp_path}"])
    sources = SimpleNamespace(
        policy=SimpleNamespace(config=published_config("Qwen/Qwen3-32B"), is_classifier=False), critic=None
    )
    assert checkpoint_bytes(recipe, sources) / 1e9 == pytest.approx(each, abs=0.5)
    assert free - 10 < needed_bytes(recipe, sources, 2) / 1e9 <= free < 2.1 * each


def test_rows_in_the_layout_of_its_data_become_prompts_that_ask_for_a_box(tiny, tmp_path):
    row = {"prompt": "Find x.", "solution": "34", "source_prompt": [{"role": "user", "content": "Answer: ..."}]}
    (tmp_path / "en").mkdir()
    write_rows(tmp_path / "en/train.jsonl", [row | {"reward_model": {"ground_truth": "34", "style": "rule"}}])
    data = rlhf.load_recipe(RECIPE).data
    data.train[0].path = str(tmp_path)
    chat = ChatFormat(transformers.AutoTokenizer.from_pretrained(tiny()), data, None)
    prompt = PromptStream(data, same_format(chat), 0, True).draw(1)[0].prompt
    assert prompt.content.startswith("Find x.\n") and "\\boxed{}" in prompt.content and prompt.reference == "34"
