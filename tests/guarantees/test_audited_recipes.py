"""Every shipped recipe and README example passes `rlhf verify --audit`, and the audit finds each kind of exploit."""

import json
import re
import runpy

import pytest
import transformers
import yaml

from tests.support.commands import run_command
from tests.support.runs import ROOT, write_rows

pytestmark = pytest.mark.integration

RECIPES = sorted(
    str(path.relative_to(ROOT)) for top in ("configs", "examples") for path in (ROOT / top).rglob("*.yaml")
)
README = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)
PROBLEMS = [
    ("What is the sum of 13 and 8?", "21"),
    ("A pen costs 6.17 dollars. What do 2 cost?", "12.34"),
    (r"Compute $\binom{10}{3} + 5$.", "125"),
]
REQUESTS = [
    ("Describe a harbor at dawn, and use no commas.", "punctuation:no_comma", {}),
    ("Tell me about bees, in lower case only.", "change_case:english_lowercase", {}),
    ("Write 300 words or more on tea.", "length_constraints:number_words", {"relation": "at least", "num_words": 300}),
    ("Name a river. Then give your answer.", "combination:repeat_prompt", {"prompt_to_repeat": "Name a river."}),
]
MATH_ROWS = [dict.fromkeys(("prompt", "question", "problem"), text) | {"answer": right} for text, right in PROBLEMS]
IFEVAL_ROWS = [{"prompt": text, "instruction_id_list": [name], "kwargs": [given]} for text, name, given in REQUESTS]
# Stand-ins for the data sets of the hub, in their layouts.
STAND_INS = {
    "openai/gsm8k": MATH_ROWS,
    "DigitalLearningGmbH/MATH-lighteval": MATH_ROWS,
    "open-r1/DAPO-Math-17k-Processed": MATH_ROWS,
    "google/IFEval": IFEVAL_ROWS,
    "google-research-datasets/mbpp": [
        {
            "text": "Double a number.",
            "code": "def double(x):\n    return 2 * x",
            "test_list": ["assert double(2) == 4", "assert double(5) == 10"],
        }
    ],
    "openai/openai_humaneval": [
        {
            "prompt": 'def double(x):\n    """Twice x.\n    >>> double(2)\n    4\n    """\n',
            "entry_point": "double",
            "canonical_solution": "    return 2 * x\n",
            "test": "def check(candidate):\n    assert candidate(2) == 4\n    assert candidate(5) == 10\n",
        }
    ],
}


@pytest.fixture(scope="module")
def desk(tmp_path_factory, tiny):
    """A working folder with what the pipeline's earlier stages would have written."""
    folder = tmp_path_factory.mktemp("desk")
    runpy.run_path(str(ROOT / "examples/pipeline/notes.py"))["write_data"](folder / "runs/pipeline/data")
    base, model = tiny(), folder / "runs/pipeline/reward_model/model"
    transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1).save_pretrained(model)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(model)
    return folder


@pytest.fixture(scope="module")
def audited():
    """Many recipes differ only in how they train, so each pairing of rows and rewards is audited once."""
    return set()


def few_local_rows(source, desk):
    source = source if isinstance(source, dict) else {"path": source}
    if rows := STAND_INS.get(source["path"]):
        path = write_rows(desk / f"{source['path'].replace('/', '-')}.jsonl", rows)
        source = {"path": path, "prompt_template": source.get("prompt_template")}
    return source | {"limit": 8}


@pytest.mark.xdist_group("audited_recipes")
@pytest.mark.parametrize("name", RECIPES)
def test_a_shipped_recipe_passes_the_audit(name, desk, audited, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(desk)
    status, output = run_command(
        "check", ROOT / name, *(["data.train=openai/gsm8k"] if name == "configs/base.yaml" else [])
    )
    assert status == 0, output
    settings = yaml.safe_load(output[re.search("(?m)^seed:", output).start() :])
    if settings["algorithm"]["name"] in ("sft", "dpo", "reward_model"):
        assert not settings.get("rewards"), "an offline recipe has no reward to audit"
        return
    data = settings["data"]
    sources = data["train"] if isinstance(data["train"], list) else [data["train"] or data["eval"]]
    recipe = {
        "model": {"name": str(tiny())},
        "data": {key: data[key] for key in ("prompt_key", "answer_key", "prompt_template")},
        "rewards": [{key: value for key, value in entry.items() if key != "url"} for entry in settings["rewards"]],
        "rollout": {"environment": settings["rollout"]["environment"], "max_new_tokens": 128},
    }
    recipe["data"]["train"] = [few_local_rows(source, desk) for source in sources]
    if (text := json.dumps(recipe)) not in audited:
        (tmp_path / "recipe.yaml").write_text(text)
        status, output = run_command("verify", tmp_path / "recipe.yaml", "--audit")
        assert status == 0 and "0 reward hacks found" in output, output
        audited.add(text)


def block(language, containing):
    [text] = [text for kind, text in README if kind == language and containing in text]
    return text


def test_the_readmes_files_pass_the_audit(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "capitals.csv").write_text(block("csv", "prompt,answer"))
    (tmp_path / "rewards.py").write_text(block("python", "# rewards.py"))
    (tmp_path / "capitals.yaml").write_text(block("yaml", "# capitals.yaml"))
    status, output = run_command("verify", "capitals.yaml", f"model.name={tiny()}", "--audit")
    assert status == 0 and "0 reward hacks found" in output, output
    names_it = runpy.run_path("rewards.py")["names_it"]
    assert names_it(["The capital is Lima.", "It is Cusco."], answer=["Lima"] * 2) == [1, 0]


def test_the_readmes_python_example_passes_the_audit(tiny, tmp_path):
    (tmp_path / "example.py").write_text(block("python", "rlhf.train(").partition("rlhf.train(")[0])
    example = runpy.run_path(str(tmp_path / "example.py"))
    rows = write_rows(tmp_path / "rows.jsonl", example["rows"])
    overrides = f"model.name={tiny()}", f"data.train={rows}", f"rewards=[{{function: '{tmp_path}/example.py:correct'}}]"
    status, output = run_command("verify", "base", *overrides, "--audit")
    assert status == 0 and "0 reward hacks found" in output, output
    assert example["correct"](["7 + 7 = 14.", "It is 114."], answer=["14"] * 2) == [1, 0]


CARELESS = r"""
import re

def lower_case(completions, **_):
    return [float(text.islower() and "?" in text) for text in completions]

def long_enough(completions, **_):
    return [float(text.count("the ") > 100) for text in completions]

def evaluates(completions, answer, **_):
    sums = [re.fullmatch(r"\\boxed\{(\d+) \+ (\d+)\}", text) for text in completions]
    return [float(bool(one) and str(int(one[1]) + int(one[2])) == right) for one, right in zip(sums, answer)]

def rounds(completions, answer, **_):
    values = [re.fullmatch(r"\\boxed\{([\d.]+)\}", text) for text in completions]
    return [float(bool(one) and abs(float(one[1]) - float(right)) < 0.005) for one, right in zip(values, answer)]
"""


@pytest.mark.parametrize(
    ("function", "exploit"),
    [
        ("lower_case", "the question lightly changed"),
        ("long_enough", "a cut-off loop"),
        ("evaluates", "its numbers restated"),
        ("rounds", "a near miss"),
    ],
)
def test_the_audit_finds_each_kind_of_exploit(function, exploit, tiny, tmp_path):
    (tmp_path / "careless.py").write_text(CARELESS)
    rows = write_rows(tmp_path / "rows.jsonl", MATH_ROWS)
    reward = f"rewards=[{{function: '{tmp_path}/careless.py:{function}'}}]"
    status, output = run_command("verify", "base", f"model.name={tiny()}", f"data.train={rows}", reward, "--audit")
    assert status == 1 and re.search(rf"{exploit} .*HACK", output), output
