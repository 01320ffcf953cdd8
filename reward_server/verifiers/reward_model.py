"""The `reward_model` verifier, and the loading of the kinds of model that it serves."""

import asyncio
import contextlib
import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

import jinja2
import torch
import transformers
from pydantic import Field
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer, utils
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.modeling_utils import load_state_dict

from reward_server.errors import SetupError
from reward_server.protocol import Item, Result
from reward_server.verifiers.base import Options
from reward_server.verifiers.text import Chat, turns_before

Encoding = dict[str, list[int]]
_Waiting = tuple[Item, asyncio.Future[Result]]
_MAX_ROUND = 256  # items that are sorted by length together
_MAX_CHARS_PER_TOKEN = 32

_HEADS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")
_WEIGHT_FILES = {utils.SAFE_WEIGHTS_NAME: utils.SAFE_WEIGHTS_INDEX_NAME, utils.WEIGHTS_NAME: utils.WEIGHTS_INDEX_NAME}


class RewardModel(Options):
    """Scores items with a sequence classifier in the server's process. Concurrent requests share its batches."""

    model: str
    label: str | None = None  # the class whose probability is the reward, for a model of several
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # bfloat16 on a GPU, float32 on a CPU
    max_length: int | None = Field(default=None, ge=8)  # None: the model's own limit
    normalize: bool | None = None  # by an OpenRLHF model's mean and deviation; None: as its config says
    batch_tokens: int = Field(default=16384, ge=1)
    _classifier: Any
    _tokenizer: Any
    _max_tokens: int
    _waiting: asyncio.Queue[_Waiting]
    _batcher: asyncio.Task[None] | None = None
    _finished: int = 0

    @property
    def finished(self) -> int:
        return self._finished

    async def start(self) -> None:
        try:
            await asyncio.to_thread(self._load)
        except (OSError, ValueError, RuntimeError, AssertionError, LookupError, ImportError) as error:
            raise SetupError(f"cannot load the reward model {self.model!r}: {error}") from error
        self._waiting = asyncio.Queue()
        self._batcher = asyncio.create_task(self._run_batches())

    async def score(self, items: list[Item]) -> list[Result]:
        futures = [asyncio.get_running_loop().create_future() for _ in items]
        for entry in zip(items, futures, strict=True):
            self._waiting.put_nowait(entry)
        return list(await asyncio.gather(*futures))

    async def close(self) -> None:
        if self._batcher:
            self._batcher.cancel()

    def _load(self) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        dtype = self.dtype
        if dtype == "auto":
            dtype = "float32" if self.device == "cpu" else "bfloat16"
        classifier, self._tokenizer = load_classifier(self.model, dtype, self.normalize)
        config = classifier.config
        if (config.num_labels > 1 or self.label) and self.label not in config.label2id:
            raise ValueError(f"set the option `label` to one of its classes: {', '.join(config.label2id)}")
        config.get_text_config().use_cache = False  # a decoder would keep every layer's keys and values for a batch
        self._classifier = classifier.to(self.device).eval()
        self._max_tokens = _context_length(config.get_text_config(), self._tokenizer)
        self._max_tokens = min(self._max_tokens, self.max_length or self._max_tokens)
        self._rewards([self._tokenize(self._render([{"role": "user", "content": "Hello"}], "Hello"))])

    async def _run_batches(self) -> None:
        """Take waiting items off the queue in rounds, for ever, and score each round in a thread."""
        while True:
            taken = [await self._waiting.get()]
            taken += [self._waiting.get_nowait() for _ in range(min(self._waiting.qsize(), _MAX_ROUND - 1))]
            taken = [(item, future) for item, future in taken if not future.cancelled()]
            results = await asyncio.to_thread(self._score_round, [item for item, _ in taken])
            for (_, future), result in zip(taken, results, strict=True):
                if not future.cancelled():
                    future.set_result(result)

    def _score_round(self, items: list[Item]) -> list[Result]:
        """Tokenize items, score them in batches of similar length, and return the results in the items' order."""
        results: dict[int, Result] = {}
        encoded: dict[int, Encoding] = {}
        for index, item in enumerate(items):
            try:
                if encoding := self._encode(turns_before(item), item.response):
                    encoded[index] = encoding
                else:
                    results[index] = self._too_long(item)
            except Exception as error:  # chat templates raise whatever they like
                results[index] = Result.invalid_reference(f"cannot encode the conversation: {error}")
        order = sorted(encoded, key=lambda index: -len(encoded[index]["input_ids"]))
        can_pad = self._pad_token is not None or isinstance(self._classifier, ValueHeadModel)
        while order:
            size = max(self.batch_tokens // max(len(encoded[order[0]]["input_ids"]), 1), 1) if can_pad else 1
            batch, order = order[:size], order[size:]
            results |= zip(batch, self._score_batch([encoded[index] for index in batch]), strict=True)
            self._finished += len(batch)
        return [results[index] for index in range(len(items))]

    @property
    def _pad_token(self) -> int | None:
        """Return the pad id in the model's config, by which it finds the last token. The tokenizer's may differ."""
        return getattr(self._classifier.config.get_text_config(), "pad_token_id", None)

    def _too_long(self, item: Item) -> Result:
        """Return the failure for an item over the length limit, blaming the prompt if that alone is too long.

        Nothing is truncated, as the response would be scored without its question, or without a bad ending.
        """
        reason = f"too long for the reward model, which takes {self._max_tokens} tokens"
        if self._encode(turns_before(item), "."):
            return Result.failed_on_response(f"with its prompt, the response is {reason}")
        return Result.invalid_reference(f"the prompt alone is {reason}")

    def _encode(self, chat: Chat, response: str) -> Encoding | None:
        """Tokenize a conversation and its response. Return None if they are over the length limit."""
        texts = self._render(chat, response)
        if sum(map(len, texts)) > self._max_tokens * _MAX_CHARS_PER_TOKEN:  # megabytes would hold up every other item
            return None
        encoding = self._tokenize(texts)
        return encoding if len(encoding["input_ids"]) <= self._max_tokens else None

    def _render(self, chat: Chat, response: str) -> list[str]:
        """Return [the rendered chat and response], or [prompt, response] for a classifier without a chat template.

        An OpenRLHF model, or an empty prompt, always gives a list of one text.
        """
        if self._tokenizer.chat_template:
            texts = [self._apply_template([*chat, {"role": "assistant", "content": response}])]
        else:
            prompt = "\n\n".join(turn["content"] for turn in chat)
            texts = [prompt, response] if prompt else [response]
        if isinstance(self._classifier, ValueHeadModel):  # OpenRLHF trains its head on a final end token
            text, end = "".join(texts).rstrip("\n"), self._tokenizer.eos_token or ""
            return [text.rstrip() if text.rstrip().endswith(end) else f"{text} {end}"]
        return texts

    def _apply_template(self, chat: Chat) -> str:
        """Render a chat with the model's template, moving the system message into the user's if it is not supported."""
        if chat[0]["role"] == "system":
            # Some templates refuse a system message, and others leave it out.
            with contextlib.suppress(jinja2.TemplateError):
                text: str = self._tokenizer.apply_chat_template(chat, tokenize=False)
                if chat[0]["content"].strip() in text:
                    return text
            chat = _with_system_as_user(chat)
        return self._tokenizer.apply_chat_template(chat, tokenize=False)

    def _tokenize(self, texts: list[str]) -> Encoding:
        has_special_tokens = self._tokenizer.chat_template or isinstance(self._classifier, ValueHeadModel)
        texts = [text.encode(errors="replace").decode() for text in texts]
        return dict(self._tokenizer(*texts, add_special_tokens=not has_special_tokens, return_attention_mask=True))

    def _score_batch(self, batch: list[Encoding]) -> list[Result]:
        """Score a batch. If that fails, score each half separately, so that only an item at fault gets an error."""
        try:
            rewards = self._rewards(batch)
        except Exception as error:
            if len(batch) == 1:
                failure = Result.failed_on_response if isinstance(error, torch.OutOfMemoryError) else Result.error
                return [failure(f"{type(error).__name__}: {error}")]
            return self._score_batch(batch[: len(batch) // 2]) + self._score_batch(batch[len(batch) // 2 :])
        return [
            Result.ok(value) if math.isfinite(value) else Result.failed_on_response(f"the model gave {value}")
            for value in rewards
        ]

    @torch.inference_mode()
    def _rewards(self, batch: list[Encoding]) -> list[float]:
        """Run the model on a padded batch, and return each item's logit, or its probability of `label`."""
        config = self._classifier.config
        inputs = {
            key: torch.nn.utils.rnn.pad_sequence(
                [torch.tensor(encoding[key]) for encoding in batch],
                batch_first=True,
                padding_value=(self._pad_token or 0) if key == "input_ids" else 0,
            ).to(self.device)
            for key in batch[0]
        }
        logits = self._classifier(**inputs).logits.float()
        return (logits[:, 0] if config.num_labels == 1 else logits.softmax(-1)[:, config.label2id[self.label]]).tolist()


def _with_system_as_user(chat: Chat) -> Chat:
    """Move a leading system message into the first user message, for a chat template that has no system role."""
    system, first, *rest = chat
    if first["role"] != "user":
        return [system | {"role": "user"}, first, *rest]
    return [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]


def _context_length(config: Any, tokenizer: Any) -> int:
    """Return the most tokens that the model can take."""
    positions: int = getattr(config, "max_position_embeddings", tokenizer.model_max_length)
    # A table of positions may have reserved rows, which only the tokenizer's figure leaves out, as RoBERTa's does.
    return positions if getattr(config, "rope_parameters", None) else min(positions, tokenizer.model_max_length)


class ValueHeadModel(nn.Module):
    """OpenRLHF's reward model: a linear head on the last token's hidden state, even if that is the pad token."""

    def __init__(self, backbone: Any, weight: Tensor, mean: float, std: float) -> None:
        super().__init__()
        self.backbone, self.config = backbone, backbone.config
        self.weight = nn.Parameter(weight.float())
        self.mean, self.std = mean, std

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **_: Tensor) -> SequenceClassifierOutput:
        hidden = self.backbone(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        last = hidden[torch.arange(len(hidden)), attention_mask.sum(1) - 1]  # padding is on the right
        return SequenceClassifierOutput(logits=(last.float() @ self.weight.T - self.mean) / self.std)


def load_classifier(name: str, dtype: str, normalize: bool | None) -> tuple[Any, Any]:
    """Return the reward model and tokenizer in a folder or hub repository. Raise ValueError if it is unusable.

    The model may be a Hugging Face sequence classifier, a PEFT adapter of one, or a model saved by OpenRLHF.
    `normalize` has an OpenRLHF model standardize its scores by its stored mean and deviation; None follows its config.
    """
    if utils.find_adapter_config_file(name):
        classifier, tokenizer = _load_adapter(name, dtype)
    else:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        classifier = _load_value_head(name, config, dtype, normalize)
        if classifier is None:
            classifier = _load_weights(AutoModelForSequenceClassification, name, config, dtype)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if normalize and not isinstance(classifier, ValueHeadModel):
        raise ValueError("the option `normalize` is for OpenRLHF's models, which store a mean and a deviation")
    return classifier, tokenizer


def _load_weights(kind: Any, name: str, config: Any, dtype: str, supplied: Collection[str] = ()) -> Any:
    """Load a model of class `kind`.

    Raise ValueError if a weight is neither in its files nor `supplied` by an adapter.
    """
    model, report = kind.from_pretrained(
        name, config=config, dtype=dtype, trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(set(report["missing_keys"]) - set(supplied)):
        raise ValueError(f"it has no trained weights for {', '.join(missing)}, so it would score at random")
    return model


def _load_value_head(name: str, config: Any, dtype: str, normalize: bool | None) -> ValueHeadModel | None:
    """Load a reward model that OpenRLHF saved. Return None if the files are in another layout."""
    is_marked = hasattr(config, "value_head_prefix") or hasattr(config, "normalize_reward")
    if not is_marked and any(kind.endswith("ForSequenceClassification") for kind in config.architectures or ()):
        return None
    prefixes = [config.value_head_prefix] if hasattr(config, "value_head_prefix") else []
    heads = [f"{prefix}.weight" for prefix in (*prefixes, "score", "value_head")]
    biases = [head.removesuffix("weight") + "bias" for head in heads]
    stored = _read_tensors(name, [*heads, *biases, "mean", "std"])
    weight = next((stored[head] for head in heads if head in stored), None)
    if weight is None or len(weight) != 1 or stored.keys() & biases:
        return None
    mean, std = 0.0, 1.0
    if normalize is None:
        normalize = getattr(config, "normalize_reward", False)
    if normalize:  # early versions kept the two among the weights
        mean = float(stored.get("mean", getattr(config, "mean", mean)))
        std = float(stored.get("std", getattr(config, "std", std)))
    config.num_labels = 1  # OpenRLHF leaves transformers' default of 2
    return ValueHeadModel(_load_weights(AutoModel, name, config, dtype), weight, mean, std)


def _load_adapter(name: str, dtype: str) -> tuple[Any, Any]:
    """Load a PEFT adapter on its base classifier, and return the model and tokenizer.

    The adapter is not merged, because bfloat16 would round a small one away.
    """
    from peft import PeftConfig, PeftModel, load_peft_weights

    adapter = PeftConfig.from_pretrained(name)
    if not (base := adapter.base_model_name_or_path):
        raise ValueError("its adapter_config.json names no base model")
    stored = {key.removeprefix("base_model.model."): value for key, value in load_peft_weights(name, "cpu").items()}
    has_config, has_tokenizer = (_find_file(name, file) for file in (utils.CONFIG_NAME, "tokenizer_config.json"))
    config = AutoConfig.from_pretrained(name if has_config else base, trust_remote_code=False)
    if head := next((key for key in _HEADS if key in stored), None):
        config.num_labels = len(stored[head])
    tokenizer = AutoTokenizer.from_pretrained(name if has_tokenizer else base, trust_remote_code=False)
    classifier = _load_weights(AutoModelForSequenceClassification, base, config, dtype, supplied=stored)
    if has_tokenizer and not has_config:
        # The pad token decides which token is read. Trainers take it from the tokenizer, not from the base's config.
        pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        classifier.config.get_text_config().pad_token_id = pad
    if not head:  # the base has a trained head, and PEFT would insist on a copy of it
        adapter.task_type = None
    adapted = PeftModel.from_pretrained(
        classifier, name, config=adapter, torch_device="cpu", strict_adapter_check="error"
    )
    return adapted, tokenizer


def _read_tensors(name: str, keys: list[str]) -> dict[str, Tensor]:
    """Return the tensors named by `keys` from the model's weight files, leaving out any that are absent."""
    for single, index in _WEIGHT_FILES.items():
        if listing := _find_file(name, index):
            weight_map = json.loads(Path(listing).read_bytes())["weight_map"]
            files = {weight_map[key] for key in keys if key in weight_map}
        elif _find_file(name, single):
            files = {single}
        else:
            continue
        shards = (load_state_dict(str(utils.cached_file(name, file))) for file in files)
        return {key: shard[key].clone() for shard in shards for key in keys if key in shard}
    return {}


def _find_file(name: str, file: str) -> str | None:
    """Return the local path of a file in a model's folder or hub repository, or None if there is no such file."""
    try:
        return utils.cached_file(name, file)
    except OSError:
        return None
