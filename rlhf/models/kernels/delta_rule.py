"""The gated delta rule in plain PyTorch, a chunk of tokens at a time (Yang et al., "Gated Delta Networks", 2024).

Only the state passes from chunk to chunk, in three small operations each way. All else is done for all chunks at once.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

CHUNK = 64  # the most tokens in a chunk
NORM_EPSILON = 1e-6  # the models' own, in the L2 norm of queries and keys


def chunked_delta_rule(inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Run the gated delta rule, and return the outputs and each sequence's final state.

    The inputs are the query, key, value, log of the decay and write strength, each [sequences, tokens, heads, ...].
    Queries and keys are normalized here. A state is [sequences, heads, key size, value size], and None means zeros.
    The outputs are [sequences, tokens, heads, value size] in the query's dtype. The final states are float32.
    """
    sequences, tokens, heads, value_size = inputs[2].shape
    chunk = math.ceil(tokens / math.ceil(tokens / CHUNK))  # equal chunks, with the least padding
    query, key, value, log_decay, strength = (_to_chunks(tensor, chunk) for tensor in inputs)
    key_size = key.shape[3]
    if state is None:
        state = key.new_zeros(sequences, heads, key_size, value_size)
    key = key * _inverse_norm(key)
    query_scale = _inverse_norm(query) * key_size**-0.5

    # Decays are taken only from an earlier token to a later one. The other way they would overflow.
    log_decay = log_decay.cumsum(2)
    identity = torch.eye(chunk, dtype=key.dtype, device=key.device)
    later = torch.full_like(identity, -torch.inf).triu(1)
    between = (log_decay[..., None] - log_decay[..., None, :] + later).exp()
    from_start, to_end = log_decay.exp(), (log_decay[..., -1:] - log_decay).exp()

    # A token writes its value less what the state holds for its key, which includes the chunk's earlier writes.
    overlaps = key @ key.mT * between * strength[..., None]
    mixing = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True) * strength[..., None, :]
    starts, writes, last = _PassState.apply(
        state.flatten(0, 1).to(key.dtype), mixing @ value, (mixing * from_start[..., None, :]) @ key,
        key * to_end[..., None], from_start[..., -1, None, None],
    )  # fmt: skip
    from_writes = (query @ key.mT * between * query_scale) @ writes
    output = from_writes + (query * (query_scale * from_start[..., None])) @ starts
    output = output.unflatten(1, (sequences, heads)).permute(1, 0, 3, 2, 4)
    output = output.to(inputs[0].dtype, memory_format=torch.contiguous_format).flatten(1, 2)
    return output[:, :tokens], last.unflatten(0, (sequences, heads))


def _to_chunks(tensor: Tensor, chunk: int) -> Tensor:
    """Pad [sequences, tokens, heads, ...] and lay it out as [chunks, sequences × heads, chunk, ...] in float32."""
    if padding := -tensor.shape[1] % chunk:
        tensor = nn.functional.pad(tensor, (0, 0) * (tensor.dim() - 2) + (0, padding))
    chunks = tensor.unflatten(1, (-1, chunk)).transpose(0, 1).transpose(2, 3)
    return chunks.to(torch.float32, copy=True, memory_format=torch.contiguous_format).flatten(1, 2)


def _inverse_norm(vectors: Tensor) -> Tensor:
    return (torch.linalg.vector_norm(vectors, dim=3, keepdim=True).square() + NORM_EPSILON).rsqrt()


class _PassState(torch.autograd.Function):
    """The recurrence over chunks, which returns each chunk's first state, its writes, and the last state.

        writes[i] = values[i] - reads[i] @ state[i]
        state[i + 1] = decays[i] * state[i] + keys[i].mT @ writes[i]

    Autograd would record a dozen operations for each chunk, where the backward pass needs three.
    """

    @staticmethod
    def forward(
        ctx: Any, first: Tensor, values: Tensor, reads: Tensor, keys: Tensor, decays: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        starts, last, writes = first.new_empty(len(values), *first.shape), first.new_empty(first.shape), values.clone()
        states = [*starts.unbind(), last]
        states[0].copy_(first)
        for state, after, write, read, key, decay in zip(
            states[:-1], states[1:], writes, reads, keys.mT, decays, strict=True
        ):
            write.baddbmm_(read, state, alpha=-1)
            torch.mul(state, decay, out=after).baddbmm_(key, write)
        ctx.save_for_backward(starts, writes, reads, keys, decays)
        return starts, writes, last

    @staticmethod
    def backward(ctx: Any, starts_grad: Tensor, writes_grad: Tensor, last_grad: Tensor) -> tuple[Tensor, ...]:
        starts, writes, reads, keys, decays = ctx.saved_tensors
        states_grad = torch.cat([starts_grad, last_grad[None]])
        writes_grad = writes_grad.clone(memory_format=torch.contiguous_format)
        each = states_grad.unbind()
        chunks = zip(each[:-1], each[1:], writes_grad, reads.mT, keys, decays, strict=True)
        for state_grad, after_grad, write_grad, read, key, decay in reversed(list(chunks)):
            write_grad.baddbmm_(key, after_grad)
            state_grad.addcmul_(after_grad, decay).baddbmm_(read, write_grad, alpha=-1)
        afters_grad = states_grad[1:]
        reads_grad, keys_grad = (writes_grad @ starts.mT).neg_(), writes @ afters_grad.mT
        # A copy, so that the first state's gradient does not keep those of all the others in memory.
        return each[0].clone(), writes_grad, reads_grad, keys_grad, (starts * afters_grad).sum((2, 3), keepdim=True)
