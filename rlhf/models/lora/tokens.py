"""`model.lora.train_tokens`: training single rows of a frozen embedding and head, and finding those that need it.

A token that pretraining never saw keeps its initial row, zero or the mean, or drifts together with the other unused
tokens. LoRA leaves such rows alone, so the model could neither tell that token from the others nor learn to write it.
"""

import json
import math
import re
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME

from rlhf.chat.template import ChatFormat
from rlhf.config.data import SourcesConfig
from rlhf.models.pretrained import Pretrained, find_file
from rlhf.runtime.errors import InputError
from rlhf.runtime.text import printable

ROWS = "token_rows"  # the parameter's name, in the embedding and in the head

# Gaps between rows, as shares of a typical row's distance from the mean. Words are 0.45 or more from each other.
UNTRAINED_GAP = 0.125  # once a model is known to be a base, control tokens with a smaller gap are trained
# Fine-tuning moves rows very little, so only smaller gaps show that a model is a base. In the head, SmolLM2-135M's
# end-of-turn token is 0.02 from an unused one, and 0.2 in the instruct model.
UNWRITABLE_GAP, IDENTICAL_GAP = 0.04, 0.003
_SAMPLE_ROWS = _CHUNK_ROWS = 4096
_EMBEDDING = re.compile(r"(\D*\.)?(embed_tokens|embed_in|word_embeddings|wte)\.weight")
_HEAD = re.compile(r"(\D*\.)?(lm_head|embed_out)\.weight")
_TAG = re.compile(r"<[^<>\s]+>")


def token_ids(tokenizer: Any, tokens: list[str], vocabulary: int) -> list[int]:
    """Return the sorted ids of `tokens`. Raise InputError unless each is one token with an id below `vocabulary`."""
    known, ids = tokenizer.get_vocab(), set()
    for token in tokens:
        found = [known[token]] if token in known else tokenizer.encode(token, add_special_tokens=False)
        is_unknown = token not in known and found == [tokenizer.unk_token_id]
        if len(found) != 1 or is_unknown or found[0] >= vocabulary:
            raise InputError(
                f"model.lora.train_tokens has {printable(token)!r}, which is not one token of the model's embedding."
            )
        ids.add(found[0])
    return sorted(ids)


class TrainedTokens:
    """Trainable rows that override those of the tokens `ids` in a frozen embedding and output head.

    The rows are parameters of the modules that use them, so that ZeRO-3 gathers them there, and a tied head shares
    them. They are exported as PEFT's `trainable_token_indices`. PEFT's own layer is not used, because it copies the
    whole matrix in every pass, takes its whole gradient, and cannot wrap a head that computes logits in chunks.
    """

    def __init__(self, ids: list[int], embedding: Any, head: Any | None) -> None:
        self.ids, self.enabled = ids, True
        self._index = torch.tensor(ids)
        embedding.token_rows = nn.Parameter(embedding.weight.data[ids])
        embedding.register_forward_hook(self._embed)
        if head is not None:
            is_tied = head.weight is embedding.weight
            head.token_rows = embedding.token_rows if is_tied else nn.Parameter(head.weight.data[ids])
            head.trained_tokens = self

    def index(self, device: torch.device) -> Tensor:
        """Return the trained tokens' ids as a tensor on `device`."""
        self._index = self._index.to(device)
        return self._index

    def _embed(self, embedding: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        """Replace the embedding's output by the trained row wherever the input is a trained token (a forward hook).

        The rows enter the graph even if no such token occurs, because every rank must produce their gradient.
        """
        if not self.enabled:
            return output
        is_trained, row = (inputs[0][..., None] == self.index(output.device)).max(-1)
        trained = nn.functional.embedding(row, embedding.token_rows)
        if hasattr(embedding, "embed_scale"):
            trained = trained * torch.as_tensor(embedding.embed_scale).to(trained.dtype)
        return torch.where(is_trained[..., None], trained, output)


def untrained_tokens(source: Pretrained, data: SourcesConfig) -> list[str]:
    """Return the chat template's control tokens whose embedding rows look untrained, without loading the model.

    Returns an empty list if the model can already read a prompt and end a turn. So a chat model whose tokens for tools
    or images are unused keeps an adapter that vLLM can load.
    """
    tokenizer = source.tokenizer
    try:
        turns = ChatFormat(tokenizer, data, stop_tokens=source.stop_tokens).turns
    except InputError:  # there is no template, or it writes no answers
        return []
    end, prompt = turns.end, turns.prompt_markup
    written = f"{prompt}{turns.chat_markup}{end} {tokenizer.chat_template}"
    known = tokenizer.get_vocab()
    controls = {token for token in (*tokenizer.get_added_vocab(), *_TAG.findall(written)) if token.strip() in written}
    ids = {
        token: known[token] for token in controls if token.strip() and known.get(token, -1) in range(source.vocabulary)
    }
    embedding, head = _embedding_and_head(source.weights)
    padding = getattr(source.text_config, "pad_token_id", None)
    read = _row_gaps(embedding, ids, padding)
    emitted = read if head is None else _row_gaps(head, ids, padding)

    is_new_end = end in ids and ids[end] not in source.stop_tokens  # so the model was not trained on this template
    cannot_end = end in ids and emitted[end] <= UNWRITABLE_GAP
    cannot_read = any(read[token] <= IDENTICAL_GAP for token in ids if token in prompt)
    if not (is_new_end or cannot_end or cannot_read):
        return []
    untrained = (
        token for token in ids if min(read[token], emitted[token]) <= UNTRAINED_GAP or (is_new_end and token == end)
    )
    return sorted(untrained, key=ids.__getitem__)


def _row_gaps(matrix: Tensor | None, ids: dict[str, int], padding: int | None) -> dict[str, float]:
    """Return each token's distance to the nearest of zero, the mean row and any other row of `matrix`.

    The unit is a typical row's distance from the mean. A token that cannot be judged gets infinity.
    """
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
    """Read the input embedding and output head of the model `name`, with None for one that is not stored.

    For a hub model, only the shards that hold them are downloaded.
    """
    embedding = head = None
    try:
        for path in filter(None, (find_file(name, shard) for shard in _embedding_shards(name))):
            for key, tensor in load_state_dict(str(path)).items():
                if _EMBEDDING.fullmatch(key):
                    embedding = tensor
                elif _HEAD.fullmatch(key):
                    head = tensor
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise InputError(f"the weights of {name} cannot be opened: {error}") from None
    return embedding, head


def _embedding_shards(name: str) -> set[str]:
    for file in (SAFE_WEIGHTS_NAME, WEIGHTS_NAME):
        if find_file(name, file):
            return {file}
        if index := find_file(name, f"{file}.index.json"):
            shards = json.loads(index.read_bytes())["weight_map"]
            return {shard for key, shard in shards.items() if _EMBEDDING.fullmatch(key) or _HEAD.fullmatch(key)}
    return set()
