"""Opens a pretrained model's small files, and refuses what this trainer would get wrong, before weights load."""

import atexit
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, cached_file

from rlhf.models.backbones import is_wrapper
from rlhf.models.families import Family, family_of
from rlhf.models.hub import described_in
from rlhf.models.support import context_length, refuse_unsupported
from rlhf.runtime.errors import InputError, first_line

ADAPTER_CONFIG = "adapter_config.json"
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


@dataclass(frozen=True)
class Pretrained:
    name: str
    weights: str  # a folder or hub name with the weights and no adapter
    config: Any
    tokenizer: Any
    generation_config: GenerationConfig
    files: dict[str, bytes]  # config.json as it is written, and a vision tower's settings
    merges_adapter: bool = True  # at loading; otherwise that adapter is trained further

    @property
    def has_adapter(self) -> bool:
        return self.weights != self.name

    @property
    def base_name(self) -> str:
        """What an adapter that is trained on this model applies to."""
        return self.name if Path(self.name, CONFIG_NAME).exists() else self.weights

    @property
    def is_classifier(self) -> bool:
        return any(name.endswith("ForSequenceClassification") for name in self.config.architectures or ())

    @property
    def family(self) -> Family:
        return family_of(self.config)

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def vocabulary(self) -> int:
        return self.text_config.vocab_size

    @property
    def context(self) -> int:
        return context_length(self.text_config)

    @property
    def stop_tokens(self) -> frozenset[int]:
        holders = (self.generation_config, self.config, self.text_config, self.tokenizer)
        listed = (getattr(holder, "eos_token_id", None) for holder in holders)
        return frozenset(
            token for ids in listed for token in (ids if isinstance(ids, list) else [ids]) if token is not None
        )

    def stop_at(self, token: str) -> None:
        """A base model's chat template may end a turn with a token at which it would not stop."""
        own = self.generation_config.eos_token_id
        if (number := self.tokenizer.convert_tokens_to_ids(token)) not in (own if isinstance(own, list) else [own]):
            self.generation_config.eos_token_id = sorted({number, *self.stop_tokens})
            self.generation_config._from_model_config = False  # or transformers takes config.json's in its place

    def save_description(self, folder: Path, dtype: torch.dtype) -> None:
        """Everything of a model folder but its weights. The config keeps its keys, for whatever read the base."""
        name, config = str(dtype).removeprefix("torch."), json.loads(self.files[CONFIG_NAME])
        if "torch_dtype" not in config:
            config["dtype"] = name
        for section in (config, *(config.get(key) or {} for key in self.config.sub_configs)):
            section |= {key: name for key in ("dtype", "torch_dtype") if key in section}
        config.pop("quantization_config", None)
        for file, content in (self.files | {CONFIG_NAME: f"{json.dumps(config, indent=2)}\n".encode()}).items():
            (folder / file).write_bytes(content)
        self.generation_config.to_json_file(folder / GENERATION_CONFIG_NAME)
        self.tokenizer.save_pretrained(folder)


def open_pretrained(name: str, key: str, unlisted: bool = False) -> Pretrained:
    """`key` is the recipe key that holds `name`, for messages."""
    if Path(name, "checkpoints").is_dir() and not Path(name, CONFIG_NAME).exists():
        raise InputError(f"{key}={name} is a run folder. Name its model/, its best/, or a folder in its checkpoints/.")
    name = described_in(name)
    with _blaming(name, key):
        weights = locate_weights(name)
        refuse_unsupported(AutoConfig.from_pretrained(weights, trust_remote_code=False), name, key, unlisted)
        return _open(name, weights)


def open_unchecked(name: str, key: str) -> Pretrained:
    """For a model that is only written out again."""
    with _blaming(name, key):
        return _open(name, locate_weights(name))


def open_companion(name: str, key: str, policy: Pretrained, unlisted: bool = False) -> Pretrained:
    """A reference, critic or teacher. It reads the policy's token ids, so they must mean the same to it."""
    if name == policy.name:
        return policy
    companion = open_pretrained(name, key, unlisted)
    theirs = companion.tokenizer.get_vocab()
    for text, token in policy.tokenizer.get_vocab().items():
        if theirs.get(text) != token:
            raise InputError(
                f"{key}={name} has other token ids than model.name={policy.name}: {text!r} is {theirs.get(text)}, "
                f"not {token}. Choose a model with the same tokenizer."
            )
    if companion.vocabulary < policy.vocabulary:
        raise InputError(
            f"{key}={name} has {companion.vocabulary} token ids, and model.name={policy.name} can sample "
            f"{policy.vocabulary}. Choose a model whose vocabulary is at least as large."
        )
    return companion


def locate_weights(name: str) -> str:
    if not (adapter := _file(name, ADAPTER_CONFIG)):
        return name
    if not Path(name, CONFIG_NAME).exists():
        if not (base := json.loads(adapter.read_bytes()).get("base_model_name_or_path")) or base == name:
            raise ValueError(f"it holds only an adapter, and base_model_name_or_path in {ADAPTER_CONFIG} is {base!r}")
        return base
    # Transformers and vLLM each read a folder's adapter files in their own way, so they get a view without them.
    view = Path(tempfile.mkdtemp(prefix="rlhf-model-"))
    atexit.register(shutil.rmtree, view, ignore_errors=True)
    for path in Path(name).absolute().iterdir():
        if not path.name.startswith("adapter_"):
            (view / path.name).symlink_to(path)
    return str(view)


def _open(name: str, weights: str) -> Pretrained:
    config = AutoConfig.from_pretrained(weights, trust_remote_code=False)
    # An adapter's folder may have a tokenizer of its own, with the chat template that it was trained on.
    tokenizer = AutoTokenizer.from_pretrained(
        name if name == weights or _file(name, "tokenizer_config.json") else weights, trust_remote_code=False
    )
    has_own = _file(weights, GENERATION_CONFIG_NAME)
    generation = GenerationConfig.from_pretrained(weights) if has_own else GenerationConfig.from_model_config(config)
    kept = (CONFIG_NAME, *_PROCESSOR_FILES * is_wrapper(config))
    files = {file: path.read_bytes() for file in kept if (path := _file(weights, file))}
    return Pretrained(name, weights, config, tokenizer, generation, files)


def _file(name: str, file: str) -> Path | None:
    found = cached_file(
        name, file, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return Path(found) if found else None


@contextmanager
def _blaming(name: str, key: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:
        reason = first_line(error)
        raise InputError(f"{key}={name} is not a model folder or a hub model that can be opened: {reason}") from None
