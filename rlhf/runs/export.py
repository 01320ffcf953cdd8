"""`rlhf export`: a Hugging Face model folder from a checkpoint, an adapter or a quantized model, on one process."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from transformers import AutoModelForSequenceClassification

from rlhf.config.files import read_yaml
from rlhf.config.recipe import ModelConfig
from rlhf.config.stored import CONFIG, VARIABLES, read_stored
from rlhf.models.backbones import skeleton
from rlhf.models.lora.merging import read_adapter
from rlhf.models.lora.tokens import ROWS
from rlhf.models.networks import Network, language_model, network_of, reward_model
from rlhf.models.pretrained import ADAPTER_CONFIG, Pretrained, as_classifier, open_unchecked, quantization
from rlhf.models.weight_io import PublishedLayout, dequantized_weights
from rlhf.runs.checkpoints import MANIFEST, PROMPTS, checkpoint_path, find_checkpoint, read_state, verify_tensors
from rlhf.runs.folder import RunFolder
from rlhf.runs.inputs import fingerprint, weights_checksum
from rlhf.runs.logs import read_evaluations
from rlhf.runs.model_card import Training, write_cards
from rlhf.runs.state import RunState
from rlhf.runs.writing import sync, sync_tree, write_error
from rlhf.runtime.errors import InputError
from rlhf.trainer.recipe_models import loading_dtype
from rlhf.trainer.snapshot import open_snapshot
from rlhf.trainer.weights import NetworkWeights, write_weights

_WEIGHTS_FOLDERS = ("adapter", "policy", "critic")
_CHECKPOINT_EXTRAS = (PROMPTS, VARIABLES)  # a checkpoint reads them if they exist, so an old one's must go
_LOCK = ".rlhf-export.lock"  # also marks a folder as an export's scratch space


def export(source: Path, folder: Path, base_name: str | None = None, dtype_name: str | None = None) -> int | None:
    """Write `source` to `folder` as a Hugging Face model. Return its step if it is a checkpoint, and otherwise None.

    `source` is a checkpoint, a run folder for its newest one, an adapter to merge, or a model to dequantize.
    `base_name` is the path of the run's base model, if that has moved. Raises InputError unless `folder` is new or
    empty.
    """
    checkpoint, dtype = find_checkpoint(source), getattr(torch, dtype_name or "", None)
    if not (checkpoint / MANIFEST).exists() and not (checkpoint / "policy").exists():
        _export_adapter_or_quantized(_open_adapter_or_quantized(source), folder, dtype)
        return None
    state = read_state(checkpoint)
    with replacing_folder(folder) as draft:
        weights, base = _checkpoint_weights(checkpoint, state, base_name, dtype)
        weights.export(draft)
        write_cards(draft, base, _training_of(checkpoint, state))
    return state.step


def _training_of(checkpoint: Path, state: RunState) -> Training:
    """Return what a model card says of a checkpoint. Its results are known only while it lies in its run folder."""
    run, evaluations = RunFolder(checkpoint.absolute().parent.parent), []
    if checkpoint.absolute() == checkpoint_path(run, state.step):
        with suppress(InputError, OSError):  # a damaged log must not keep the weights from their owner
            evaluations = read_evaluations(run.path)
    is_own_loop = not (state.data.position or state.data.fingerprint)  # a `Policy` reads no data itself
    return Training(read_yaml(checkpoint / CONFIG), state.step, evaluations, state.first_step, is_own_loop)


def _checkpoint_weights(
    checkpoint: Path, state: RunState, base_name: str | None, dtype: torch.dtype | None
) -> tuple[NetworkWeights, str]:
    """Load a checkpoint's policy, and return it with the name of the run's base model.

    A checkpoint holds only trained weights, so any others are read from that model.
    """
    settings = read_stored(checkpoint / CONFIG)
    model = ModelConfig.model_validate(settings["model"])
    verify_tensors(checkpoint, under="policy/")
    description = open_unchecked(str(checkpoint / "policy"), "CHECKPOINT")
    dtype = dtype or description.config.dtype
    is_reward_model = settings["algorithm"]["name"] == "reward_model" and "rollout" not in settings
    empty = skeleton(description.config, AutoModelForSequenceClassification if is_reward_model else None)
    network = network_of(empty, description)
    network.layout = PublishedLayout(empty)
    exported = RunFolder(checkpoint.parent.parent).base / "model.name"  # if the run started from a checkpoint
    name = base_name or (str(folder_to_load(exported, bool(model.lora))) if exported.exists() else model.name)
    if model.lora or not network.layout.is_all_trained:
        continues_adapter = bool(model.lora and model.lora.reuse)
        network = _load_base(name, dtype, state, is_reward_model, merges_adapter=not continues_adapter)
        network.source = replace(description, name=name, weights=name, base_name=network.source.base_name)
    if model.lora:
        network.add_adapters(model.lora)
    _load_trained_weights(network, checkpoint / "policy")
    network.rounding_key = state.settle_rounding_key(settings["seed"])
    return NetworkWeights(network, model.lora, dtype), name


def folder_to_load(folder: Path, wants_adapter: bool) -> Path:
    """Return the `adapter/` of the exported model in `folder` if it has one and that is wanted, or else `folder`."""
    return folder / "adapter" if wants_adapter and (folder / "adapter").exists() else folder


def _export_adapter_or_quantized(source: Pretrained, folder: Path, dtype: torch.dtype | None) -> None:
    """Write a quantized model dequantized, or an adapter merged into its base."""
    with replacing_folder(folder) as draft:
        if quantization(source.config):
            write_weights(dequantized_weights(source, dtype or torch.bfloat16), draft)
            source.save_description(draft, dtype or torch.bfloat16)
        else:
            dtype = dtype or (torch.bfloat16 if source.config.dtype == torch.bfloat16 else torch.float32)
            network = _load(source, dtype, is_reward_model=read_adapter(source.name)[0].task_type == "SEQ_CLS")
            NetworkWeights(network.requires_grad_(False), None, dtype).export(draft)
        write_cards(draft, source.base_name, None)


@contextmanager
def replacing_folder(folder: Path, marker: str | None = None) -> Iterator[Path]:
    """Yield a temporary folder to write into, which is flushed and renamed to `folder` when the block ends.

    Raises InputError unless `folder` is new or empty, or holds weights and a file called `marker`. Then it is an
    earlier export or checkpoint: its weights and the files that the draft also has are replaced, and the user's other
    files stay.
    """
    folder = folder.resolve()
    try:
        is_earlier = bool(marker) and (folder / str(marker)).is_file() and any(map(_is_weights, folder.iterdir()))
        if folder.exists() and not is_earlier and (folder.is_file() or any(folder.iterdir())):
            raise InputError(f"{folder} is in the way. Choose a new or empty folder.")
        with _scratch_for(folder) as draft:
            yield draft
            sync_tree(draft)
            if is_earlier:
                _swap_in(draft, folder)
            else:
                draft.rename(folder)  # replaces an empty folder, and fails on any other
            sync(folder.parent)
    except (OSError, SafetensorError) as error:
        raise write_error(folder, error) from None


def _is_weights(path: Path) -> bool:
    return path.name in _WEIGHTS_FOLDERS or path.name.endswith((".safetensors", ".safetensors.index.json"))


def _swap_in(draft: Path, folder: Path) -> None:
    """Replace `folder` by `draft`, and keep the old files that `draft` lacks, except weights.

    The old folder is renamed before it is deleted, so a kill at any moment loses no file.
    """
    old = folder.rename(tempfile.mkdtemp(prefix=f"{folder.name}.replaced-", dir=folder.parent))
    draft.rename(folder)
    for path in old.iterdir():
        if not _is_weights(path) and path.name not in _CHECKPOINT_EXTRAS and not os.path.lexists(folder / path.name):
            path.rename(folder / path.name)
    shutil.rmtree(old)


@contextmanager
def _scratch_for(folder: Path) -> Iterator[Path]:
    """Yield an empty draft folder inside a locked, hidden folder beside `folder`, and delete both afterwards.

    What a killed export left there is cleared. Raises InputError if another export holds the lock.
    """
    scratch = folder.with_name(f".{folder.name}.rlhf-export")
    draft = scratch / "model"
    scratch.mkdir(parents=True, exist_ok=True)
    if not (scratch / _LOCK).exists() and any(scratch.iterdir()):
        raise InputError(f"{scratch} is in the way, and no export made it. Move it, or choose another folder.")
    with (scratch / _LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{folder} is being written by another export. Choose another folder.") from None
        try:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            yield draft
        finally:
            with suppress(OSError):  # the lock file goes last, so that any leftover is still marked as an export's
                if draft.exists():
                    shutil.rmtree(draft)
                (scratch / _LOCK).unlink()
                lock.close()  # NFS keeps a placeholder for a deleted file that is open
                scratch.rmdir()


def _load(source: Pretrained, dtype: torch.dtype, is_reward_model: bool) -> Network:
    """Load a model as training does, so that the tensors that it never changes keep the dtypes of their files."""
    if is_reward_model:
        return reward_model(as_classifier(source), loading_dtype(dtype))
    return language_model(source, loading_dtype(dtype))


def _load_base(name: str, dtype: torch.dtype, state: RunState, is_reward_model: bool, merges_adapter: bool) -> Network:
    """Load a run's base model. Raise InputError if its weights are not those that `state` has recorded."""
    advice = "Say where the run's base model is with --base."
    try:
        base = _load(replace(open_unchecked(name, "model.name"), merges_adapter=merges_adapter), dtype, is_reward_model)
    except InputError as error:
        raise InputError(f"{error}\n{advice}") from None
    for hash_weights, recorded in ((fingerprint, state.bases), (weights_checksum, state.base_checksums)):
        if "model.name" in recorded and hash_weights(name) not in (None, recorded["model.name"]):
            raise InputError(f"{name} holds other weights than the run was trained on. {advice}")
    return base


def _load_trained_weights(network: Network, snapshot: Path) -> None:
    """Put a snapshot's weights into `network`. They stay memory-mapped, and are not copied."""
    files = open_snapshot(snapshot)
    stored = {
        key.removeprefix("weight/"): file.get_tensor(key) for key, file in files.items() if key.startswith("weight/")
    }
    # A tied head is stored once, unless the base's files untied it.
    for name in ("weight", ROWS):
        parameter = getattr(network.lm_head, name, None)
        if parameter is not None and parameter.requires_grad and f"lm_head.{name}" not in stored:
            delattr(network.lm_head, name)
    network.load_state_dict(stored, strict=False, assign=True)


def _open_adapter_or_quantized(source: Path) -> Pretrained:
    """Open `source`, and raise InputError unless it is an adapter that can be merged, or a quantized model."""
    try:
        model = open_unchecked(str(source), "CHECKPOINT")
    except InputError:
        if (source / ADAPTER_CONFIG).exists():
            raise
    else:
        if model.has_adapter and quantization(model.config):
            raise InputError(f"the adapter in {source} cannot be merged into {model.base_name}, which is quantized.")
        if model.has_adapter or quantization(model.config):
            return model
    raise InputError(
        f"{source} is not a checkpoint, such as RUN/checkpoints/step-000050, a run that has one, an adapter, or a "
        "quantized model"
    )
