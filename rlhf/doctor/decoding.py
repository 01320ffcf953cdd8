"""The local engine's attention in bfloat16, on keys and queries of Qwen2.5's size, against a softmax in float64."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.doctor.findings import Distance
from rlhf.doctor.tensors import enlarge_like_qwen25, random_tensor, worst_row
from rlhf.models.kernels.attention import Attention
from rlhf.samplers.local.cache import SharedPromptCache

HEAD_SIZE, KEY_HEADS, RATIO, VOCABULARY = 128, 2, 7, 64
SCALE = HEAD_SIZE**-0.5
PROMPTS, STEPS = (range(33), range(33), range(40, 45)), 8


class _OneLayer:
    """A model of one attention layer. It stores each token's query, key and value, so that all inputs are exact."""

    config = SimpleNamespace(model_type="one attention")

    def __init__(self, device: torch.device, with_sinks: bool) -> None:
        generator, self.device = torch.Generator().manual_seed(0), device
        self._query, self._key, self._value = (
            random_tensor(generator, device, VOCABULARY, heads, HEAD_SIZE)
            for heads in (RATIO * KEY_HEADS, KEY_HEADS, KEY_HEADS)
        )
        enlarge_like_qwen25(self._query, self._key)
        # A sink takes a share only if it is as large as the scores.
        typical = (self._query[0, :, -1].float() * self._key[0, 0, -1]) * SCALE
        self._sinks = typical if with_sinks else None

    def __call__(self, input_ids: Tensor, attention: Attention, **_: Any) -> Any:
        query, key, value = (table[input_ids] for table in (self._query, self._key, self._value))
        return SimpleNamespace(last_hidden_state=attention(query, key, value, 0, SCALE, None, None, self._sinks))

    def exact_output(self, tokens: list[int]) -> Tensor:
        """Compute the last token's output in float64."""
        keys, values = (table[tokens].double().repeat_interleave(RATIO, 1) for table in (self._key, self._value))
        scores = torch.einsum("hd,khd->hk", self._query[tokens[-1]].double(), keys) * SCALE
        if self._sinks is not None:
            scores = torch.cat([scores, self._sinks.double()[:, None]], 1)
        return torch.einsum("hk,khd->hd", scores.softmax(1)[:, : len(tokens)], values)


@torch.inference_mode()
def compare_decoding(device: torch.device, limit: float) -> Iterator[Distance]:
    for with_sinks in (False, True):
        model, rows = _OneLayer(device, with_sinks), [list(prompt) for prompt in PROMPTS]
        cache, rng = SharedPromptCache(model, prefill_tokens=64), np.random.default_rng(0)
        output = cache.add([np.array(row, np.int32) for row in rows], STEPS)
        for step in range(STEPS):
            if step:
                for row in rows:
                    row.append(int(rng.integers(VOCABULARY)))
                output = cache.advance([row[-1] for row in rows])
            expected = torch.stack([model.exact_output(row) for row in rows])
            where = (
                f"the local engine's {'decoding' if step else 'prefill'} {'with' if with_sinks else 'without'} sinks"
            )
            yield Distance("bfloat16", where, worst_row(output, expected), limit)
