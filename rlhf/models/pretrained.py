"""A pretrained model without its weights: its config, its tokenizer, and the small files that an export copies.

Opening a model also refuses one that this trainer would get wrong, before any weights load.
"""

import atexit
import copy
import json
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AddedToken, AutoConfig, AutoTokenizer, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as CLASSIFIERS
from transformers.utils import CHAT_TEMPLATE_DIR, CHAT_TEMPLATE_FILE, CONFIG_NAME, GENERATION_CONFIG_NAME, cached_file

from rlhf.models.families import FAMILIES, Family, family_of
from rlhf.models.hub import COMMIT, described_in, hub_origin, weight_files
from rlhf.models.lora.merging import read_adapter, stored_vocabulary
from rlhf.runtime.errors import InputError, first_line

ADAPTER_CONFIG = "adapter_config.json"
# In an adapter's folder: where this machine has the hub model that it names. An upload leaves this subfolder out.
LOCAL_BASE = ".cache/huggingface/rlhf-base.txt"

_PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}{{ eos_token }}"

Files = dict[str, bytes]  # the contents of a model's files other than its weights, by their paths in its folder

TOKENIZER_CONFIG = "tokenizer_config.json"
_TEMPLATES = (CHAT_TEMPLATE_FILE, "chat_template.json", f"{CHAT_TEMPLATE_DIR}/*")
# Any of these, left over from another tokenizer, would override a part of the new one.
_TOKENIZER_FILES = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json", *_TEMPLATES)

# Exports get published, and a base's folder may hold anything of its owner's. So only these names are copied.
_MODEL_FILES = (
    "config.json", "configuration.json", "generation_config.json", "*processor_config.json",
    TOKENIZER_CONFIG, *_TOKENIZER_FILES, "tokenizer.[0-9]*.json", "tokenizer.model", "tokenizer.model.v*",
    "vocab.json", "vocab.txt", "merges.txt", "spiece.model", "spm.model", "sentencepiece*.model",
    "tiktoken.model", "*.tiktoken", "tekken*.json", "configuration_*.py", "modeling_*.py", "tokenization_*.py",
    "*licen[cs]e", "*licen[cs]e*.md", "licen[cs]e.txt", "licen[cs]e.pdf", "license-model", "copying",
    "notice", "notice.md", "notice.txt", "use_policy*", "usage_policy*",
)  # fmt: skip
_DOWNLOADED = ["*.py", *(spell(one) for one in _MODEL_FILES for spell in (str.lower, str.upper, str.capitalize))]
_MODULE = re.compile(rb'"(\w+)\.[A-Z]\w*"|from \.(\w+) import')  # custom code, in `auto_map` or in an import


@dataclass(frozen=True)
class Pretrained:
    """A model folder or hub model, opened for everything but its weights. It may hold a PEFT adapter on a base."""

    name: str
    weights: str  # a folder or hub name with the weights and no adapter
    config: Any
    tokenizer: Any
    generation_config: GenerationConfig
    files: Files  # what an export copies, with the recipe's changes
    base_name: str  # the folder or hub name of the base model, to which an exported adapter applies
    base_vocabulary: int  # the vocabulary size of `weights`, to which an adapter may have added tokens
    merges_adapter: bool = True  # its adapter is merged at loading; if False, that adapter is trained further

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
        """The model's context length in tokens."""
        return context_length(self.text_config)

    @property
    def stop_tokens(self) -> frozenset[int]:
        """The ids of all end-of-sequence tokens that the configs or the tokenizer name."""
        holders = (self.generation_config, self.config, self.text_config, self.tokenizer)
        listed = (getattr(holder, "eos_token_id", None) for holder in holders)
        return frozenset(
            token for ids in listed for token in (ids if isinstance(ids, list) else [ids]) if token is not None
        )

    def stop_at(self, token: str) -> None:
        """Add `token` to the end-of-sequence tokens, both here and in the generation config that is exported.

        A base model's chat template may end a turn with a token at which the model would not stop.
        """
        own = self.generation_config.eos_token_id
        if (number := self.tokenizer.convert_tokens_to_ids(token)) not in (own if isinstance(own, list) else [own]):
            self.generation_config.eos_token_id = sorted({number, *self.stop_tokens})
            self.generation_config._from_model_config = False  # or transformers takes config.json's in its place
            self.files.setdefault(GENERATION_CONFIG_NAME, self.generation_config.to_json_string().encode())
            with _edit_json(self.files, GENERATION_CONFIG_NAME) as settings:
                settings["eos_token_id"] = self.generation_config.eos_token_id
                settings.pop("_from_model_config", None)

    def use_chat_template(self, template: str | None) -> None:
        """Set the tokenizer's chat template, and the one in the files that are exported."""
        if template != self.tokenizer.chat_template:
            self.tokenizer.chat_template = template
            _set_chat_template(self.files, template)

    def add_tokens(self, tokens: list[AddedToken]) -> None:
        """Add tokens to the tokenizer, and to its files that are exported. The embedding is not resized."""
        self.tokenizer.add_tokens(tokens)
        ids = {token.content: self.tokenizer.convert_tokens_to_ids(token.content) for token in tokens}
        entries = {ids[token.content]: token.__getstate__() for token in tokens}
        if has_json := "tokenizer.json" in self.files:
            with _edit_json(self.files, "tokenizer.json") as settings:
                settings["added_tokens"] += [{"id": number, **entry} for number, entry in entries.items()]
        with _edit_json(self.files, TOKENIZER_CONFIG) as settings:
            if "added_tokens_decoder" in settings or not has_json:
                settings.setdefault("added_tokens_decoder", {}).update({str(n): entry for n, entry in entries.items()})
        if "added_tokens.json" in self.files:
            with _edit_json(self.files, "added_tokens.json") as settings:
                settings |= ids

    def save_description(self, folder: Path, dtype: torch.dtype, untied: bool = False) -> None:
        """Write the config, tokenizer and other small files of a model folder whose weights are in `dtype`.

        `untied` says that the weights include an output head that is no longer tied to the embedding.
        """
        name, files = str(dtype).removeprefix("torch."), dict(self.files)
        with _edit_json(files, CONFIG_NAME) as config:
            if "torch_dtype" not in config:
                config["dtype"] = name
            for section in (config, *(config.get(key) or {} for key in self.config.sub_configs)):
                section |= {key: name for key in ("dtype", "torch_dtype") if key in section}
            config.pop("quantization_config", None)
            if untied and any(getattr(one, "tie_word_embeddings", False) for one in (self.config, self.text_config)):
                config["tie_word_embeddings"] = config.get("text_config", config)["tie_word_embeddings"] = False
        _write_files(files, folder)

    def save_beside_adapter(self, folder: Path) -> None:
        """Write the tokenizer and generation files to an adapter's folder.

        config.json is left out, because it would make the folder look like a whole model.
        """
        _write_files({name: content for name, content in self.files.items() if name != CONFIG_NAME}, folder)


def open_pretrained(name: str, key: str, unlisted: bool = False) -> Pretrained:
    """Open a model folder, hub model or checkpoint. Raise InputError if it cannot be opened or trained.

    `key` is the recipe key that holds `name`, for messages. `unlisted` allows a family that is not in `FAMILIES`.
    """
    if Path(name, "checkpoints").is_dir() and not Path(name, CONFIG_NAME).exists():
        raise InputError(f"{key}={name} is a run folder. Name its model/, its best/, or a folder in its checkpoints/.")
    name = described_in(name)
    with _load_errors_as_input_errors(name, key):
        weights = locate_weights(name)
        _refuse_unsupported(AutoConfig.from_pretrained(weights, trust_remote_code=False), name, key, unlisted)
        return _open(name, weights)


def open_unchecked(name: str, key: str) -> Pretrained:
    """Open a model without checking that it can be trained, for an export that only writes it out again."""
    with _load_errors_as_input_errors(name, key):
        return _open(name, locate_weights(name))


def open_companion(name: str, key: str, policy: Pretrained, unlisted: bool = False) -> Pretrained:
    """Open a reference, critic or teacher model. Raise InputError unless its token ids match those of `policy`."""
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
    """Return a folder or hub name that has the weights of `name` and no adapter.

    For an adapter that is its base model. For a folder that holds both, it is a temporary folder of links to all but
    the adapter's files.
    """
    base = base_of(name)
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


def base_of(name: str) -> str:
    """Return the model that the adapter in `name` applies to, or `name` if that is a whole model."""
    if not (adapter := find_file(name, ADAPTER_CONFIG)) or Path(name, CONFIG_NAME).exists():
        return name
    settings = json.loads(adapter.read_bytes())
    if not (base := settings.get("base_model_name_or_path")) or base == name:
        raise ValueError(f"it holds only an adapter, and base_model_name_or_path in {ADAPTER_CONFIG} is {base!r}")
    if Path(base).is_dir() or not COMMIT.fullmatch(revision := str(settings.get("revision"))):
        return base
    with suppress(OSError):
        if hub_origin(local := Path(name, LOCAL_BASE).read_text(encoding="utf-8")) == (base, revision):
            return local
    return base if hub_origin(base) == (base, revision) else _snapshot_of(base, revision)


def _snapshot_of(name: str, revision: str) -> str:
    """Return the folder of one commit of a hub model, with its weights. They are downloaded if the cache lacks them."""
    with suppress(OSError):
        folder = Path(snapshot_download(name, revision=revision, local_files_only=True))
        if all(path.exists() for path in weight_files(folder)):
            return str(folder)
    return snapshot_download(name, revision=revision, allow_patterns=[*_DOWNLOADED, "model*.safetensors*"])


def _open(name: str, weights: str) -> Pretrained:
    """Read the config, tokenizer and small files of `weights`, overridden by those of the adapter in `name` if any."""
    config = AutoConfig.from_pretrained(weights, trust_remote_code=False)
    text_config, files = config.get_text_config(), _read_files(weights, CONFIG_NAME)
    base_vocabulary, own = text_config.vocab_size, Files()
    if name != weights:
        own = _read_files(name, ADAPTER_CONFIG)
        files = _with_adapter_files(files, own) | {CONFIG_NAME: files[CONFIG_NAME]}
        if (vocabulary := stored_vocabulary(read_adapter(name)[1])) not in (None, base_vocabulary):
            text_config.vocab_size = vocabulary
            with _edit_json(files, CONFIG_NAME) as settings:
                settings.get("text_config", settings)["vocab_size"] = vocabulary
    # An adapter's folder may have the chat template and the end tokens that it was trained with.
    tokenizer = AutoTokenizer.from_pretrained(
        name if TOKENIZER_CONFIG in own else weights, config=config, trust_remote_code=False
    )
    if GENERATION_CONFIG_NAME in files:
        generation = GenerationConfig.from_pretrained(name if GENERATION_CONFIG_NAME in own else weights)
    else:
        generation = GenerationConfig.from_model_config(config)
    return Pretrained(name, weights, config, tokenizer, generation, files, base_of(name), base_vocabulary)


@contextmanager
def _load_errors_as_input_errors(name: str, key: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:
        reason = first_line(error)
        raise InputError(f"{key}={name} is not a model folder or a hub model that can be opened: {reason}") from None


def as_classifier(source: Pretrained) -> Pretrained:
    """Return `source` with the config and files of a one-output sequence classifier, for training a reward model.

    Raises InputError if its family has no such classifier. Sets the tokenizer's pad token if it has no usable one.
    """
    kind, named = source.config.model_type, f"model.name={source.name}"
    if kind not in CLASSIFIERS or kind not in FAMILIES:
        why = "is not a listed family" if kind in CLASSIFIERS else "has no sequence classifier in transformers"
        raise InputError(
            f"{named} is a {kind} model, which {why}, so it cannot be a reward model. "
            f"These can: {', '.join(sorted(FAMILIES.keys() & CLASSIFIERS.keys()))}."
        )
    if source.is_classifier and source.config.num_labels != 1:
        raise InputError(f"{named} is a classifier of {source.config.num_labels} labels. A reward model has one.")
    # The classifier reads the last token that is not padding. TRL takes that token from the tokenizer.
    tokenizer, files = source.tokenizer, dict(source.files)
    if tokenizer.pad_token_id is None or tokenizer.pad_token_id >= source.vocabulary:
        tokenizer.pad_token = tokenizer.eos_token
        for name in (TOKENIZER_CONFIG, *files.keys() & {"special_tokens_map.json"}):
            with _edit_json(files, name) as settings:
                settings["pad_token"] = tokenizer.pad_token
    config = copy.deepcopy(source.config)
    # Only the export gets the pad token: a model that is built with one gives that token's embedding no gradient.
    config.update({"architectures": [CLASSIFIERS[kind]], "num_labels": 1})
    with _edit_json(files, CONFIG_NAME) as stored:
        labels = {str(number): label for number, label in config.id2label.items()}
        stored |= {"architectures": config.architectures, "id2label": labels, "label2id": config.label2id}
        stored.pop("num_labels", None)
        stored["pad_token_id"] = stored.get("text_config", stored)["pad_token_id"] = tokenizer.pad_token_id
    if not tokenizer.chat_template:  # whatever scores a chat must then see the plain text that was trained on
        adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        _set_chat_template(files, "{{ bos_token }}" + _PLAIN_TEMPLATE if adds_bos else _PLAIN_TEMPLATE)
    return replace(source, config=config, files=files)


def _refuse_unsupported(config: Any, name: str, key: str, unlisted: bool) -> None:
    """Raise InputError for an unlisted family, length-dependent RoPE, quantized weights or a bidirectional model."""
    named, text = f"{key}={name}", config.get_text_config()
    if config.model_type not in FAMILIES and not unlisted:
        raise InputError(
            f"{named} is a {config.model_type} model. Packed training is known to be exact for these kinds: "
            f"{', '.join(sorted(FAMILIES))}. With model.unlisted=true another is tried, and compared with eager "
            "attention first."
        )
    for rope in _rope_settings(text):
        why = "whose frequencies would depend on what else is in a micro-batch"
        if rope["rope_type"] == "dynamic":
            raise InputError(f"{named} uses dynamic RoPE, {why}. In a copy, give config.json a fixed rope_type.")
        if rope["rope_type"] == "longrope" and rope["short_factor"] != rope["long_factor"]:
            raise InputError(
                f"{named} uses LongRoPE (longrope), {why}. In a copy's config.json, set long_factor to the value of "
                f"short_factor if samples stay within {rope['original_max_position_embeddings']} tokens, and "
                "otherwise short_factor to that of long_factor."
            )
    if quantization(config):
        raise InputError(
            f"{named} is quantized. Train from its full-precision weights. If it is MXFP4 or FP8, "
            f"`rlhf export {shlex.quote(name)} FOLDER` writes them."
        )
    if not getattr(text, "is_causal", True) or getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        raise InputError(f"{named} is bidirectional, as with is_causal=false. Only causal models can be trained.")


def quantization(config: Any) -> dict[str, Any] | None:
    """Return the model's quantization settings, or None if it is not quantized."""
    return getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )


def context_length(config: Any) -> int:
    """Return the longest sequence, in tokens, that a text model's config allows.

    YaRN scaling counts, because model cards have users add it and leave max_position_embeddings as it was.
    """
    stated = getattr(config, "max_position_embeddings", None) or sys.maxsize
    stretched = [
        int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", stated))
        for rope in _rope_settings(config)
        if rope["rope_type"] == "yarn"
    ]
    return max([stated, *stretched])


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    """Return the config's RoPE settings as a list, since some families have one for each kind of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    return [rope for rope in (settings, *settings.values()) if isinstance(rope, dict) and "rope_type" in rope]


def find_file(name: str, file: str) -> Path | None:
    """Return the local path of one file of a folder or hub model, downloaded if need be, or None if it is missing."""
    found = cached_file(
        name, file, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return Path(found) if found else None


def _read_files(name: str, known_file: str) -> Files:
    """Read the small files that an export copies from a folder or hub model.

    `known_file` is a file that the model must have, by which a hub model is located in the cache.
    """
    folder = Path(name)
    if not folder.is_dir():
        with suppress(OSError):  # offline, the cache has all that there is to copy
            snapshot_download(name, allow_patterns=_DOWNLOADED)
        if not (known := find_file(name, known_file)):
            raise FileNotFoundError(f"it has no {known_file}")
        folder = known.parent
    paths = [*folder.iterdir(), *folder.glob(f"{CHAT_TEMPLATE_DIR}/*.jinja")]
    names = (path.relative_to(folder).as_posix() for path in paths if not path.name.startswith("."))
    wanted, files = [file for file in names if _matches(file, _MODEL_FILES)], Files()
    while wanted:
        file = wanted.pop()
        if file not in files and (folder / file).is_file():
            with suppress(PermissionError):  # the model has loaded without it
                files[file] = (folder / file).read_bytes()
                if file.endswith(("config.json", ".py")):
                    wanted += [
                        f"{(mapped or imported).decode()}.py" for mapped, imported in _MODULE.findall(files[file])
                    ]
    return files


def _with_adapter_files(base: Files, own: Files) -> Files:
    """Combine a base's files with those of an adapter's folder, which may have a tokenizer of its own."""
    if TOKENIZER_CONFIG in own:
        base = {name: content for name, content in base.items() if not _matches(name, _TOKENIZER_FILES)}
    else:  # the base's tokenizer is the one that loads
        own = {name: content for name, content in own.items() if not _matches(name, _TOKENIZER_FILES)}
    return base | own


def _write_files(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


@contextmanager
def _edit_json(files: Files, name: str) -> Iterator[dict[str, Any]]:
    """Yield the parsed JSON of `files[name]` for editing, and store it back only if it was changed."""
    stored = files.get(name, b"{}")
    settings = json.loads(stored)
    yield settings
    if settings != json.loads(stored):
        files[name] = f"{json.dumps(settings, indent=2)}\n".encode()


def _set_chat_template(files: Files, template: str | None) -> None:
    """Replace the chat template in `files`, in every place where some loader looks for one. None removes it."""
    for name in [name for name in files if _matches(name, _TEMPLATES)]:
        del files[name]
    if template:
        files[CHAT_TEMPLATE_FILE] = template.encode()
    for name in (TOKENIZER_CONFIG, "processor_config.json"):
        with _edit_json(files, name) as settings:
            if template and "chat_template" in settings:
                settings["chat_template"] = template
            else:
                settings.pop("chat_template", None)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name.lower(), pattern) for pattern in patterns)
