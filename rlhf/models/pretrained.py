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
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from rlhf.models.families import Family, family_of
from rlhf.models.hub import described_in
from rlhf.models.merged_adapter import read_adapter, stored_vocabulary
from rlhf.models.model_files import (
    TOKENIZER_CONFIG,
    Files,
    editing,
    find_file,
    read_files,
    set_chat_template,
    with_adapters_files,
    write_files,
)
from rlhf.models.support import context_length, refuse_unsupported
from rlhf.runtime.errors import InputError, first_line

ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Pretrained:
    name: str
    weights: str  # a folder or hub name with the weights and no adapter
    config: Any
    tokenizer: Any
    generation_config: GenerationConfig
    files: Files  # what an export copies, with the recipe's changes
    base_name: str  # what an adapter that is trained on this model applies to
    base_vocabulary: int  # of `weights`; an adapter may have added tokens
    merges_adapter: bool = True  # at loading; otherwise that adapter is trained further

    @property
    def has_adapter(self) -> bool:
        return self.weights != self.name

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
            self.files.setdefault(GENERATION_CONFIG_NAME, self.generation_config.to_json_string().encode())
            with editing(self.files, GENERATION_CONFIG_NAME) as settings:
                settings["eos_token_id"] = self.generation_config.eos_token_id
                settings.pop("_from_model_config", None)

    def use_chat_template(self, template: str | None) -> None:
        if template != self.tokenizer.chat_template:
            self.tokenizer.chat_template = template
            set_chat_template(self.files, template)

    def save_description(self, folder: Path, dtype: torch.dtype, untied: bool = False) -> None:
        """Write everything of a model folder but its weights. `untied` says that those include a separate head."""
        name, files = str(dtype).removeprefix("torch."), dict(self.files)
        with editing(files, CONFIG_NAME) as config:
            if "torch_dtype" not in config:
                config["dtype"] = name
            for section in (config, *(config.get(key) or {} for key in self.config.sub_configs)):
                section |= {key: name for key in ("dtype", "torch_dtype") if key in section}
            config.pop("quantization_config", None)
            if untied and any(getattr(one, "tie_word_embeddings", False) for one in (self.config, self.text_config)):
                config["tie_word_embeddings"] = config.get("text_config", config)["tie_word_embeddings"] = False
        write_files(files, folder)

    def save_beside_adapter(self, folder: Path) -> None:
        """Write the tokenizer and the end tokens that an adapter was trained with. A config would mark a model."""
        write_files({name: content for name, content in self.files.items() if name != CONFIG_NAME}, folder)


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
    """Return a folder or hub name that has the weights of `name` and no adapter."""
    base = _base_of(name)
    if not find_file(base, ADAPTER_CONFIG):
        return base
    if not Path(base, CONFIG_NAME).exists():
        raise ValueError(f"its base, {base}, is itself an adapter. Merge that with `rlhf export`, and name the result")
    # Transformers and vLLM each read a folder's adapter files in their own way, so they get a view without them.
    view = Path(tempfile.mkdtemp(prefix="rlhf-model-"))
    atexit.register(shutil.rmtree, view, ignore_errors=True)
    for path in Path(base).absolute().iterdir():
        if not path.name.startswith("adapter_"):
            (view / path.name).symlink_to(path)
    return str(view)


def _base_of(name: str) -> str:
    """Return the model that the adapter in `name` applies to, or `name` if that is a whole model."""
    if not (adapter := find_file(name, ADAPTER_CONFIG)) or Path(name, CONFIG_NAME).exists():
        return name
    if not (base := json.loads(adapter.read_bytes()).get("base_model_name_or_path")) or base == name:
        raise ValueError(f"it holds only an adapter, and base_model_name_or_path in {ADAPTER_CONFIG} is {base!r}")
    return base


def _open(name: str, weights: str) -> Pretrained:
    config = AutoConfig.from_pretrained(weights, trust_remote_code=False)
    text_config, files = config.get_text_config(), read_files(weights, CONFIG_NAME)
    base_vocabulary, own = text_config.vocab_size, Files()
    if name != weights:
        own = read_files(name, ADAPTER_CONFIG)
        files = with_adapters_files(files, own) | {CONFIG_NAME: files[CONFIG_NAME]}
        if (vocabulary := stored_vocabulary(read_adapter(name)[1])) not in (None, base_vocabulary):
            text_config.vocab_size = vocabulary
            with editing(files, CONFIG_NAME) as settings:
                settings.get("text_config", settings)["vocab_size"] = vocabulary
    # An adapter's folder may have the chat template and the end tokens that it was trained with.
    tokenizer = AutoTokenizer.from_pretrained(
        name if TOKENIZER_CONFIG in own else weights, config=config, trust_remote_code=False
    )
    if GENERATION_CONFIG_NAME in files:
        generation = GenerationConfig.from_pretrained(name if GENERATION_CONFIG_NAME in own else weights)
    else:
        generation = GenerationConfig.from_model_config(config)
    return Pretrained(name, weights, config, tokenizer, generation, files, _base_of(name), base_vocabulary)


@contextmanager
def _blaming(name: str, key: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:
        reason = first_line(error)
        raise InputError(f"{key}={name} is not a model folder or a hub model that can be opened: {reason}") from None
