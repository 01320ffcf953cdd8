"""Finds the control tokens of a chat template that a base model never trained, before the model is loaded.

A token that pretraining never met keeps its first value, zero or the mean, or drifts together with all the other unused
tokens. LoRA leaves such rows alone, so the model could not tell the token from the others, nor learn to write it.
"""

import json
import math
import re

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME

from rlhf.chat.template import ChatFormat
from rlhf.chat.turns import TurnFinder
from rlhf.config.data import SourcesConfig
from rlhf.models.model_files import find_file
from rlhf.models.pretrained import Pretrained
from rlhf.runtime.errors import InputError

# Gaps between rows, as shares of a typical row's distance from the mean. Words are 0.45 or more from each other.
NEAR = 0.125  # once a model is known to be a base, a control token this near another is trained
# Fine-tuning moves rows very little, so only smaller gaps show that a model is a base. In the head, SmolLM2-135M's
# end-of-turn token is 0.02 from an unused one, and 0.2 in the instruct model.
UNWRITABLE, IDENTICAL = 0.04, 0.003
_SAMPLE_ROWS = _CHUNK_ROWS = 4096
_EMBEDDING = re.compile(r"(\D*\.)?(embed_tokens|embed_in|word_embeddings|wte)\.weight")
_HEAD = re.compile(r"(\D*\.)?(lm_head|embed_out)\.weight")
_TAG = re.compile(r"<[^<>\s]+>")


def untrained_tokens(source: Pretrained, data: SourcesConfig) -> list[str]:
    """Return the template's untrained control tokens, or none if the model can already read a prompt and end a turn.

    So a chat model whose tokens for tools or images are unused keeps an adapter that vLLM can load.
    """
    tokenizer = source.tokenizer
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    try:
        template = ChatFormat(tokenizer, data)
        end = TurnFinder(template, source.stop_tokens).end
        prompt = template.render(chat[:1], True)
        written = f"{prompt}{template.render(chat, False)}{end} {tokenizer.chat_template}"
    except InputError:  # there is no template, or it writes no answers
        return []
    known = tokenizer.get_vocab()
    controls = {token for token in (*tokenizer.get_added_vocab(), *_TAG.findall(written)) if token.strip() in written}
    ids = {
        token: known[token] for token in controls if token.strip() and known.get(token, -1) in range(source.vocabulary)
    }
    embedding, head = _embedding_and_head(source.weights)
    padding = getattr(source.text_config, "pad_token_id", None)
    read = _gaps(embedding, ids, padding)
    emitted = read if head is None else _gaps(head, ids, padding)

    is_new_end = end in ids and ids[end] not in source.stop_tokens  # so the model was not trained on this template
    cannot_end = end in ids and emitted[end] <= UNWRITABLE
    cannot_read = any(read[token] <= IDENTICAL for token in ids if token in prompt)
    if not (is_new_end or cannot_end or cannot_read):
        return []
    untrained = (token for token in ids if min(read[token], emitted[token]) <= NEAR or (is_new_end and token == end))
    return sorted(untrained, key=ids.__getitem__)


def _gaps(matrix: Tensor | None, ids: dict[str, int], padding: int | None) -> dict[str, float]:
    """Return how far each token's row is from zero, the mean or another row, as a share of a typical distance."""
    gaps = dict.fromkeys(ids, math.inf)
    if matrix is None:
        return gaps
    # A new model's padding row is zero by design. Rows beyond the matrix are an adapter's own.
    ids = {token: row for token, row in ids.items() if row < len(matrix) and (row != padding or matrix[row].any())}
    sample = matrix[:: max(len(matrix) // _SAMPLE_ROWS, 1)].float()
    mean, rows = sample.mean(0, keepdim=True), matrix[list(ids.values())].float()
    others = (torch.zeros_like(mean), mean, *matrix.split(_CHUNK_ROWS))
    distances = torch.cat([torch.cdist(rows, part.float()) for part in others], dim=1)
    nearest = distances.kthvalue(2).values  # the first is the row itself
    return gaps | dict(zip(ids, (nearest / (sample - mean).norm(dim=1).median()).tolist(), strict=True))


def _embedding_and_head(name: str) -> tuple[Tensor | None, Tensor | None]:
    """Read the two matrices, or None for one that is not stored. Of a hub model, only their shards are downloaded."""
    embedding = head = None
    try:
        for path in filter(None, (find_file(name, shard) for shard in _shards(name))):
            for key, tensor in load_state_dict(str(path)).items():
                if _EMBEDDING.fullmatch(key):
                    embedding = tensor
                elif _HEAD.fullmatch(key):
                    head = tensor
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise InputError(f"the weights of {name} cannot be opened: {error}") from None
    return embedding, head


def _shards(name: str) -> set[str]:
    for file in (SAFE_WEIGHTS_NAME, WEIGHTS_NAME):
        if find_file(name, file):
            return {file}
        if index := find_file(name, f"{file}.index.json"):
            shards = json.loads(index.read_bytes())["weight_map"]
            return {shard for key, shard in shards.items() if _EMBEDDING.fullmatch(key) or _HEAD.fullmatch(key)}
    return set()
