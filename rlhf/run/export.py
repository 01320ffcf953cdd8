"""`rlhf export`: a Hugging Face model folder from a checkpoint, on one process."""

import shutil
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM

from rlhf.config.bounded_yaml import read_yaml
from rlhf.config.recipe import ModelConfig
from rlhf.errors import InputError
from rlhf.run.checkpoints import list_checkpoints, read_state
from rlhf.run.folder import RunFolder, partial, publish
from rlhf.training.pretrained import open_pretrained
from rlhf.training.snapshot import open_snapshot
from rlhf.training.weights import merged, write_adapter, write_weights


def export(source: Path, folder: Path) -> int:
    """`source` is a checkpoint, or a run folder for its newest. Returns the checkpoint's step."""
    checkpoint = (list_checkpoints(RunFolder(str(source))) or [source])[-1]
    if not (checkpoint / "state.json").exists():
        raise InputError(f"{source} is not a checkpoint, such as RUN/checkpoints/step-000050, or a run that has one")
    step = read_state(checkpoint).step
    folder = folder.resolve()
    if partial(folder).exists() or (folder.exists() and (folder.is_file() or any(folder.iterdir()))):
        raise InputError(
            f"{folder if folder.exists() else partial(folder)} is in the way. Choose a new or empty folder."
        )
    model = ModelConfig.model_validate(read_yaml(checkpoint / "config.yaml")["model"])
    description = open_pretrained(str(checkpoint / "policy"), "CHECKPOINT")
    dtype, files = description.config.dtype, open_snapshot(checkpoint / "policy")
    keys = [key for key in files if key.startswith("weight/")]
    weights: Any = ((key.removeprefix("weight/"), files[key].get_tensor(key).to(dtype)) for key in keys)

    draft = partial(folder)
    draft.mkdir(parents=True)
    try:
        if model.lora:
            adapters = {name.replace(".default", ""): tensor for name, tensor in weights}
            write_adapter(adapters, model.lora, model.name, draft / "adapter")
            base = AutoModelForCausalLM.from_pretrained(open_pretrained(model.name, "model.name").name, dtype=dtype)
            weights = (
                (name, merged(name, weight.data, adapters, model.lora)) for name, weight in base.named_parameters()
            )
        description.save_description(draft, dtype)
        write_weights(weights, draft)
        publish(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return step
