"""A reward model as a verifier. The items of all waiting requests share its batches."""

import asyncio
import contextlib
import math
from typing import Any, Literal

import jinja2
import torch
import transformers
from pydantic import Field

from reward_server.errors import SetupError
from reward_server.protocol import Item, Result
from reward_server.verifiers.base import Options
from reward_server.verifiers.classifier import ValueHeadModel, load_classifier
from reward_server.verifiers.conversation import Chat, turns_before, with_system_as_user

Encoding = dict[str, list[int]]
_Waiting = tuple[Item, asyncio.Future[Result]]
_MAX_ROUND = 256  # items that are sorted by length together
_MAX_CHARS_PER_TOKEN = 32


class RewardModel(Options):
    model: str
    label: str | None = None  # the class whose probability is the reward, for a model of several
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # bfloat16 on a GPU, float32 on a CPU
    max_length: int | None = Field(default=None, ge=8)  # None: the model's own limit
    normalize: bool | None = None  # by an OpenRLHF model's mean and deviation; None: as its config says
    batch_tokens: int = Field(default=16384, ge=1)
    _classifier: Any
    _tokenizer: Any
    _limit: int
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
        self._batcher = asyncio.create_task(self._run())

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
        dtype = self.dtype if self.dtype != "auto" else "float32" if self.device == "cpu" else "bfloat16"
        classifier, self._tokenizer = load_classifier(self.model, dtype, self.normalize)
        config = classifier.config
        if (config.num_labels > 1 or self.label) and self.label not in config.label2id:
            raise ValueError(f"set the option `label` to one of its classes: {', '.join(config.label2id)}")
        config.get_text_config().use_cache = False  # a decoder would keep every layer's keys and values for a batch
        self._classifier = classifier.to(self.device).eval()
        self._limit = _context_length(config.get_text_config(), self._tokenizer)
        self._limit = min(self._limit, self.max_length or self._limit)
        self._rewards([self._tokenize(self._render([{"role": "user", "content": "Hello"}], "Hello"))])

    async def _run(self) -> None:
        while True:
            taken = [await self._waiting.get()]
            taken += [self._waiting.get_nowait() for _ in range(min(self._waiting.qsize(), _MAX_ROUND - 1))]
            taken = [(item, future) for item, future in taken if not future.cancelled()]
            results = await asyncio.to_thread(self._score_round, [item for item, _ in taken])
            for (_, future), result in zip(taken, results, strict=True):
                if not future.cancelled():
                    future.set_result(result)

    def _score_round(self, items: list[Item]) -> list[Result]:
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
        """The id by which a decoder finds its last token. The tokenizer's may differ."""
        return getattr(self._classifier.config.get_text_config(), "pad_token_id", None)

    def _too_long(self, item: Item) -> Result:
        """Nothing is cut: a response would be scored without its question, or without its bad ending."""
        reason = f"too long for the reward model, which takes {self._limit} tokens"
        if self._encode(turns_before(item), "."):
            return Result.failed_on_response(f"with its prompt, the response is {reason}")
        return Result.invalid_reference(f"the prompt alone is {reason}")

    def _encode(self, chat: Chat, response: str) -> Encoding | None:
        """Tokenize a conversation. Returns None if it is over the limit."""
        texts = self._render(chat, response)
        if sum(map(len, texts)) > self._limit * _MAX_CHARS_PER_TOKEN:  # megabytes would hold up every other item
            return None
        encoding = self._tokenize(texts)
        return encoding if len(encoding["input_ids"]) <= self._limit else None

    def _render(self, chat: Chat, response: str) -> list[str]:
        """Return the text that the model reads, or the two texts of a pair."""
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
        if chat[0]["role"] == "system":
            # Some templates refuse a system message, and others leave it out.
            with contextlib.suppress(jinja2.TemplateError):
                text: str = self._tokenizer.apply_chat_template(chat, tokenize=False)
                if chat[0]["content"].strip() in text:
                    return text
            chat = with_system_as_user(chat)
        return self._tokenizer.apply_chat_template(chat, tokenize=False)

    def _tokenize(self, texts: list[str]) -> Encoding:
        has_its_own = self._tokenizer.chat_template or isinstance(self._classifier, ValueHeadModel)
        texts = [text.encode(errors="replace").decode() for text in texts]
        return dict(self._tokenizer(*texts, add_special_tokens=not has_its_own, return_attention_mask=True))

    def _score_batch(self, batch: list[Encoding]) -> list[Result]:
        try:
            rewards = self._rewards(batch)
        except Exception as error:
            if len(batch) == 1:
                failure = Result.failed_on_response if isinstance(error, torch.OutOfMemoryError) else Result.error
                return [failure(f"{type(error).__name__}: {error}")]
            # Out of memory, or one item's fault, which must not reach the others.
            return self._score_batch(batch[: len(batch) // 2]) + self._score_batch(batch[len(batch) // 2 :])
        return [
            Result.ok(value) if math.isfinite(value) else Result.failed_on_response(f"the model gave {value}")
            for value in rewards
        ]

    @torch.inference_mode()
    def _rewards(self, batch: list[Encoding]) -> list[float]:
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


def _context_length(config: Any, tokenizer: Any) -> int:
    positions: int = getattr(config, "max_position_embeddings", tokenizer.model_max_length)
    # A table of positions may have reserved rows, which only the tokenizer's figure leaves out, as RoBERTa's does.
    return positions if getattr(config, "rope_parameters", None) else min(positions, tokenizer.model_max_length)
