"""Each character of a response is traced to the token that it was decoded from."""

import functools
import random
import time

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from rlhf.chat.offsets import TokenLocator
from rlhf.chat.template import ChatFormat
from rlhf.config.data import OfflineDataConfig
from rlhf.types import TurnSpan
from tests.support.episodes import Stage
from tests.support.templates import TEMPLATES

CHARACTERS = "ab  \n.é中文字😀😁"


@functools.cache
def tokenizer_of(kind):
    """Byte-level BPE has merges that straddle characters. SentencePiece spells rare characters byte by byte."""
    if kind == "bytes":
        rng, inner = random.Random(0), Tokenizer(models.BPE())
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
        texts = ["".join(rng.choices(CHARACTERS, k=40)) for _ in range(50)] + ["中文", "文字", "😀😁"] * 200
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        inner.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=290, initial_alphabet=alphabet))
    else:
        pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", ".", "中", "▁a", "ab"]
        merges = [("▁", "a"), ("a", "b")]
        inner = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, byte_fallback=True))
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        inner.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>", pad_token="<pad>")


def located(tokenizer, tokens):
    text = tokenizer.decode(tokens, skip_special_tokens=True)
    locator = TokenLocator(ChatFormat(tokenizer, OfflineDataConfig()))
    return text, locator.locate(np.int32(tokens), text, TurnSpan(0, len(text))).tolist()


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_a_character_belongs_to_the_first_token_after_which_it_can_be_read(kind):
    tokenizer, rng = tokenizer_of(kind), random.Random(1)
    for _ in range(60):
        # Tokenized in parts, so that they are not the tokens that the whole text would get.
        parts = ["a", *("".join(rng.choices(CHARACTERS, k=rng.randrange(12))) for _ in range(4))]
        tokens = [token for part in parts for token in tokenizer.encode(part + rng.choice(["", "<pad>"]))]
        text, owners = located(tokenizer, tokens)
        prefixes = [tokenizer.decode(tokens[: count + 1], skip_special_tokens=True) for count in range(len(tokens))]
        ends = range(1, len(text) + 1)
        assert owners == [next(k for k, seen in enumerate(prefixes) if seen.startswith(text[:end])) for end in ends]


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_invalid_bytes_do_not_shift_the_text_after_them(kind):
    tokenizer, rng = tokenizer_of(kind), random.Random(2)
    dot = tokenizer.convert_tokens_to_ids(".")
    noise = [token for token in range(len(tokenizer)) if "." not in tokenizer.decode([token])]
    for _ in range(100):
        tokens = [dot if rng.random() < 0.2 else rng.choice(noise) for _ in range(40)]
        text, owners = located(tokenizer, tokens)
        assert owners == sorted(owners)
        assert [owner for owner, each in zip(owners, text, strict=True) if each == "."] == [
            index for index, token in enumerate(tokens) if token == dot
        ]


@pytest.mark.parametrize(
    ("template", "stop", "turn"),
    [
        ("qwen3", "<|im_end|>", ["<think>", "中 <", "/think> 文", "</think>", "\n\n字", "<|im_end|>"]),
        (
            "gptoss",
            "<|return|>",
            ["<|channel|>analysis<|message|>final 中<think>文<|end|><|start|>assistant"
             "<|channel|>final<|message|>final字<|return|>"],
        ),
        ("qwen2_5", "<|im_end|>", ["◁think▷中 </think>文◁/think▷ 字<|im_end|>"]),
    ],
)  # fmt: skip
def test_reasoning_tags_that_are_translated_or_escaped_do_not_shift_the_text(template, stop, turn):
    stage = Stage(TEMPLATES[template], [stop])
    sample = stage.run(turn)
    tokens, text = sample.sequences[0].response, sample.response
    assert text != stage.text(tokens[:-1])
    owners = TokenLocator(stage.runner.chat).locate(tokens, text, sample.turn_spans[0])
    for mark in "中文字":
        assert stage.text(tokens[: owners[text.index(mark)] + 1]).endswith(mark)
    if template == "gptoss":  # the answer's own word, and not the header's
        assert stage.text(tokens[: owners[text.rindex("final")] + 1]).endswith("final<|message|>f")


def test_time_grows_linearly_even_in_a_run_of_invalid_bytes():
    tokenizer = tokenizer_of("bytes")
    half = tokenizer.convert_tokens_to_ids(["ä", "¸"])  # two of the three bytes of 中

    def seconds(count):
        began = time.process_time()
        located(tokenizer, half * count)
        return time.process_time() - began

    assert seconds(40_000) < 30 * max(seconds(4_000), 0.005)
