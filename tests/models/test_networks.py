import pytest
import torch

import rlhf
from rlhf.models import heads
from rlhf.models.networks import language_model
from rlhf.models.packing import pack
from rlhf.models.pretrained import open_companion, open_pretrained
from tests.support.models import END, WORDS
from tests.support.samples import sequence

CPU = torch.device("cpu")


@pytest.mark.parametrize(("tokens", "cap"), [(0, None), (1, None), (23, None), (23, 2.5)])
@pytest.mark.parametrize("candidates", [0, 3])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_chunked_head_equals_autograd_on_whole_logits(monkeypatch, tokens, cap, candidates, device):
    monkeypatch.setitem(heads.CHUNK_LOGITS, device, 5 * 50)
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, 8, device=device, requires_grad=True) for rows in (tokens, 50))
    targets, others = (torch.randint(50, shape, device=device) for shape in ((tokens,), (tokens, candidates)))
    direction = torch.randn(tokens, 2 + candidates, device=device)
    head = heads.LogprobHead(torch.nn.Parameter(weight), 0.7, cap=cap)
    logits = hidden.double() @ weight.double().T
    distribution = (((logits / cap).tanh() * cap if cap else logits) / 0.7).log_softmax(1)
    expected = torch.stack([distribution[range(tokens), targets], -(distribution.exp() * distribution).sum(1)], 1)
    expected = torch.cat([expected, distribution.gather(1, others)], 1)
    actual = head(hidden, targets, heads.HeadOptions(entropy_gradient=True), others if candidates else None)
    results = [
        (rows, *torch.autograd.grad((rows * direction).sum(), (hidden, matrix)))
        for rows, matrix in ((actual, head.weight), (expected.float(), weight))
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_padding_changes_neither_loss_nor_gradient(tiny):
    """The only padding is the filler that evens out shards. The pad id, also in the prompt, is the end id."""
    network = language_model(open_pretrained(str(tiny()), "model.name"), torch.float64, 1.0)
    sequences = [sequence([5, END, 9], tokens) for tokens in ([5, 6, END], [8, 9, 10, 11, 12, END])]

    def loss_and_gradient(shards):
        parts = [pack(sequences, shard, shards, CPU) for shard in range(shards)]
        whole = pack(sequences, 0, 1, CPU)
        padded = {name: torch.cat([getattr(part, name) for part in parts]) for name in ("tokens", "positions")}
        batch = type(whole)(**vars(whole) | padded | {"tree": parts[0].tree})
        rows = network(batch)
        assert len(rows) == 9
        return len(batch.tokens), (rows[:, 0].sum(), *torch.autograd.grad(rows[:, 0].sum(), list(network.parameters())))

    (plain_tokens, plain), (padded_tokens, padded) = loss_and_gradient(1), loss_and_gradient(9)
    assert (plain_tokens, padded_tokens) == (10, 18)
    torch.testing.assert_close(padded, plain, atol=1e-12, rtol=1e-12)


@pytest.mark.parametrize(
    ("architecture", "config", "words"),
    [
        ("starcoder2", {}, "starcoder2.*model.unlisted=true"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic RoPE"),
    ],
)
def test_a_model_that_packing_would_get_wrong_is_refused_by_name(tiny, architecture, config, words):
    with pytest.raises(rlhf.InputError, match=rf"model\.name=.*{words}"):
        open_pretrained(str(tiny(architecture, **config)), "model.name")


def test_a_folder_that_is_no_model_is_refused(tmp_path):
    with pytest.raises(rlhf.InputError, match="not a model folder"):
        open_pretrained(str(tmp_path), "model.name")


def test_a_teacher_with_other_token_ids_is_refused(tiny):
    policy, swapped = open_pretrained(str(tiny()), "model.name"), tiny(words=[*WORDS[:-2], WORDS[-1], WORDS[-2]])
    with pytest.raises(rlhf.InputError, match=r"algorithm\.teachers\.a=.*other token ids"):
        open_companion(str(swapped), "algorithm.teachers.a", policy)
