import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf.models.packing import pack
from tests.support.trees import distinct_prefixes, forests, token_sequences

CPU = torch.device("cpu")


@given(forests(30) | st.just([]), st.sampled_from([2, 2**17]), st.integers(1, 5))
def test_shards_predict_each_sampled_token_once_from_the_tokens_before_it(shape, vocabulary, shards):
    sequences = token_sequences(shape, vocabulary)
    parts = [pack(sequences, shard, shards, CPU) for shard in range(shards)]
    once = distinct_prefixes(sequences)
    size = max(1, -(-once // shards))
    assert {(part.computed, len(part.tokens), len(part.tree)) for part in parts} == {(once, size, size * shards)}

    tokens, positions = (
        torch.cat([getattr(part, name) for part in parts]).tolist() for name in ("tokens", "positions")
    )
    outputs = []
    for shard, part in enumerate(parts):
        for row, place, target in torch.stack([part.rows, part.predicting + shard * size, part.targets], 1).tolist():
            seen = [key for key in range(place + 1) if place < part.tree.ends[key]]
            assert [positions[key] for key in seen] == list(range(len(seen)))
            outputs.append((row, [*(tokens[key] for key in seen), target]))
    expected = [[*each.prompt, *each.response[: action + 1]] for each in sequences for action in each.actions]
    assert sorted(outputs) == list(enumerate(expected))
    assert {part.outputs for part in parts} == {len(expected)}
