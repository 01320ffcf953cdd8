"""A Hugging Face sequence classifier. The items of all waiting requests share its batches."""

import asyncio
import math
from typing import Any, Literal

import torch
import transformers
from pydantic import Field

from reward_server.errors import SetupError
from reward_server.protocol import Item, Result
from reward_server.verifiers.base import Options
from reward_server.verifiers.text import messages, prompt_text

Encoding = dict[str, list[int]]
_Waiting = tuple[Item, asyncio.Future[Result]]
_MAX_ROUND = 256  # items that are sorted by length together
_MAX_CHARS_PER_TOKEN = 32


class RewardModel(Options):
    model: str
    label: str | None = None  # the class whose probability is the reward, for a model of several
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # bfloat16 on a GPU, float32 on a CPU
    max_length: int = Field(default=4096, ge=8)
    batch_tokens: int = Field(default=16384, ge=1)
    _classifier: Any
    _tokenizer: Any
    _waiting: asyncio.Queue[_Waiting]
    _batcher: asyncio.Task[None] | None = None

    async def start(self) -> None:
        try:
            await asyncio.to_thread(self._load)
        except (OSError, ValueError, RuntimeError, AssertionError) as error:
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
        classifier, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            self.model, dtype=dtype, output_loading_info=True
        )
        if missing := report["missing_keys"]:
            raise ValueError(f"it has no trained weights for {', '.join(sorted(missing))}, so it would score at random")
        config = classifier.config
        if (config.num_labels > 1 or self.label) and self.label not in config.label2id:
            raise ValueError(f"set the option `label` to one of its classes: {', '.join(config.label2id)}")
        config.use_cache = False  # a decoder would keep every layer's keys and values for a batch
        self._classifier = classifier.to(self.device).eval()
        # An overlong text loses its beginning: the response is at its end.
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(self.model, truncation_side="left")
        positions = getattr(config, "max_position_embeddings", self.max_length)
        self.max_length = min(self.max_length, self._tokenizer.model_max_length, positions)
        self._rewards([self._encode(Item(prompt="Hello", response="Hello"))])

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
                encoded[index] = self._encode(item)
            except Exception as error:  # chat templates raise whatever they like
                results[index] = Result.invalid_reference(f"cannot encode the conversation: {error}")
        order = sorted(encoded, key=lambda index: -len(encoded[index]["input_ids"]))
        can_pad = self._classifier.config.pad_token_id is not None
        while order:
            size = max(self.batch_tokens // max(len(encoded[order[0]]["input_ids"]), 1), 1) if can_pad else 1
            batch, order = order[:size], order[size:]
            results |= zip(batch, self._score_batch([encoded[index] for index in batch]), strict=True)
        return [results[index] for index in range(len(items))]

    def _encode(self, item: Item) -> Encoding:
        if self._tokenizer.chat_template:
            chat = [*messages(item.prompt), {"role": "assistant", "content": item.response}]
            texts = [self._tokenizer.apply_chat_template(chat, tokenize=False)]
        else:
            texts = [prompt, item.response] if (prompt := prompt_text(item.prompt)) else [item.response]
        texts = [text[-self.max_length * _MAX_CHARS_PER_TOKEN :].encode(errors="replace").decode() for text in texts]
        special = not self._tokenizer.chat_template  # a template writes its own
        return dict(self._tokenizer(*texts, add_special_tokens=special, truncation=True, max_length=self.max_length))

    def _score_batch(self, batch: list[Encoding]) -> list[Result]:
        try:
            rewards = self._rewards(batch)
        except Exception as error:
            if len(batch) == 1:
                return [Result.error(f"{type(error).__name__}: {error}")]
            # Out of memory, or one item's fault, which must not reach the others.
            return self._score_batch(batch[: len(batch) // 2]) + self._score_batch(batch[len(batch) // 2 :])
        return [
            Result.ok(value) if math.isfinite(value) else Result.error(f"the model gave {value}") for value in rewards
        ]

    @torch.inference_mode()
    def _rewards(self, batch: list[Encoding]) -> list[float]:
        config = self._classifier.config
        # A decoder finds its last token by the model's padding id, which the tokenizer's may differ from.
        inputs = {
            key: torch.nn.utils.rnn.pad_sequence(
                [torch.tensor(encoding[key]) for encoding in batch],
                batch_first=True,
                padding_value=(config.pad_token_id or 0) if key == "input_ids" else 0,
            ).to(self.device)
            for key in batch[0]
        }
        logits = self._classifier(**inputs).logits.float()
        return (logits[:, 0] if config.num_labels == 1 else logits.softmax(-1)[:, config.label2id[self.label]]).tolist()
