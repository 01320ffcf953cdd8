"""Reading and writing weights: the published checkpoint's layout, dequantization, and transfer in buckets."""

import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rlhf.models.hub import local_folder, weight_files
from rlhf.models.pretrained import Pretrained, quantization
from rlhf.runtime.errors import InputError

NamedTensor = tuple[str, Tensor]


class PublishedLayout:
    """The mapping from a network's tensors to the names and layout of the checkpoint that it was loaded from.

    It also keeps the checkpoint's untrained tensors, such as a vision tower, so that an export is complete. Build it
    from the whole transformers model, before adapters or ZeRO change that. `location` is the checkpoint's folder or hub
    name.
    """

    def __init__(self, model: Any, location: str | None = None) -> None:
        backbone, head = model.get_decoder(), model.get_output_embeddings() or model.score
        paths = {module: path for path, module in model.named_modules()}
        self._model, self._paths = model, {"model": paths[backbone], "lm_head": paths[head]}
        trained = {*backbone.parameters(), head.weight}
        fixed = {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if tensor not in trained}
        self.buffers = {name: tensor for name, tensor in fixed.items() if name.startswith(f"{paths[backbone]}.")}
        self._towers = {name: tensor.data for name, tensor in fixed.items() if name not in self.buffers}
        # Transformers skips some tensors at loading, such as a multi-token prediction head. A classifier needs none.
        ignored = () if hasattr(model, "score") else model._keys_to_ignore_on_load_unexpected
        self._skipped_pattern = "|".join(ignored or ())
        # The files stay open, so the folder may be deleted while the run lasts.
        self._files = []
        with suppress(FileNotFoundError):
            files = weight_files(local_folder(location)) if location and self._skipped_pattern else []
            self._files = [safe_open(path, "pt") for path in files if path.suffix == ".safetensors"]

    @property
    def is_all_trained(self) -> bool:
        """True if the checkpoint holds only trained tensors: no buffers, vision tower or tensors skipped at loading."""
        return not (self.buffers or self._towers or self._skipped_pattern)

    def whole_name(self, name: str) -> str:
        """Translate a name in the network ("model.…" or "lm_head.…") to its name in the whole transformers model."""
        first, _, rest = name.partition(".")
        return f"{self._paths[first]}.{rest}"

    def convert(self, weights: Iterable[NamedTensor]) -> Iterator[NamedTensor]:
        """Convert tensors from transformers' in-memory layout to the one on disk, where experts may be unstacked."""
        for _, layer in itertools.groupby(weights, key=lambda item: re.sub(r"(\.\d+)\..*", r"\1", item[0])):
            yield from revert_weight_conversion(self._model, dict(layer)).items()

    def completed(self, converted: Iterable[NamedTensor]) -> Iterator[NamedTensor]:
        """Yield the `converted` tensors, then the checkpoint's other tensors that the text model never uses."""
        written = set()
        for name, tensor in itertools.chain(converted, self.convert(self._towers.items())):
            written.add(name)
            yield name, tensor
        for file in self._files:
            names = [name for name in file.keys() if name not in written and re.search(self._skipped_pattern, name)]  # noqa: SIM118
            yield from ((name, file.get_tensor(name)) for name in names)


def dequantized_weights(source: Pretrained, dtype: torch.dtype) -> Iterator[NamedTensor]:
    """Yield an MXFP4 or block-FP8 checkpoint's tensors in `dtype`, one at a time, so it need not fit in memory."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    settings, name = quantization(source.config) or {}, source.weights
    method, block = settings.get("quant_method"), settings.get("weight_block_size")
    if method != "mxfp4" and not (method == "fp8" and block):
        raise InputError(f"{source.name} is quantized by {method}. Only MXFP4, and FP8 in blocks, can be dequantized.")
    folder = name if Path(name).is_dir() else snapshot_download(name, allow_patterns="model*.safetensors*")
    opened = [safe_open(path, "pt") for path in weight_files(Path(folder))]
    files = {key: file for file in opened for key in file.keys()}  # noqa: SIM118

    def read(key: str) -> torch.Tensor:
        return files[key].get_tensor(key)

    for key in files:
        if key.endswith("_blocks"):
            weight_name = key.removesuffix("_blocks")
            yield weight_name, convert_moe_packed_tensors(read(key), read(f"{weight_name}_scales"), dtype=dtype).cpu()
        elif block and f"{key}_scale_inv" in files:
            weight, scales = read(key).float(), read(f"{key}_scale_inv").float()
            # Transformers' own dequantization fails on DeepSeek's matrices, whose last block is not whole.
            rows, columns = (torch.arange(size) // step for size, step in zip(weight.shape[-2:], block, strict=True))
            yield key, (weight * scales[..., rows, :][..., columns]).to(dtype)
        elif not key.endswith(("_scales", "_scale_inv")):
            yield key, read(key)


def buckets(named: Iterable[tuple[str, Any]], limit: int) -> Iterator[list[tuple[str, Any]]]:
    """Group consecutive named tensors into lists, each of which ends once it reaches `limit` bytes.

    A parameter that ZeRO-3 has partitioned counts with its whole size.
    """
    bucket, size = [], 0
    for name, tensor in named:
        bucket.append((name, tensor))
        size += getattr(tensor, "ds_numel", tensor.numel()) * tensor.element_size()
        if size >= limit:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket


@contextmanager
def default_permissions(path: Path) -> Iterator[Path]:
    """Give the file that is written to `path` inside the block the default mode. safetensors would make it private."""
    path.touch()
    mode = path.stat().st_mode
    yield path
    if path.stat().st_mode != mode:  # a file system without modes may refuse the call
        path.chmod(mode)
