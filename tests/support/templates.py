"""The chat templates in TRL's package, and tokenizers and encoders for them."""

import functools
import importlib.util
import re
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rlhf.chat.template import ChatFormat
from rlhf.config.algorithm import OfflineAlgorithmConfig
from rlhf.config.data import OfflineDataConfig
from rlhf.data.examples import Encoder

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
TEMPLATES = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.jinja"))}
# The end-of-turn token, by prefix of the template's name. The longest prefix counts.
ENDS = {
    "cohere": "<|END_OF_TURN_TOKEN|>", "deepseek": "<｜end▁of▁sentence｜>", "gemma": "<end_of_turn>",
    "gemma4": "<turn|>", "diffusion_gemma": "<turn|>", "glm": "<|user|>", "gptoss": "<|return|>",
    "inkling": "<|content_model_end_sampling|>", "laguna": "</assistant>", "llama3": "<|eot_id|>", "mistral": "</s>",
    "muse": "<|eot|>", "olmo3": "</s>", "phi": "<|end|>", "phi4": "<|im_end|>", "phi4_mini": "<|end|>",
    "smolvlm": "<end_of_utterance>", "idefics": "<end_of_utterance>", "": "<|im_end|>",
}  # fmt: skip


def tokenizer_for(template):
    """Build a byte-level tokenizer with the template's tags, and merges that cross the end of a generation prompt."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĠA"]
    inner = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("Ċ", "Ċ"), ("Ġ", "A")]))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    inner.add_special_tokens(sorted(set(re.findall(r"<[^<>\s'\"{}~+]+>|\[/?[A-Z_]{3,}\]", template))))
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template)


def encoder_for(template, stop=None, train_on="assistant", **data):
    tokenizer = tokenizer_for(template)
    stops = {tokenizer.eos_token_id, *tokenizer.encode(stop or "</s>")}
    algorithm = OfflineAlgorithmConfig(name="sft", train_on=train_on)
    return Encoder(ChatFormat(tokenizer, OfflineDataConfig(**data), stop_tokens=stops), algorithm, 10**5)


@functools.cache
def published(name):
    """Return an SFT encoder for one of TRL's templates, and the token that ends its turns."""
    end = ENDS[max((start for start in ENDS if name.startswith(start)), key=len)]
    end = "<|im_end|>" if re.match("olmo3_instruct.*training", name) else end
    return encoder_for(TEMPLATES[name], end), end
