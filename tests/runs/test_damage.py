"""A checkpoint that is not as it was written is refused, and nothing in the run folder changes."""

import json
import random
import shutil
import subprocess

import pytest

import rlhf
from rlhf.cli import main
from rlhf.runs.checkpoints import read_state, verify_tensors
from tests.support.runs import ROOT, command, finish, live_settings, merge, start, train, write_recipe

TENSORS = "policy/state-00000.safetensors"
DAMAGE = {
    "a zeroed header": (TENSORS, lambda content: bytes(64) + content[64:]),
    "a short file": (TENSORS, lambda content: content[:-1]),
    "a missing file": ("critic/state-00000.safetensors", None),
    "an empty recipe": ("config.yaml", lambda _: b""),
    "a zeroed recipe": ("config.yaml", lambda content: bytes(len(content))),
    "half a recipe": ("config.yaml", lambda content: content[: content.index(b"\noptimizer:")]),
    "a missing recipe": ("config.yaml", None),
    "a state of null": ("state.json", lambda _: b"null"),
    "a state with a null": ("state.json", lambda content: json.dumps(json.loads(content) | {"files": None}).encode()),
    "a missing state": ("state.json", None),
    "no running statistics": ("state.json", lambda content: content.replace(b'"running"', b'"lost"')),
    "a critic of another step": ("critic/step", lambda _: b"7"),
}
ONLY_CHECKSUMS_SHOW = {
    "a zeroed half": (TENSORS, lambda content: content[: len(content) // 2].ljust(len(content), b"\0")),
    "another place in the data": ("state.json", lambda content: content.replace(b'"position": 4', b'"position": 6')),
    "another tokenizer": ("policy/tokenizer.json", lambda content: content + b" "),
}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("version", "damage"), [*((1, name) for name in DAMAGE), *((2, name) for name in DAMAGE | ONLY_CHECKSUMS_SHOW)]
)
def test_the_refusal_names_the_file_and_the_older_checkpoint(tmp_path, monkeypatch, capsys, version, damage):
    copy = shutil.copytree(ROOT / f"tests/runs/released/format-{version}", tmp_path / "copy")
    monkeypatch.chdir(copy)
    newest = copy / "run/checkpoints/step-000002"
    shutil.copytree(newest, newest.with_name("step-000001"))
    name, spoil = (DAMAGE | ONLY_CHECKSUMS_SHOW)[damage]
    if spoil:
        (newest / name).write_bytes(spoil((newest / name).read_bytes()))
    else:
        (newest / name).unlink()
    before = contents(copy / "run")
    for arguments in (["train", "run/config.yaml", "train.steps=4"], ["export", "run", "exported"]):
        assert main(arguments) == 2
        [line] = capsys.readouterr().err.splitlines()
        assert f"step-000002 is not a whole checkpoint: {name}: " in line and line.endswith("step-000001.")
    assert contents(copy / "run") == before and not list(copy.glob("exported*"))


@pytest.mark.integration
def test_any_flipped_bit_is_found_by_exactly_one_rank(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("rlhf.trainer.snapshot.FILE_BYTES", 2**14)
    settings = live_settings(tiny(), tmp_path, train={"steps": 2, "checkpoint_every": 1})
    train(settings)
    checkpoint, rng = tmp_path / "run/checkpoints/step-000002", random.Random(0)

    def refuses(check, *arguments):
        try:
            check(checkpoint, *arguments)
        except rlhf.InputError:
            return True
        return False

    files = contents(checkpoint)
    assert len([path for path in files if path.suffix == ".safetensors"]) > 6
    for path, content in files.items():
        at = rng.choice([index for index, byte in enumerate(content[:5000]) if byte not in b" \n"])
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        assert refuses(read_state) or sum(refuses(verify_tensors, rank, 3) for rank in range(3)) == 1, path
        path.write_bytes(content)

    (checkpoint / TENSORS).write_bytes(b"")
    with pytest.raises(rlhf.InputError, match=r"Move it away to go back to .*step-000001"):
        train(settings)
    checkpoint.rename(tmp_path / "damaged")
    assert [row["step"] for row in train(settings)] == [1, 2]
    assert contents(checkpoint) == files


@pytest.mark.slow
def test_damage_in_the_second_ranks_share_stops_both(tiny, tmp_path):
    settings = live_settings(tiny(), tmp_path, algorithm={"name": "ppo"})
    train(merge(settings, {"train": {"steps": 2}}))
    path = tmp_path / "run/checkpoints/step-000002" / TENSORS  # the critic's file is the first rank's
    path.write_bytes(path.read_bytes()[:-100] + bytes([1]) * 100)
    status, output = finish(start(command("train", write_recipe(tmp_path / "recipe.yaml", settings), "--gpus", 2)))
    [line] = output.splitlines()
    assert status == 2 and f"{TENSORS}: its checksum has changed. There is no older one." in line


def test_checksums_are_the_crc_32_that_gzip_computes():
    checkpoint = ROOT / "tests/runs/released/format-2/run/checkpoints/step-000002"
    packed = subprocess.run(["gzip", "-c", checkpoint / TENSORS], capture_output=True, check=True).stdout
    assert json.loads((checkpoint / "state.json").read_text())["checksums"][TENSORS] == packed[-8:-4][::-1].hex()


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "state.json").write_text('{"format_version": 99}')
    with pytest.raises(rlhf.InputError, match="Upgrade"):
        read_state(tmp_path)


def test_logs_with_no_checkpoint_and_no_recipe_are_left_alone(tiny, tmp_path):
    settings = live_settings(tiny(), tmp_path, train={"steps": 1})
    train(settings)
    for name in ("checkpoints", "model"):
        shutil.rmtree(tmp_path / "run" / name)
    (tmp_path / "run/config.yaml").write_text("")
    with pytest.raises(rlhf.InputError, match=r"no whole config\.yaml"):
        train(settings)
