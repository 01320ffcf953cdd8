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

from rlhf.config.recipe import ModelConfig
from rlhf.config.stored import VARIABLES, read_stored
from rlhf.models.backbones import skeleton
from rlhf.models.lora.merging import read_adapter
from rlhf.models.lora.tokens import ROWS
from rlhf.models.networks import Network, language_model, network_of, reward_model
from rlhf.models.pretrained import ADAPTER_CONFIG, Pretrained, as_classifier, open_unchecked, quantization
from rlhf.models.weight_io import PublishedLayout, dequantized_weights
from rlhf.runs.checkpoints import PROMPTS, find_checkpoint, read_state, verify_tensors
from rlhf.runs.folder import RunFolder
from rlhf.runs.inputs import fingerprint, weights_checksum
from rlhf.runs.state import RunState
from rlhf.runs.writing import sync
from rlhf.runtime.errors import InputError, RunError, first_line
from rlhf.trainer.recipe_models import loading_dtype
from rlhf.trainer.snapshot import open_snapshot
from rlhf.trainer.weights import NetworkWeights, write_weights

_WEIGHTS_FOLDERS = ("adapter", "policy", "critic")
_CHECKPOINT_EXTRAS = (PROMPTS, VARIABLES)  # a checkpoint reads them if they exist, so an old one's must go
_LOCK = ".rlhf-export.lock"  # also marks a folder as an export's scratch space


def export(source: Path, folder: Path, base_name: str | None = None, dtype_name: str | None = None) -> int | None:
    """`source` is a checkpoint, or a run folder for its newest. Returns its step, or None for any other source.

    `base_name` is where the run's base model now lies.
    """
    checkpoint, dtype = find_checkpoint(source), getattr(torch, dtype_name or "", None)
    if not (checkpoint / "state.json").exists() and not (checkpoint / "policy").exists():
        _export_plain(_open_adapter_or_quantized(source), folder, dtype)
        return None
    state = read_state(checkpoint)
    with replacing_folder(folder) as draft:
        settings = read_stored(checkpoint / "config.yaml")
        model = ModelConfig.model_validate(settings["model"])
        verify_tensors(checkpoint, under="policy/")
        description = open_unchecked(str(checkpoint / "policy"), "CHECKPOINT")
        dtype = dtype or description.config.dtype
        scores = settings["algorithm"]["name"] == "reward_model" and "rollout" not in settings
        shell = skeleton(description.config, AutoModelForSequenceClassification if scores else None)
        network = network_of(shell, description)
        network.layout = PublishedLayout(shell)
        if model.lora or not network.layout.is_all_trained:  # a checkpoint holds only what is trained
            own = RunFolder(str(checkpoint.parent.parent)).base / "model.name"
            name = base_name or (str(exported_start(own, bool(model.lora))) if own.exists() else model.name)
            reuses = bool(model.lora and model.lora.reuse)
            network = _load_base(name, dtype, state, scores, merges_adapter=not reuses)
            network.source = replace(description, name=name, weights=name, base_name=network.source.base_name)
        if model.lora:
            network.add_adapters(model.lora)
        _restore(network, checkpoint / "policy")
        network.rounding_key = state.settle_rounding_key(settings["seed"])
        NetworkWeights(network, model.lora, dtype).export(draft)
    return state.step


def exported_start(folder: Path, wants_adapter: bool) -> Path:
    """What a run loads of a checkpoint that it starts from, once that is exported to `folder`."""
    return folder / "adapter" if wants_adapter and (folder / "adapter").exists() else folder


def _export_plain(source: Pretrained, folder: Path, dtype: torch.dtype | None) -> None:
    """Write a quantized model widened, or an adapter merged into its base."""
    with replacing_folder(folder) as draft:
        if quantization(source.config):
            write_weights(dequantized_weights(source, dtype or torch.bfloat16), draft)
            source.save_description(draft, dtype or torch.bfloat16)
        else:
            dtype = dtype or (torch.bfloat16 if source.config.dtype == torch.bfloat16 else torch.float32)
            network = _load(source, dtype, scores=read_adapter(source.name)[0].task_type == "SEQ_CLS")
            NetworkWeights(network.requires_grad_(False), None, dtype).export(draft)


@contextmanager
def replacing_folder(folder: Path, marker: str | None = None) -> Iterator[Path]:
    """Yield a draft, which becomes `folder` once it is whole and on the disk.

    `folder` must be new or empty, unless it holds a file called `marker` and weights. Then it is an earlier export or
    checkpoint: what the draft has anew is replaced, as are all its weights, and the user's other files stay.
    """
    folder = folder.resolve()
    try:
        is_earlier = bool(marker) and (folder / str(marker)).is_file() and any(map(_is_weights, folder.iterdir()))
        if folder.exists() and not is_earlier and (folder.is_file() or any(folder.iterdir())):
            raise InputError(f"{folder} is in the way. Choose a new or empty folder.")
        with _scratch_for(folder) as draft:
            yield draft
            for path in (*draft.rglob("*"), draft):
                sync(path)
            if is_earlier:
                _swap_in(draft, folder)
            else:
                draft.rename(folder)  # replaces an empty folder, and fails on any other
            sync(folder.parent)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise RunError(f"{folder} could not be written: {cause}.") from None


def _is_weights(path: Path) -> bool:
    return path.name in _WEIGHTS_FOLDERS or path.name.endswith((".safetensors", ".safetensors.index.json"))


def _swap_in(draft: Path, folder: Path) -> None:
    """Replace `folder` by `draft`, keeping the files that only it has, but for weights. A kill loses neither."""
    old = folder.rename(tempfile.mkdtemp(prefix=f"{folder.name}.replaced-", dir=folder.parent))
    draft.rename(folder)
    for path in old.iterdir():
        if not _is_weights(path) and path.name not in _CHECKPOINT_EXTRAS and not os.path.lexists(folder / path.name):
            path.rename(folder / path.name)
    shutil.rmtree(old)


@contextmanager
def _scratch_for(folder: Path) -> Iterator[Path]:
    """Yield an empty folder beside `folder`. What a killed export left there is known by its lock file, and deleted."""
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
            with suppress(OSError):  # the lock goes last, so that whatever stays is still known as an export's
                if draft.exists():
                    shutil.rmtree(draft)
                (scratch / _LOCK).unlink()
                lock.close()  # or NFS keeps a file in its place
                scratch.rmdir()


def _load(source: Pretrained, dtype: torch.dtype, scores: bool) -> Network:
    """Load a model as training does, so that the tensors that it never changes keep the dtypes of their files."""
    if scores:
        return reward_model(as_classifier(source), loading_dtype(dtype))
    return language_model(source, loading_dtype(dtype))


def _load_base(name: str, dtype: torch.dtype, state: RunState, scores: bool, merges_adapter: bool) -> Network:
    advice = "Say where the run's base model is with --base."
    try:
        base = _load(replace(open_unchecked(name, "model.name"), merges_adapter=merges_adapter), dtype, scores)
    except InputError as error:
        raise InputError(f"{error}\n{advice}") from None
    for measure, recorded in ((fingerprint, state.bases), (weights_checksum, state.base_checksums)):
        if "model.name" in recorded and measure(name) not in (None, recorded["model.name"]):
            raise InputError(f"{name} holds other weights than the run was trained on. {advice}")
    return base


def _restore(network: Network, snapshot: Path) -> None:
    """The tensors stay in their mapped files."""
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
