"""Finds the control tokens of a chat template that a base model never trained, before the model is loaded.

A token that pretraining never met keeps its first value, zero or the mean, or drifts together with all the other unused
tokens. LoRA leaves such rows alone, so the model could not tell the token from the others, nor learn to write it.
"""

import json
import re
from collections.abc import Iterator

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME

from rlhf.config.data import SourcesConfig
from rlhf.data.chat import ChatFormat
from rlhf.data.turns import TurnFinder
from rlhf.models.model_files import find_file
from rlhf.models.pretrained import Pretrained
from rlhf.runtime.errors import InputError

# Of a typical row's distance from the mean. SmolLM2-135M's end-of-turn token is 0.02 from an unused one in the base
# model and 0.2 in the instruct model. Words are 0.45 or more from each other.
NEAR = 0.125
_SAMPLE_ROWS = _CHUNK_ROWS = 4096
_EMBEDDING_OR_HEAD = re.compile(r"(\D*\.)?(embed_tokens|embed_in|word_embeddings|wte|lm_head|embed_out)\.weight")
_TAG = re.compile(r"<[^<>\s]+>")


def untrained_tokens(source: Pretrained, data: SourcesConfig) -> list[str]:
    """Return the template's untrained control tokens, or none if those of a plain chat are all trained.

    So a chat model whose tokens for tools or images are unused keeps an adapter that vLLM can load.
    """
    tokenizer = source.tokenizer
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    try:
        template = ChatFormat(tokenizer, data)
        end = TurnFinder(template, source.stop_tokens).end
        plain = template.render(chat[:1], True) + template.render(chat, False) + end
    except InputError:  # there is no template, or it writes no answers
        return []
    written, known = f"{plain} {tokenizer.chat_template}", tokenizer.get_vocab()
    controls = {token for token in (*tokenizer.get_added_vocab(), *_TAG.findall(written)) if token.strip() in written}
    ids = {
        token: known[token] for token in controls if token.strip() and known.get(token, -1) in range(source.vocabulary)
    }
    # A model that does not stop at the end of a turn was not trained on this template.
    untrained = {known[end]} - source.stop_tokens if end in ids else set()
    for matrix in _embedding_and_head(source.weights):
        untrained |= _indistinct(matrix, [number for number in ids.values() if number < len(matrix)])
    tokens = sorted((token for token in ids if ids[token] in untrained), key=ids.__getitem__)
    return tokens if any(token in plain for token in tokens) else []


def _indistinct(matrix: Tensor, ids: list[int]) -> set[int]:
    """Return those of `ids` whose rows are near zero, the mean, or another token's row."""
    sample = matrix[:: max(len(matrix) // _SAMPLE_ROWS, 1)].float()
    mean, rows = sample.mean(0, keepdim=True), matrix[ids].float()
    others = (torch.zeros_like(mean), mean, *matrix.split(_CHUNK_ROWS))
    distances = torch.cat([torch.cdist(rows, part.float()) for part in others], dim=1)
    nearest = distances.kthvalue(2).values  # the first is the row itself
    is_near = nearest <= NEAR * (sample - mean).norm(dim=1).median()
    return {number for number, near in zip(ids, is_near.tolist(), strict=True) if near}


def _embedding_and_head(name: str) -> Iterator[Tensor]:
    """Yield the two matrices from the model's files. Of a hub model, only the shards that hold them are downloaded."""
    try:
        for path in filter(None, (find_file(name, shard) for shard in _shards(name))):
            tensors = load_state_dict(str(path))
            yield from (tensor for key, tensor in tensors.items() if _EMBEDDING_OR_HEAD.fullmatch(key))
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise InputError(f"the weights of {name} cannot be opened: {error}") from None


def _shards(name: str) -> set[str]:
    for file in (SAFE_WEIGHTS_NAME, WEIGHTS_NAME):
        if find_file(name, file):
            return {file}
        if index := find_file(name, f"{file}.index.json"):
            shards = json.loads(index.read_bytes())["weight_map"]
            return {shard for key, shard in shards.items() if _EMBEDDING_OR_HEAD.fullmatch(key)}
    return set()
