"""An export is the trained model, holds its base's own files, and costs the user nothing of theirs."""

import json
import os
import shutil
import signal
import time

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

import rlhf
from tests.support.commands import run_command
from tests.support.models import END, TEMPLATE, WORDS, load, weights_of, write_model
from tests.support.runs import command, live_settings, merge, start, write_rows

KEPT = {
    "tokenizer.model": b"\x00\xffpieces", "vocab.json": b"{ }", "merges.txt": b"a b\r\n", "LICENSE": b"Terms",
    "USE_POLICY.md": b"Rules", "preprocessor_config.json": b'{"size":2}', "NOTICE.txt": b"By",
    "modeling_own.py": b"from .layers import Layer", "layers.py": b"from .modeling_own import Own", "mapped.py": b"",
    "special_tokens_map.json": b'{"eos_token":"<end>"}', "tokenizer.model.v3": b"1", "tekken.json": b"{}",
    "chat_template.json": b'{"chat_template":"a processor\'s"}',
    "additional_chat_templates/rag.jinja": b"{{ messages }}",
}  # fmt: skip
STALE = (
    "README.md", "pytorch_model.bin", "model.gguf", "consolidated.safetensors", "params.json", "onnx/model.onnx",
    "pytorch_model.bin.index.json", "optimizer.pt", "trainer_state.json", "eval_results.json", "best.json", ".env",
)  # fmt: skip
PRIVATE = (
    "token", "hf_token.txt", "credentials.json", "id_rsa", "server.pem", "prod.env", "train.json", "notes.md",
    "reward.py", "run.sh", "nohup.out", "tokenizer_train.log", "license.key", "state.json", "data.arrow",
)  # fmt: skip
LORA = {"model": {"lora": {"rank": 4}}}


def small_files(folder):
    paths = (path for path in folder.rglob("[!.]*") if path.is_file() and path.suffix != ".safetensors")
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    return {name: content for name, content in files.items() if not name.startswith(("adapter", "README"))}


def export(source, folder, *flags):
    status, output = run_command("export", source, folder, *flags)
    assert status == 0, output
    return folder


def edit_json(path, **changes):
    """Written as no library would, so that a rewritten file shows."""
    path.write_text(json.dumps(json.loads(path.read_text()) | changes, indent=5))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A base in bfloat16 with all that a hub repository may hold, and the files that an export should have."""
    folder = write_model(tmp_path_factory.mktemp("published"), hidden_size=99, intermediate_size=301)
    load(folder).bfloat16().save_pretrained(folder)
    edit_json(folder / "config.json", auto_map={"AutoModel": "mapped.Own"}, trained_on="reward.py")
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    edit_json(
        folder / "generation_config.json", temperature=0.6, eos_token_id=[END, 4]
    )  # which transformers would refuse to save
    (folder / "additional_chat_templates").mkdir()
    for name, content in KEPT.items():
        (folder / name).write_bytes(content)
    expected = small_files(folder)
    (folder / "onnx").mkdir()
    for name in STALE:
        (folder / name).write_text("of the old weights")
    for name in PRIVATE:
        (folder / name).write_text("the user's")
    outside = tmp_path_factory.mktemp("outside")
    (outside / "key").write_text("the user's")
    (folder / "linked").symlink_to(outside / "key")
    (folder / "merges.txt").symlink_to((folder / "merges.txt").rename(outside / "blob"))  # as in the hub's cache
    return folder, expected


@pytest.fixture(scope="module")
def lora_run(published, tmp_path_factory):
    """Its update is far below the gap between two bfloat16 numbers."""
    folder = tmp_path_factory.mktemp("lora")
    settings = live_settings(published[0], folder, optimizer={"lr": 3e-5}, train={"steps": 3, "keep_best": True})
    keys = {"model": {"dtype": "bfloat16"}, "data": {"eval": write_rows(folder / "eval.jsonl", [{"prompt": "w9"}])}}
    before = os.umask(0o027)
    try:
        run = rlhf.train(merge(merge(settings, LORA), keys))
        export(run, run.parent / "out")
    finally:
        os.umask(before)
    return run


def share_kept(base, wanted, got):
    wanted, got = (weights_of(one) - weights_of(base) for one in (wanted, got))
    return (wanted @ got / (wanted @ wanted)).item()


@pytest.mark.parametrize("name", ["model", "best", "../out"])
def test_a_bfloat16_merge_has_its_adapters_effect(published, lora_run, name):
    base = published[0]
    exact = peft.PeftModel.from_pretrained(load(base), lora_run / name / "adapter").merge_and_unload()
    assert share_kept(base, exact, lora_run / name) == pytest.approx(1, abs=0.15)
    nearest = peft.PeftModel.from_pretrained(load(base), lora_run / name / "adapter").merge_and_unload().bfloat16()
    assert share_kept(base, exact, nearest.double()) < 0.4


def test_a_float32_run_exported_in_bfloat16_has_it_too(published, tmp_path):
    run = rlhf.train(merge(live_settings(published[0], tmp_path, optimizer={"lr": 3e-5}, train={"steps": 2}), LORA))
    narrow = export(run, tmp_path / "out", "--dtype", "bfloat16")
    assert share_kept(published[0], run / "model", narrow) == pytest.approx(1, abs=0.15)


def test_every_export_has_the_bases_own_files_and_none_about_its_weights(published, lora_run):
    expected = published[1]
    assert small_files(lora_run / "model") == small_files(lora_run.parent / "out") == expected
    best = small_files(lora_run / "best")
    assert json.loads(best.pop("best.json"))["step"] and best == expected
    assert small_files(lora_run / "model/adapter") == {n: c for n, c in expected.items() if n != "config.json"}
    assert [path.name for path in (lora_run / "model").glob("*.safetensors")] == ["model.safetensors"]
    assert not (lora_run / "model/.env").exists() and "old weights" not in (lora_run / "model/README.md").read_text()


def test_no_other_file_of_the_bases_folder_reaches_an_export_or_a_checkpoint(lora_run):
    files = [path for path in lora_run.parent.rglob("*") if path.is_file()]
    assert {"model", "adapter", "best", "out", "policy"} <= {path.parent.name for path in files}
    assert not [path for path in files if path.read_bytes() == b"the user's" or path.is_symlink()]


def test_weights_are_as_readable_as_other_files(lora_run):
    weights = list(lora_run.parent.rglob("*.safetensors"))
    assert {path.parent.name for path in weights} == {"model", "best", "adapter", "out", "policy"}
    assert {path.stat().st_mode & 0o777 for path in weights} == {0o640}
    assert (lora_run.parent / "out").stat().st_mode & 0o777 == 0o750


def test_only_what_the_recipe_changed_differs_even_once_the_base_has_gone(published, tmp_path):
    base, template = shutil.copytree(published[0], tmp_path / "base"), TEMPLATE.replace("<end>", "<unk>")
    (tmp_path / "chat.jinja").write_text(template)
    keys = {"model": {"dtype": "bfloat16"}, "data": {"chat_template": str(tmp_path / "chat.jinja")}}
    run = rlhf.train(merge(live_settings(base, tmp_path, train={"steps": 1}), keys))
    shutil.rmtree(base)
    for folder in (run / "model", export(run, tmp_path / "out")):
        files, expected = small_files(folder), published[1]
        assert {name for name in expected | files if files.get(name) != expected.get(name)} == {
            "chat_template.jinja", "tokenizer_config.json", "generation_config.json",
            "additional_chat_templates/rag.jinja", "chat_template.json",
        }  # fmt: skip
        old = json.loads(expected["tokenizer_config.json"])
        assert json.loads(files["tokenizer_config.json"]) == old | {"chat_template": template}
        assert AutoTokenizer.from_pretrained(folder).chat_template == template
        generation = GenerationConfig.from_pretrained(folder)
        assert (generation.eos_token_id, generation.temperature) == ([WORDS.index("<unk>"), END, 4], 0.6)


@pytest.mark.parametrize("family", ["gemma3", "glm4_moe"])
def test_the_export_command_agrees_with_the_run_on_tensors_that_never_train(tiny, tmp_path, family):
    run = rlhf.train(merge(live_settings(tiny(family), tmp_path, train={"steps": 1}), {"model": {"dtype": "bfloat16"}}))
    base, own, again = (
        load_file(folder / "model.safetensors") for folder in (tiny(family), run / "model", export(run, tmp_path / "o"))
    )
    torch.testing.assert_close(again, own, rtol=0, atol=0)
    fixed = [name for name in base if "vision" in name or "correction_bias" in name]
    assert fixed and all(own[name].equal(base[name]) for name in fixed)


def test_a_head_that_the_bases_files_untie_is_untied_in_the_exports_config(tiny, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, base / "model.safetensors", {"format": "pt"})
    run = rlhf.train(live_settings(base, tmp_path, train={"steps": 1}))
    for folder in (run / "model", export(run, tmp_path / "out")):
        assert json.loads((folder / "config.json").read_text())["tie_word_embeddings"] is False


@pytest.mark.parametrize("name", ["out.partial", "out.old.partial", ".out.partial", ".out.rlhf-export", "out"])
def test_the_export_command_deletes_no_folder_of_the_users(lora_run, tmp_path, name):
    (tmp_path / name / "model").mkdir(parents=True)
    (tmp_path / name / "model/notes.txt").write_text("mine")
    (tmp_path / "out").mkdir(exist_ok=True)
    status, output = run_command("export", lora_run, tmp_path / "out")
    assert (tmp_path / name / "model/notes.txt").read_text() == "mine"
    if name in (".out.rlhf-export", "out"):
        assert status == 2 and f"{name} is in the way" in output
    else:
        assert status == 0 and {path.name for path in tmp_path.iterdir()} == {name, "out"}


@pytest.mark.integration
def test_a_killed_export_is_done_by_the_same_command(lora_run, tmp_path):
    process, deadline = start(command("export", lora_run, tmp_path / "out")), time.monotonic() + 300
    try:
        while not any(tmp_path.glob("*/*/")) and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.002)
        process.send_signal(signal.SIGSTOP)
        status, output = run_command("export", lora_run, tmp_path / "out")
        assert status == 2 and "another export" in output
    finally:
        process.kill()
        process.communicate()
    assert not (tmp_path / "out").exists()
    assert weights_of(export(lora_run, tmp_path / "out")).equal(weights_of(lora_run / "model"))
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
