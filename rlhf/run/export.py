"""`rlhf export`: a Hugging Face model folder from a checkpoint or a quantized model, on one process."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification

from rlhf.config.bounded_yaml import read_yaml
from rlhf.config.recipe import ModelConfig
from rlhf.models.backbones import skeleton
from rlhf.models.classifier import as_classifier
from rlhf.models.networks import Network, language_model, network_of, reward_model
from rlhf.models.pretrained import Pretrained, open_unchecked
from rlhf.models.published import PublishedLayout
from rlhf.models.support import quantization
from rlhf.models.widening import widened
from rlhf.run.bases import fingerprint
from rlhf.run.checkpoints import list_checkpoints, read_state
from rlhf.run.folder import RunFolder, drafting, partial, publish
from rlhf.run.integrity import verify_tensors
from rlhf.runtime.errors import InputError
from rlhf.training.snapshot import open_snapshot
from rlhf.training.weights import NetworkWeights, write_weights


def export(source: Path, folder: Path, base_name: str | None = None, dtype_name: str | None = None) -> int | None:
    """`source` is a checkpoint, or a run folder for its newest. Returns its step, or None for a quantized model.

    `base_name` is where the run's base model now lies.
    """
    checkpoint, dtype = (
        (list_checkpoints(RunFolder(str(source))) or [source])[-1],
        getattr(torch, dtype_name or "", None),
    )
    if not (checkpoint / "state.json").exists() and not (checkpoint / "policy").exists():
        quantized = _open_quantized(source)
        with _writing(folder) as draft:
            write_weights(widened(quantized, dtype or torch.bfloat16), draft)
            quantized.save_description(draft, dtype or torch.bfloat16)
        return None
    state = read_state(checkpoint)
    with _writing(folder) as draft:
        settings = read_yaml(checkpoint / "config.yaml")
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
            network = _load_base(name, dtype, state.bases.get("model.name"), scores, merges_adapter=not reuses)
            network.source = replace(description, name=network.source.base_name, weights=network.source.base_name)
        if model.lora:
            network.add_adapters(model.lora)
        _restore(network, checkpoint / "policy")
        network.rounding_key = state.settle_rounding_key(settings["seed"])
        NetworkWeights(network, model.lora, dtype).export(draft)
    return state.step


def exported_start(folder: Path, wants_adapter: bool) -> Path:
    """What a run loads of a checkpoint that it starts from, once that is exported to `folder`."""
    return folder / "adapter" if wants_adapter and (folder / "adapter").exists() else folder


@contextmanager
def _writing(folder: Path) -> Iterator[Path]:
    folder = folder.resolve()
    if partial(folder).exists() or (folder.exists() and (folder.is_file() or any(folder.iterdir()))):
        raise InputError(
            f"{folder if folder.exists() else partial(folder)} is in the way. Choose a new or empty folder."
        )
    with drafting(folder) as draft, ExitStack() as stack:
        draft.mkdir(parents=True)
        stack.callback(shutil.rmtree, draft, ignore_errors=True)
        yield draft
        publish(folder)


def _load_base(name: str, dtype: torch.dtype, recorded: str | None, scores: bool, merges_adapter: bool) -> Network:
    advice = "Say where the run's base model is with --base."
    try:
        source = replace(open_unchecked(name, "model.name"), merges_adapter=merges_adapter)
        base = reward_model(as_classifier(source), dtype) if scores else language_model(source, dtype)
    except InputError as error:
        raise InputError(f"{error}\n{advice}") from None
    if recorded and fingerprint(name) not in (None, recorded):
        raise InputError(f"{name} holds other weights than the run was trained on. {advice}")
    return base


def _restore(network: Network, snapshot: Path) -> None:
    """The tensors stay in their mapped files."""
    files = open_snapshot(snapshot)
    stored = {
        key.removeprefix("weight/"): file.get_tensor(key) for key, file in files.items() if key.startswith("weight/")
    }
    # A tied head is stored once, unless the base's files untied it.
    if "lm_head.weight" not in stored and network.lm_head.weight.requires_grad:
        del network.lm_head.weight
    network.load_state_dict(stored, strict=False, assign=True)


def _open_quantized(source: Path) -> Pretrained:
    with suppress(InputError):
        if quantization((model := open_unchecked(str(source), "CHECKPOINT")).config):
            return model
    raise InputError(
        f"{source} is not a checkpoint, such as RUN/checkpoints/step-000050, a run that has one, or a quantized model"
    )
