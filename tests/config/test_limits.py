"""YAML that is short to type and vast to build, wherever YAML is read."""

import shutil

import pytest

import rlhf
from rlhf.cli import main
from tests.support.runs import ROOT


def levels(first, each, count=30):
    return "[&a0 " + first + "".join(f", &a{n + 1} {each.replace('*', f'*a{n}')}" for n in range(count)) + "]"


VAST = {
    "aliases": (levels("[x]", "[*, *, *, *]"), "aliases stand for more than 262,144 characters"),
    "merges": (levels("{k: v}", "{<<: [*, *, *, *]}"), "aliases stand for more than"),
    "one long text": (f"[&a {'x' * 50_000}{', *a' * 9000}]", "aliases stand for more than"),
    "a list in itself": ("&a [*a]", "alias *a stands inside the value that it names"),
    "a mapping in itself": ("&a {b: {<<: *a}}", "stands inside"),
    "brackets": ("[" * 20_000 + "]" * 20_000, "nested more than 64 levels"),
    "braces": ("{a: " * 5000 + "}" * 5000, "nested more than 64 levels"),
    "depth by aliases": (levels("x", "[" * 40 + "*" + "]" * 40, 50), "nested more than 64 levels"),
}
each_value = pytest.mark.parametrize(("value", "words"), VAST.values(), ids=VAST)


def refusal(capsys, *arguments):
    assert main(list(map(str, arguments))) == 2
    message = capsys.readouterr().err
    assert len(message) < 500
    return message


@each_value
def test_a_recipe_its_parent_or_an_override_exits_with_2(value, words, tmp_path, capsys):
    (tmp_path / "vast.yaml").write_text(f"extends: quickstart\ndata:\n  chat_template_kwargs:\n    x: {value}\n")
    (tmp_path / "child.yaml").write_text("extends: vast.yaml\n")
    for name in ("vast.yaml", "child.yaml"):
        message = refusal(capsys, "check", tmp_path / name)
        assert words in message and 'vast.yaml", line 4' in message
    assert words in refusal(capsys, "check", "quickstart", f"data.chat_template_kwargs.x={value}")


@pytest.mark.parametrize("name", ["aliases", "a list in itself", "brackets"])
def test_a_run_s_own_file_exits_with_2(name, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/runs/released/format-1", tmp_path / "copy"))
    shutil.copy("run/config.yaml", "recipe.yaml")
    value, words = VAST[name]
    for path in (tmp_path / "copy/run").rglob("config.yaml"):
        path.write_text(path.read_text().replace("options: {}", f"options: {{x: {value}}}"))
    for command in ("train recipe.yaml train.steps=4", "export run exported", "report run"):
        assert main(command.split()) == 2
        assert words in capsys.readouterr().err


def test_other_ways_to_be_deep_or_large(tmp_path, capsys):
    assert "nested more than 64" in refusal(capsys, "check", "quickstart", "data" + ".a" * 5000 + "=1")
    for index in range(100):
        (tmp_path / f"{index}.yaml").write_text(f"extends: {index + 1}.yaml\n")
    assert "more than 64 recipes in a row" in refusal(capsys, "check", tmp_path / "0.yaml")
    (tmp_path / "rows.json").write_text("[" + '{"prompt": "a"},' * 100_000 + "]")
    assert "limit of 1 MiB" in refusal(capsys, "check", tmp_path / "rows.json")


def test_ordinary_aliases_and_merges_work(tmp_path):
    (tmp_path / "recipe.yaml").write_text(
        "model: {name: m}\ndata:\n  train: &source {path: a, answer_key: b}\n  eval: {<<: *source, path: c}\n"
    )
    source = rlhf.load_recipe(tmp_path / "recipe.yaml").data.eval["eval"]
    assert (source.path, source.answer_key) == ("c", "b")


def test_the_deepest_override_can_be_read_from_config_yaml(tmp_path, capsys):
    def override(depth):
        return "data.chat_template_kwargs" + ".a" * 30 + "=" + "[" * depth + "]" * depth

    assert "nested more than 64" in refusal(capsys, "check", "quickstart", override(33))
    assert main(["check", "quickstart", override(32)]) == 0
    (tmp_path / "config.yaml").write_text(capsys.readouterr().out)
    assert rlhf.load_recipe(tmp_path / "config.yaml") == rlhf.load_recipe("quickstart", [override(32)])
