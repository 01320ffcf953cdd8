"""`model.lora.train_tokens`: a few trained rows that stand in for those of a frozen embedding and head.

They mean what PEFT's `trainable_token_indices` do, and are exported as those. PEFT's own layer copies the whole matrix
in every pass and takes its whole gradient, and it cannot wrap a head that computes its logits in chunks.
"""

from typing import Any

import torch
from torch import Tensor, nn

from rlhf.runtime.errors import InputError
from rlhf.runtime.text import printable

ROWS = "token_rows"  # the parameter's name, in the embedding and in the head


def token_ids(tokenizer: Any, tokens: list[str], vocabulary: int) -> list[int]:
    """Return the sorted ids of `tokens`. Each is an entry of the vocabulary, or a text of one token."""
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
    """Adds the rows to the modules that use them, so that ZeRO-3 gathers them there. A tied head shares them."""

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
        self._index = self._index.to(device)
        return self._index

    def _embed(self, embedding: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        """The rows are in the graph even where no token is theirs, as every rank must have their gradient."""
        if not self.enabled:
            return output
        is_trained, row = (inputs[0][..., None] == self.index(output.device)).max(-1)
        trained = nn.functional.embedding(row, embedding.token_rows)
        if hasattr(embedding, "embed_scale"):
            trained = trained * torch.as_tensor(embedding.embed_scale).to(trained.dtype)
        return torch.where(is_trained[..., None], trained, output)
