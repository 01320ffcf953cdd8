"""A trained model's float32 weights and AdamW moments as whole tensors, which any number of ranks can load."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from rlhf.models.weight_io import buckets, default_permissions
from rlhf.runtime.fingerprints import file_checksum
from rlhf.trainer.engine import PassSettings, ShardedModel, Work

FILE_BYTES = 2**28
MOMENTS = ("exp_avg", "exp_avg_sq")

Reader = Callable[[Any, str | None], Tensor]  # gives a parameter's whole weight, or the moment that is named


def save_snapshot(model: ShardedModel, folder: Path) -> dict[str, str]:
    """Write the trained float32 weights and AdamW moments into `folder`, and return this rank's {file: checksum}.

    The ranks take turns, and each writes its file in the background while the next ones are gathered.
    Every rank must call it, and `folder` must exist. Frozen weights are not saved.
    """
    files: dict[str, Future[str]] = {}
    with ThreadPoolExecutor(1) as writer:
        writing: Future[str] | None = None
        for name, tensors in own_files(model):
            # `exception` waits for the last file. After a failed write this rank writes no more, but it
            # still joins the gathers, or the others would hang.
            if not (writing and writing.exception()):
                writing = files[name] = writer.submit(write_file, tensors, folder / name)
    model.topology.gather(None)  # once one rank has raised, another that is still writing would be taken for stuck
    return {name: written.result() for name, written in files.items()}


def own_files(model: ShardedModel) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yield the name and the tensors of each file of a snapshot that this rank writes. They may be the live tensors.

    Every rank must iterate to the end, since all ranks gather every tensor.
    """
    return _own_files(model, model.backend.read)


def own_file_sizes(model: ShardedModel) -> dict[str, int]:
    """Return the number of float32 elements in each of `own_files`, by name, without gathering anything."""

    def read_shape(parameter: Any, moment: str | None) -> Tensor:
        return torch.empty(_whole_shape(parameter), dtype=torch.float32, device="meta")

    return {name: sum(map(torch.numel, tensors.values())) for name, tensors in _own_files(model, read_shape)}


def load_snapshot(model: ShardedModel, folder: Path, updates: int) -> None:
    """Set a model's weights and optimizer state from a snapshot that was made after `updates` optimizer steps.

    Every rank must call it. Any accumulated gradient is discarded.
    """
    assert model.optimizer is not None
    files = open_snapshot(folder)
    model.discard_gradient()
    for name, parameter in _trained(model):
        model.backend.write(parameter, None, files[f"weight/{name}"].get_tensor(f"weight/{name}"))
    # An update that changes nothing spreads the master weights to the network, and makes AdamW allocate its state.
    model.forward_backward([Work()], PassSettings())
    model.optim_step(0.0)
    for name, parameter in _trained(model):
        for moment in MOMENTS if _has_moments(model) else ():
            if (key := f"{moment}/{name}") in files:
                model.backend.write(parameter, moment, files[key].get_tensor(key))
            else:  # it was saved before its first update, or by SGD
                model.backend.write(parameter, moment, torch.zeros(_whole_shape(parameter)))
    for state in model.optimizer.state.values():
        if "step" in state:
            state["step"].fill_(updates)


def snapshot_mismatch(model: ShardedModel, folder: Path) -> str | None:
    """Describe the first weight whose name or shape differs between a snapshot and what `model` trains, or None."""
    keys = {key: file for key, file in open_snapshot(folder).items() if key.startswith("weight/")}
    stored = {key.removeprefix("weight/"): file.get_slice(key).get_shape() for key, file in keys.items()}
    trained = {name: _whole_shape(parameter) for name, parameter in _trained(model)}
    for name in (*trained, *stored):
        if stored.get(name) != trained.get(name):
            return f"{name} is {stored.get(name, 'missing')} there, and {trained.get(name, 'not trained')} here"
    return None


def open_snapshot(folder: Path) -> dict[str, Any]:
    """Map the key of each tensor in a snapshot to the open file that holds it."""
    files = [safe_open(path, "pt") for path in sorted(folder.glob("state-*.safetensors"))]
    return {key: file for file in files for key in file.keys()}  # noqa: SIM118


def _trained(model: ShardedModel) -> list[tuple[str, Any]]:
    return [(name, parameter) for name, parameter in model.network.named_parameters() if parameter.requires_grad]


def _has_moments(model: ShardedModel) -> bool:
    return model.optimizer is not None and any(MOMENTS[0] in state for state in model.optimizer.state.values())


def _whole_shape(parameter: Any) -> list[int]:
    return list(getattr(parameter, "ds_shape", parameter.shape))


def _own_files(model: ShardedModel, read: Reader) -> Iterator[tuple[str, dict[str, Tensor]]]:
    topology = model.topology
    for number, bucket in enumerate(buckets(_whole_tensors(model, read), FILE_BYTES)):
        if number % topology.world_size == topology.rank:
            yield f"state-{number:05}.safetensors", dict(bucket)


def _whole_tensors(model: ShardedModel, read: Reader) -> Iterator[tuple[str, Tensor]]:
    """Read and yield each trained parameter's float32 weight and moments, with their keys in a snapshot."""
    has_moments = _has_moments(model)
    for name, parameter in _trained(model):
        yield f"weight/{name}", read(parameter, None)
        for moment in MOMENTS if has_moments else ():
            yield f"{moment}/{name}", read(parameter, moment)


def write_file(tensors: dict[str, Tensor], path: Path) -> str:
    """Write one file of a snapshot, flush it to disk, and return its checksum."""
    with default_permissions(path):
        save_file({key: tensor.detach().contiguous() for key, tensor in tensors.items()}, path)
    checksum = file_checksum(path)  # while the file is still in the system's cache
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return checksum
