"""The model cards of exports, and the base that an adapter names."""

import json
import re
import shutil

import peft
import pytest
import yaml
from huggingface_hub import ModelCard
from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, filter_repo_objects
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import rlhf
from rlhf.runs.logs import EvaluationRow
from rlhf.runs.model_card import Training, write_cards
from tests.support.commands import run_command
from tests.support.models import weights_of
from tests.support.runs import live_settings, merge, read_rows

COMMIT, SECRET = "5a" * 20, "sk-4f9c1d7e2b"
LORA = {"model": {"lora": {"rank": 2}}}


def recipe_in(folder):
    [block] = [
        token for token in MarkdownIt().parse(ModelCard.load(folder / "README.md").text) if token.type == "fence"
    ]
    return yaml.safe_load(block.content)


def card_of(folder, settings, evaluations=()):
    write_cards(folder, "/nowhere/base", Training({"algorithm": {"name": "grpo"}} | settings, 1, evaluations))
    return ModelCard.load(folder / "README.md")


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    """A LoRA run, and its base: a hub model in a cache that is not the default one."""
    folder = tmp_path_factory.mktemp("cards")
    base = shutil.copytree(tiny(), folder / "cache/models--acme--tiny-base/snapshots" / COMMIT)
    (base / "README.md").write_text("---\nbase_model: acme/ancestor\n---\nThe base's own card")
    settings = merge(live_settings(base, folder, train={"steps": 2, "keep_best": True}), LORA)
    settings["data"]["eval"] = {"held out": settings["data"]["train"]}
    settings["rewards"][0]["options"] = {"api_key": SECRET}
    return rlhf.train(settings), base


@pytest.mark.integration
def test_every_export_has_a_card_with_the_recipe_and_the_results(trained, tmp_path):
    run, _ = trained
    assert run_command("export", run, tmp_path / "out")[0] == 0
    start, end = (row["sets"]["held out"]["sampled"]["reward"] for row in read_rows(run / "eval.jsonl"))
    for model in (run / "model", run / "best", tmp_path / "out"):
        for folder, library in ((model, "transformers"), (model / "adapter", "peft")):
            card, recipe = ModelCard.load(folder / "README.md"), recipe_in(folder)
            assert (card.data.base_model, card.data.library_name) == ("acme/tiny-base", library)
            assert f"| `sampled reward` | {start:.4g} | {end:.4g} |" in card.text
            assert not any(private in card.content for private in (SECRET, run.parent.name, "own card"))
            assert (recipe["data"]["train"], recipe["rewards"][0]["function"]) == (
                "prompts.jsonl",
                "rewards.py:low_words",
            )
            assert rlhf.load_recipe(recipe | {"rewards": [{"verifier": "math"}]}).model.name == "acme/tiny-base"
    assert (tmp_path / "out/README.md").read_text() == (run / "model/README.md").read_text()


@pytest.mark.integration
def test_an_adapter_names_its_base_as_the_hub_does_and_still_loads_here(trained, tmp_path):
    run, _ = trained
    adapter = run / "model/adapter"
    config = peft.PeftConfig.from_pretrained(adapter)
    assert (config.base_model_name_or_path, config.revision) == ("acme/tiny-base", COMMIT)
    names = [path.relative_to(run / "model").as_posix() for path in (run / "model").rglob("*") if path.is_file()]
    uploaded = list(filter_repo_objects(names, ignore_patterns=DEFAULT_IGNORE_PATTERNS))
    assert uploaded and not [
        name for name in uploaded if run.parent.name.encode() in (run / "model" / name).read_bytes()
    ]
    assert run_command("export", adapter, tmp_path / "merged")[0] == 0
    assert weights_of(tmp_path / "merged").allclose(weights_of(run / "model"), atol=1e-6)
    assert ModelCard.load(tmp_path / "merged/README.md").data.base_model == "acme/tiny-base"


@pytest.mark.integration
def test_an_adapter_of_an_earlier_export_does_not_name_the_hub_model_that_it_would_not_fit(trained, tmp_path):
    with rlhf.Policy({"model": {"name": str(trained[0] / "model"), "lora": {"rank": 2}}}) as policy:
        model = policy.export(tmp_path / "model")
    assert (
        json.loads((model / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] != "acme/tiny-base"
    )
    merged, adapter = (ModelCard.load(folder / "README.md") for folder in (model, model / "adapter"))
    assert (merged.data.base_model, adapter.data.base_model) == ("acme/tiny-base", None)
    assert "publish the base too" in adapter.text and "custom loop" in merged.text and "grpo" not in merged.content


@pytest.mark.integration
def test_the_card_follows_the_weights_until_the_user_edits_it(tiny, tmp_path):
    card = rlhf.train(live_settings(tiny(), tmp_path, train={"steps": 1})) / "model/README.md"
    rlhf.train(live_settings(tiny(), tmp_path, train={"steps": 2}))
    assert "up to step 2" in card.read_text() and ModelCard.load(card).data.base_model is None
    card.write_text(edited := card.read_text().replace("# Model card", "# My model"))
    rlhf.train(live_settings(tiny(), tmp_path, train={"steps": 3}))
    assert card.read_text() == edited and not (tmp_path / "run/earlier").exists()


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("/home/Ann Lee/my data/rows.jsonl", "rows.jsonl"),
        ("~/ann/rows/", "rows"),
        ("../../ann/rows.jsonl", "rows.jsonl"),
        ("strict=/home/ann/check.py:score", "strict=check.py:score"),
        ("Read /home/ann/notes.txt, and --at=/srv/ann/x", "Read notes.txt, and --at=x"),
        ("http://ann:pw@10.1.2.3:8000/v1", "***"),
        ("data/train/rows.jsonl", "data/train/rows.jsonl"),
        ("/no_think Answer as a/b, in <a>1</a>/<b>2</b>", "/no_think Answer as a/b, in <a>1</a>/<b>2</b>"),
    ],
)
def test_private_paths_and_addresses_are_left_out(tmp_path, value, shown):
    card_of(tmp_path, {"data": {"train": value}})
    assert recipe_in(tmp_path)["data"]["train"] == shown


PIECES = ["```", "````", "\n", "\r", "---", "<script>", "[a](b)", "![a](b)", "|", "`", "# a", " ", "\x1b", "\u2028"]


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_no_text_of_a_recipe_or_name_of_a_set_becomes_markup(tmp_path_factory, text):
    def tags(text):
        row = EvaluationRow(step=1, sets={text: {"rows": 2, "loss": 1.0}})
        card = card_of(tmp_path_factory.mktemp("card"), {"data": {"system_prompt": text, text: 1}}, [row])
        return card.data.to_dict(), re.findall(r"<\w+", MarkdownIt().enable("table").render(card.text))

    assert tags(f"a{text}") == tags("a")
