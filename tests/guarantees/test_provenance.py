"""A result belongs to the code, weights and files that made it."""

import functools
import importlib
import json
import runpy
import shutil
import sys

import pytest
from safetensors.torch import load_file, save_file

import rlhf
from tests.support.commands import run_command
from tests.support.models import TEMPLATE, weights_of
from tests.support.runs import live_settings, merge, read_rows, train, write_recipe

pytestmark = pytest.mark.integration

CONSTANT = "def score(completions, **_):\n    return [{}] * len(completions)\n"
PLUGIN = """
import rlhf
rlhf.register_algorithm(rlhf.AlgorithmSpec(name={name!r}, estimator=lambda trajectory, group, config: {advantage}))
"""
ENVIRONMENT = """
import rlhf
class Game:
    def reset(self, *_, **__):
        pass
    def step(self, *_):
        return rlhf.Reply(reward={}, done=True)
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture
def settings(tiny, tmp_path):
    def made(output="run", **sections):
        small = {"rollout": {"prompts_per_step": 1, "max_new_tokens": 3}, "train": {"steps": 1}}
        return live_settings(tiny(), tmp_path, output, **merge(small, sections))

    return made


@pytest.fixture
def reward_of(settings):
    return lambda address, output: train(settings(output, rewards=[{"function": address}]))[0]["reward/mean"]


def test_an_edited_reward_runs_in_the_same_process(reward_of, tmp_path):
    for value in (1, 2):
        assert reward_of(f"{write(tmp_path / 'reward.py', CONSTANT.format(value))}:score", f"run{value}") == value


@pytest.mark.parametrize("place", ["top", "function"])
def test_so_does_an_edited_file_that_it_imports(reward_of, tmp_path, place):
    line = "from parts.scale import value\n"
    text = CONSTANT.format("value")
    reward = write(tmp_path / "reward.py", line + text if place == "top" else text.replace("\n", f"\n    {line}", 1))
    write(tmp_path / "parts/__init__.py", "")
    write(tmp_path / "parts/scale.py", "from . import base\nvalue = 2 * base.value")
    for value in (1, 2):
        write(tmp_path / "parts/base.py", f"value = {value}")
        assert reward_of(f"{reward}:score", f"run{value}") == 2 * value


def test_so_does_an_edited_module(reward_of, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    for value in (1, 2):
        write(tmp_path / "my_lab/scoring.py", CONSTANT.format(value))
        assert reward_of("my_lab.scoring:score", f"run{value}") == value


@pytest.mark.parametrize("edit", ["def value():\n    return {}", "VALUE = {}\ndef value():\n    return VALUE"])
def test_a_module_that_the_program_imported_is_brought_up_to_date_in_place(reward_of, tmp_path, monkeypatch, edit):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    name = f"mine_{len(edit)}"
    reward = write(tmp_path / "reward.py", f"from {name} import value\n" + CONSTANT.format("value()"))
    write(tmp_path / f"{name}.py", edit.format(1))
    module = importlib.import_module(name)
    for value in (20, 300):
        write(tmp_path / f"{name}.py", edit.format(value))
        assert reward_of(f"{reward}:score", f"run{value}") == module.value() == value
        assert importlib.reload(module) is module


def test_an_edited_module_that_a_run_does_not_use_is_left_alone(reward_of, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    write(tmp_path / "lab/first.py", CONSTANT.format(1))
    write(tmp_path / "lab/second.py", CONSTANT.format(2))
    assert reward_of("lab.first:score", "one") == 1
    write(tmp_path / "lab/first.py", CONSTANT.format(3))
    assert reward_of("lab.second:score", "two") == 2 and sys.modules["lab"].first.score([""]) == [1]
    assert reward_of("lab.first:score", "three") == 3


def test_two_experiments_each_get_their_own_neighbours(reward_of, tmp_path):
    for value in (1, 2):
        write(tmp_path / f"e{value}/helpers.py", f"value = {value}")
        write(tmp_path / f"e{value}/reward.py", "import helpers\n" + CONSTANT.format("helpers.value"))
    runs = enumerate((1, 2, 1))
    assert [reward_of(f"{tmp_path}/e{value}/reward.py:score", f"run{at}") for at, value in runs] == [1, 2, 1]


def test_an_edited_plugin_runs_in_the_same_process(settings, tiny, tmp_path):
    plugin, updates = tmp_path / "plugin.py", []
    for advantage in (1.0, -1.0):
        write(plugin, PLUGIN.format(name="edited", advantage=advantage))
        algorithm = {"name": "edited", "plugin": str(plugin)}
        train(settings(f"run{advantage}", algorithm=algorithm, optimizer={"name": "sgd"}))
        updates.append(weights_of(tmp_path / f"run{advantage}/model") - weights_of(tiny()))
    assert (updates[0] + updates[1]).norm() < 1e-3 * updates[0].norm()
    write(plugin, PLUGIN.format(name="renamed", advantage=1.0))
    with pytest.raises(rlhf.InputError, match="edited is unknown"):
        rlhf.load_recipe(settings(algorithm=algorithm))


@pytest.mark.parametrize("kind", ["reward", "neighbour", "plugin", "environment"])
def test_a_finished_run_refuses_edited_code_and_an_unfinished_one_records_it(settings, tmp_path, kind):
    edited = tmp_path / f"own_{kind}.py"
    importer = write(tmp_path / "importer.py", "from own_neighbour import score")
    text, key, sections = {
        "reward": (CONSTANT, "rewards.0.function", {"rewards": [{"function": f"{edited}:score"}]}),
        "neighbour": (CONSTANT, "rewards.0.function", {"rewards": [{"function": f"{importer}:score"}]}),
        "plugin": (
            PLUGIN.format(name="recorded", advantage="{}"),
            "algorithm.plugin",
            {"algorithm": {"name": "recorded", "plugin": str(edited)}},
        ),
        "environment": (
            ENVIRONMENT,
            "rollout.environment.factory",
            {"rewards": [], "rollout": {"environment": {"factory": f"{edited}:Game"}}},
        ),
    }[kind]
    recipe = write_recipe(tmp_path / "recipe.yaml", settings(**sections))
    write(edited, text.format(1.0))
    for _ in range(2):
        status, output = run_command("train", recipe)
        assert status == 0, output
    write(edited, text.format(2.0))
    status, output = run_command("train", recipe)
    assert status == 2 and f"{key}: {edited} changed" in output
    status, output = run_command("train", recipe, "train.steps=2")
    assert status == 0 and f"{edited} changed" in output
    assert [(row["step"], row["key"]) for row in read_rows(tmp_path / "run/changes.jsonl")] == [(2, key)]
    assert run_command("train", recipe, "train.steps=2")[0] == 0


class Scaled:
    def __init__(self, scale):
        self.scale, self.calls = scale, 0

    def __call__(self, completions, **_):
        self.calls += 1
        return [self.scale] * len(completions)


def closing_over(scale):
    calls, seen = 0, []

    def score(completions, **_):
        nonlocal calls
        calls += 1
        seen.append(completions)
        return [scale] * len(completions)

    return score


def scaled(completions, scale, **_):
    return [scale] * len(completions)


def in_a_cell(scale):
    names = {}
    exec(f"def helper():\n    return {scale}\n" + CONSTANT.format("helper()"), names)
    return names["score"]


@pytest.mark.parametrize(
    "make", [Scaled, closing_over, lambda scale: functools.partial(scaled, scale=scale), in_a_cell]
)
def test_a_passed_function_is_known_by_its_code_and_constants(settings, make):
    used = make(1.0)
    assert len({rlhf.train(settings(), [function]) for function in (used, used, make(1.0))}) == 1
    with pytest.raises(rlhf.InputError, match=r"finished run with other code.*\n  rewards.0.function"):
        rlhf.train(settings(), [make(2.0)])


# Each program defines `value()`. VALUE is what a user edits, and STEPS a setting that the reward does not read.
PROGRAMS = {
    "dict": "W = {'a': VALUE}\ndef value():\n    found = []\n    found.append(W['a'])\n    return found[0]",
    "nested": "W = {'a': [VALUE], 'b': {'x', 'y'}}\ndef value():\n    return sum(W['a'])",
    "state": """
import collections, heapq
W, STATS, BUCKETS, TOP, COUNTS = [VALUE], {'calls': 0}, {'a': []}, [], collections.defaultdict(int)
def count():
    STATS['calls'] += 1 + COUNTS[len(TOP)]
    bucket = BUCKETS['a']
    bucket.append(1)
    heapq.heappush(TOP, 1)
def value():
    count()
    return W[0] + 0 * STATS['calls']""",
    "argument": "LOG = []\ndef note(log):\n    log.append(1)\ndef value():\n    note(LOG)\n    return VALUE",
    "arguments": "import argparse\nargs = argparse.Namespace(w=VALUE, steps=STEPS)\ndef value():\n    return args.w",
    "dataclass": """
import dataclasses
@dataclasses.dataclass
class Config:
    w: float = VALUE
    steps: int = STEPS
config = Config()
def value():
    return config.w""",
    "object": """
import functools
class Judge:
    def __init__(self):
        self.weights, self.seen = {'a': VALUE}, []
    @functools.cached_property
    def weight(self):
        return self.weights['a']
    def score(self):
        self.seen.append(self.weights['a'])
        return self.weight
value = Judge().score""",
    "module": """
import pathlib, types
helpers = types.ModuleType('helpers')
helpers.__file__ = __file__
exec('def value():\\n    return VALUE', vars(helpers))
HERE, API_KEY = pathlib.Path(__file__).parent, 'STEPS'
def value():
    return HERE and API_KEY and helpers.value()""",
}


@pytest.mark.parametrize("kind", PROGRAMS)
def test_a_passed_function_is_known_by_the_values_that_it_reads_and_never_changes(settings, tmp_path, kind):
    def make(folder, value, steps):
        text = PROGRAMS[kind].replace("VALUE", value).replace("STEPS", steps) + "\n" + CONSTANT.format("value()")
        return runpy.run_path(str(write(tmp_path / folder / "program.py", text)))["score"]

    used = make("here", "1.0", "5")
    assert len({rlhf.train(settings(), [function]) for function in (used, used, make("moved", "1.0", "9"))}) == 1
    with pytest.raises(rlhf.InputError, match="finished run with other code"):
        rlhf.train(settings(), [make("here", "2.0", "5")])


def test_one_changed_number_in_a_large_base_is_refused(settings, tiny, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "base")
    weights = load_file(base / "model.safetensors")
    name = max(weights, key=lambda name: weights[name].numel())
    padding = {"format": "pt", "padding": "x" * 20_000_000}  # so that few of the tensors' bytes are in any sample
    save_file(weights, base / "model.safetensors", padding)
    train(settings(model={"name": str(base)}))
    weights[name] = weights[name].clone()
    weights[name].view(-1)[7] += 1
    save_file(weights, tmp_path / "new.safetensors", padding)
    (tmp_path / "new.safetensors").replace(base / "model.safetensors")
    with pytest.raises(rlhf.InputError, match="holds other weights"):
        train(settings(model={"name": str(base)}))


def test_a_file_that_the_hub_s_cache_gains_later_is_no_change(settings, tiny, tmp_path):
    snapshot = shutil.copytree(tiny(), tmp_path / "models--some--model/snapshots/abc")
    (snapshot / "generation_config.json").rename(tmp_path / "later.json")
    first = train(settings(model={"name": str(snapshot)}))
    (tmp_path / "later.json").rename(snapshot / "generation_config.json")
    assert train(settings(model={"name": str(snapshot)})) == first


@pytest.mark.parametrize("steps", [1, 2])
def test_other_weights_under_the_old_name_are_refused(settings, tiny, tmp_path, steps):
    base = shutil.copytree(tiny(), tmp_path / "base")
    recipe = write_recipe(tmp_path / "recipe.yaml", settings(model={"name": str(base)}))
    assert run_command("train", recipe)[0] == 0
    shutil.copy(tiny(seed=1) / "model.safetensors", base)
    status, output = run_command("train", recipe, f"train.steps={steps}")
    assert status == 2 and f"model.name={base} holds other weights" in output


def test_a_finished_run_refuses_a_base_whose_template_was_edited(settings, tiny, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "base")
    train(settings(model={"name": str(base)}))
    write(base / "chat_template.jinja", "w9 " + TEMPLATE)
    with pytest.raises(rlhf.InputError, match=r"chat_template\.jinja changed"):
        train(settings(model={"name": str(base)}))


def test_a_finished_run_refuses_another_checkpoint_under_the_old_name(settings, tmp_path):
    first = tmp_path / "first"
    second = settings("second", model={"name": str(first / "checkpoints/step-000001")})
    train(settings("first"))
    train(second)
    shutil.rmtree(first)
    train(settings("first", seed=1, optimizer={"weight_decay": 0.5}))
    with pytest.raises(rlhf.InputError, match="step-000001 changed"):
        train(second)


def test_a_changed_setting_is_recorded_once_with_both_values(settings, tmp_path):
    train(settings())
    for _ in range(2):
        train(settings(optimizer={"lr": 0.002}, train={"steps": 2}))
    (row,) = read_rows(tmp_path / "run/changes.jsonl")
    assert [row[name] for name in ("step", "key", "before", "after")] == [2, "optimizer.lr", 0.01, 0.002]
    shutil.move(tmp_path / "run/checkpoints/step-000002", tmp_path)
    train(settings(train={"steps": 2}))
    assert read_rows(tmp_path / "run/changes.jsonl") == []
    assert json.loads((tmp_path / "run/earlier/1/changes.jsonl").read_text()) == row
