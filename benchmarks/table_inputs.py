"""The seeded models and data of `table.py`. Nothing is downloaded."""

import itertools
import math
import random
import string
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from workloads import write_rows

GROUP = 8  # samples per prompt
TURNS, TURN_WORDS = 3, 16  # of a tool-using episode
START, END = "<|im_start|>", "<|im_end|>"
CALL = '<tool_call>{"name": "look_up", "arguments": {}}</tool_call>'
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PROMPT_MARKUP, RESPONSE_MARKUP = 19, 2  # tokens that the template adds
FIRST_WORD = 3 + 256  # lower ids are the three tokens above, and single bytes


@dataclass(frozen=True)
class Size:
    """One input of a row."""

    count: int = 2  # prompts or rows in a step, or items to score
    prompt: int = 32  # tokens
    response: int = 8
    scale: int = 1  # the model has this many times the table's layers and vocabulary

    def shrunk(self) -> "Size":
        return Size(min(self.count, 2), min(self.prompt, 32), min(self.response, 8), min(self.scale, 2))


@dataclass(frozen=True)
class Case:
    """What one side of a row is given."""

    size: Size
    model: str  # its folder
    work: Path  # an empty folder
    seed: int
    steps: int  # of which the first warms up
    vllm_url: str | None = None

    @property
    def model_file(self) -> Path:
        return Path(self.model, "model.safetensors")


def llama_settings(layers: int, tiny: bool) -> dict:
    """Return the config of SmolLM2-135M with `layers` of its 30, and as much of its vocabulary.

    So the output head keeps its share of the work.
    """
    if tiny:
        hidden, inner, heads, kv_heads, vocabulary = 64, 128, 2, 1, 1024
    else:
        hidden, inner, heads, kv_heads, vocabulary = 576, 1536, 9, 3, 64 * round(49_152 * layers / 30 / 64)
    return {
        "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "num_attention_heads": heads,
        "num_key_value_heads": kv_heads, "vocab_size": vocabulary, "max_position_embeddings": 8192,
        "bos_token_id": 0, "eos_token_id": 1,
    }  # fmt: skip


def count_parameters(settings: dict) -> int:
    with torch.device("meta"):
        return transformers.LlamaModel(transformers.LlamaConfig(**settings)).num_parameters()  # the head is tied


def make_model(folder: Path, kind: str, settings: dict, seed: int) -> None:
    """Save a random Llama and its tokenizer. `kind` is `policy`, `tool_caller` or `classifier`."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    tokenizer = make_tokenizer(settings["vocab_size"])
    if kind == "classifier":
        config = transformers.LlamaConfig(**settings, num_labels=1, pad_token_id=tokenizer.pad_token_id)
        model = transformers.LlamaForSequenceClassification(config)
    else:
        config = transformers.LlamaConfig(**settings, tie_word_embeddings=kind == "policy")
        model = transformers.LlamaForCausalLM(config)
    if kind == "tool_caller":
        wire_tool_calls(model, tokenizer)
    draft = folder.with_name(f"{folder.name}.draft")
    model.save_pretrained(draft)
    tokenizer.save_pretrained(draft)
    draft.rename(folder)


def spellings() -> Iterator[str]:
    """Yield a to z, then aa to zz, and so on."""
    for length in itertools.count(1):
        yield from map("".join, itertools.product(string.ascii_lowercase, repeat=length))


def make_tokenizer(size: int) -> transformers.PreTrainedTokenizerFast:
    """Build a byte-level BPE with a chat template. Each of the first `spellings`, after a space, is one token."""
    words = [f"Ġ{word}" for word in itertools.islice(spellings(), size - FIRST_WORD)]  # Ġ stands for a space
    tokens = [START, END, CALL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    merges = [(word[:-1], word[-1]) for word in words]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([START, END])
    tokenizer.add_tokens([CALL])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END, pad_token=START, chat_template=TEMPLATE
    )


@torch.no_grad()
def wire_tool_calls(model: transformers.LlamaForCausalLM, tokenizer: transformers.PreTrainedTokenizerFast) -> None:
    """Set the embeddings and the head so that every turn is `TURN_WORDS` random words, a tool call and the end token.

    The tokens are put in a chain of sets. Each set has a hidden dimension of its own, which outweighs what the layers
    add, and from which the head predicts the next set.
    """
    words = torch.arange(FIRST_WORD, len(tokenizer)).tensor_split(TURN_WORDS)
    chain = [tokenizer.encode("\n"), *words, tokenizer.encode(CALL), tokenizer.encode(END)]
    for dimension, (current, following) in enumerate(itertools.pairwise(chain)):
        model.model.embed_tokens.weight[current, dimension] = 100
        model.lm_head.weight[following, dimension] = 24 / math.sqrt(model.config.hidden_size)  # a logit of 24


WORDS = list(itertools.islice(spellings(), 700))  # each is one token of every model here


def random_text(rng: random.Random, tokens: int) -> str:
    return "".join(f" {word}" for word in rng.choices(WORDS, k=max(tokens, 1)))


def look_up() -> str:
    """Looks up the next clue."""
    return random_text(random.Random(0), TURN_WORDS)


def message(role: str, rng: random.Random, tokens: int) -> list[dict]:
    """Make a chat of one message, which has this many tokens once the template is applied."""
    markup = PROMPT_MARKUP if role == "user" else RESPONSE_MARKUP
    return [{"role": role, "content": random_text(rng, tokens - markup)}]


def write_prompts(case: Case, steps: int) -> str:
    """Write the prompts of this many steps. They share no text but the template's."""
    rng = random.Random(case.seed)
    rows = [{"prompt": message("user", rng, case.size.prompt)} for _ in range(steps * case.size.count)]
    return write_rows(case.work / "prompts.jsonl", rows)


def write_examples(case: Case, method: str, steps: int) -> str:
    """Write this many steps' rows for `sft`, or else pairs. Lengths vary by a quarter, and even out every two rows."""
    rng, rows = random.Random(case.seed), []
    answers = ["completion"] if method == "sft" else ["chosen", "rejected"]
    means = {"prompt": case.size.prompt} | dict.fromkeys(answers, case.size.response)
    while len(rows) < steps * case.size.count:
        offsets = {column: rng.randint(-(mean // 4), mean // 4) for column, mean in means.items()}
        for sign in (1, -1):
            row = {}
            for column, mean in means.items():
                row[column] = message("assistant" if column in answers else "user", rng, mean + sign * offsets[column])
            rows.append(row)
    return write_rows(case.work / "rows.jsonl", rows)
