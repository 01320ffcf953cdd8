"""What programs written against the first release rely on. `first_release.json` was recorded from it."""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest

import rlhf
import rlhf.tools
from tests.support.runs import ROOT, live_settings, read_rows, train

CODE = ROOT / "tests/support/user_code.py"


def parameters():
    public = {name: getattr(rlhf, name) for name in rlhf.__all__ if not name.endswith("Error") and name != "Recipe"}
    public |= {"tools.calculator": rlhf.tools.calculator, "tools.python": rlhf.tools.python}
    return {name: [str(p.replace(annotation=p.empty)) for p in inspect.signature(value).parameters.values()]
            for name, value in public.items()}  # fmt: skip


def flattened(settings, prefix=""):
    if not isinstance(settings, dict) or not settings:
        return {prefix[:-1]: settings}
    return {key: value for name in settings for key, value in flattened(settings[name], f"{prefix}{name}.").items()}


def defaults():
    sections = {
        "model": {"name": "m", "lora": {}},
        "data": {"train": "t"},
        "rollout": {"environment": {"factory": "a:b"}},
    }
    return flattened(rlhf.load_recipe(sections).model_dump(mode="json"))


def kinds(rows):
    """Each field's JSON type."""

    def kind(value):
        return f"list of {kind(value[0])}" if isinstance(value, list) else type(value).__name__

    return {name: kind(value) for row in rows for name, value in row.items()}


def logs(model, folder):
    settings = live_settings(
        model, folder, rewards=[{"function": f"{CODE}:reward"}], train={"steps": 2, "updates_per_step": 2},
        algorithm={"plugin": str(CODE), "name": "released", "kl_coef": 0.1},
        rollout={"environment": {"factory": f"{CODE}:TwoTurns"}, "max_new_tokens": 80},
    )  # fmt: skip
    metrics, rollouts = train(settings), read_rows(folder / "run" / "rollouts.jsonl")
    assert len(rollouts) == 32 and [row.get("details") for row in rollouts if row["reward"] is None] == []
    return {"metrics": kinds(metrics), "rollouts": kinds(rollouts)}


@pytest.fixture(scope="module")
def released():
    return json.loads(Path(__file__).with_name("first_release.json").read_text())


def test_every_public_name_takes_the_arguments_that_it_took(released):
    now = parameters()
    for name, old in released["parameters"].items():
        assert now[name][: len(old)] == old, name
        assert all("=" in added for added in now[name][len(old) :]), name
    assert issubclass(rlhf.InputError, ValueError) and issubclass(rlhf.RunError, RuntimeError)
    assert type(rlhf.load_recipe("quickstart")) is rlhf.Recipe


def test_every_recipe_key_keeps_its_default(released):
    now = defaults()
    [old], [entry] = released["defaults"]["rewards"], now["rewards"]
    now["rewards"] = [{key: entry[key] for key in old}]  # an entry may gain keys, as a recipe may
    changed = {key: now[key] for key, value in released["defaults"].items() if now[key] != value}
    assert changed.pop("train.activation_checkpointing", None) is None  # null gives the same update
    # Each has its upgrade step. The rate is that of LoRA.
    now_auto = "rollout.engine", "rollout.local_batch_size", "train.micro_batch_tokens", "train.zero_stage"
    assert changed == dict.fromkeys(now_auto, "auto") | {"optimizer.lr": 1e-5}


@pytest.mark.integration
def test_users_code_gets_the_same_types_and_the_logs_keep_their_fields(tiny, tmp_path, released):
    for log, fields in logs(tiny(), tmp_path).items():
        assert {name: fields.get(name) for name in released[log]} == released[log]


@pytest.mark.parametrize("imports", ["import rlhf", "import rlhf.train", "from rlhf import train; import rlhf.train"])
def test_rlhf_train_is_the_function_however_it_was_imported(imports):
    code = f"{imports}\ntry: rlhf.train(7)\nexcept rlhf.InputError as error: print(error)"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert "expected a recipe" in result.stdout, result.stderr
