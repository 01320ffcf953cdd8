"""What the manual names exists: keys, metrics, pages and headings. test_commands.py runs its commands."""

import asyncio
import re
import runpy
import subprocess
import sys

import pytest
import yaml

import rlhf
from rlhf.config.recipe import OfflineRecipe
from rlhf.config.validation import recipe_keys
from rlhf.episodes.user_calls import UserCode
from tests.support.environments import call_tool
from tests.support.manual import BLOCK, LANGUAGES, PAGES, blocks, page_id, spans
from tests.support.runs import ROOT, live_settings, merge, train

FIELDS = dict([*recipe_keys(OfflineRecipe), *recipe_keys()])
SECTIONS = "|".join({key.partition(".")[0] for key in FIELDS if "." in key})
METRICS = (ROOT / "docs/reference/metrics.md").read_text()
EVALUATION = (ROOT / "docs/reference/evaluation.md").read_text()
FOREIGN = {"num_iterations"}  # other trainers' names, in a sentence
SOURCE = "".join(path.read_text() for path in (ROOT / "rlhf").rglob("*.py"))


def own_spans(page):
    """In migrating.md, the columns after the first have other trainers' names."""
    text = page.read_text()
    own = spans(re.sub(r"^(\|[^|]*)\|.*", r"\1", text, flags=re.MULTILINE) if page.stem == "migrating" else text)
    return [span for span in own if span not in FOREIGN]


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_every_named_key_exists(page):
    pattern = rf"(?<![\w./-])(?:{SECTIONS})(?:\.\w+)+"
    named = {key for span in own_spans(page) for key in re.findall(pattern, span)}
    keys = {re.sub(r"\.(\d+|NAME)\b", "", key) for key in named if not re.search(r"\.(py|jsonl?|yaml|md)$", key)}
    assert keys - FIELDS.keys() == set()


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_every_named_metric_exists(page):
    families = {name.partition("/")[0] for name in spans(METRICS) if re.fullmatch(r"[\w/]+/\w+", name)} - {"eval"}
    pattern = rf"({'|'.join(families)})/[\w/]+|num_\w+|\w+_(fraction|error|norm|updates)"
    for name in (span for span in own_spans(page) if re.fullmatch(pattern, span)):
        parts = [part for part in re.split(r"/|^(?:max|mean|min)(?=_)", name) if not part.isupper()]
        assert all(part in SOURCE for part in parts), name
        assert (
            "NAME" in name
            or f"`{name}`" in METRICS
            or f"`{name}`" in (ROOT / "docs/reference/evaluation.md").read_text()
        )


def test_the_troubleshooting_guide_looks_only_at_logged_metrics_and_sets_valid_values():
    guide = (ROOT / "docs/guides/troubleshooting.md").read_text()
    symptoms = spans("\n".join(re.findall(r"^\|([^|]*)", guide, re.MULTILINE)))
    unknown = {name for name in symptoms if f"`{name}`" not in METRICS and not re.search("[.=]|NAME", name)}
    assert unknown == set()
    for override in (span for span in spans(guide) if re.fullmatch(r"[\w.]+=\w+", span)):
        assert rlhf.load_recipe("quickstart", [override])


def test_every_block_is_in_a_language_that_the_tests_know():
    assert {language for page in PAGES for language, _ in BLOCK.findall(page.read_text())} <= LANGUAGES


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    paths = [page.relative_to(index.parent) for page in PAGES[1:] if page != index]
    assert [path for path in paths if f"({path})" not in index.read_text()] == []


def test_the_shown_tool_answers_and_the_shown_examples_are_the_shipped_ones(desk):
    reply = asyncio.run(call_tool(runpy.run_path("weather.py")["temperature"], UserCode(1, 30), city="Lima"))
    assert reply.content[0]["content"] == "19.5"
    for name in ("best_of_group.py", "guessing.py"):
        shown = (desk / name).read_text().splitlines()
        assert shown[1:] == (ROOT / "examples" / name).read_text().splitlines()[2:] and len(shown) < 30


def test_half_of_dr_grpo_is_refused_in_one_direction_only():
    assert rlhf.load_recipe("quickstart", ["algorithm.name=grpo", "algorithm.norm_std=none"])
    with pytest.raises(rlhf.InputError, match=r"half of Dr\. GRPO"):
        rlhf.load_recipe("quickstart", ["algorithm.name=grpo", "algorithm.reduction=token_budget"])


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "yaml")], ids=page_id)
def test_recipe_snippets(page):
    for text in blocks(page, "yaml"):
        if "\nservices:" in text:
            continue  # Compose's override file, which tests/docker/test_services.py runs
        assert rlhf.load_recipe(merge({"model": {"name": "m"}, "data": {"train": "t"}}, yaml.safe_load(text)))


def test_generated_tables_are_current():
    keys = runpy.run_path(str(ROOT / "scripts/recipe_keys.py"))
    assert keys["page"]() == keys["PAGE"].read_text(), "run `make docs`"
    # In a process of its own, since other tests register algorithms.
    shipped = subprocess.check_output([sys.executable, "-m", "rlhf", "algorithms"], cwd=ROOT, text=True).splitlines()
    page = re.sub(r"[ -]+", " ", (ROOT / "docs/reference/algorithms.md").read_text())
    assert len(shipped) > 12 and all(re.sub(r"[ -]+", " ", line) in page for line in shipped)


def test_every_logged_metric_is_documented(tiny, tmp_path):
    algorithm = {"name": "ppo", "kl_coef": 0.1, "dynamic_sampling": True, "invalid_tool_call_advantage": -1}
    row = train(live_settings(tiny(), tmp_path, algorithm=algorithm, train={"steps": 1}))[0]
    names = {name.removesuffix("_after_mask") for name in row if not name.startswith("reward/low_words")}
    assert [name for name in names if f"`{name}`" not in (ROOT / "docs/reference/metrics.md").read_text()] == []


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", BLOCK.sub("", path.read_text()), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_pages_that_other_files_name_exist():
    folders = ("rlhf", "reward_server", "configs", "docker", "examples", "benchmarks", "scripts")
    suffixes = (".py", ".yaml", ".Dockerfile", ".sbatch", ".sh")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in suffixes]
    named = {name for path in files for name in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []
