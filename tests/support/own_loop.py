"""A user's own loop on `rlhf.Policy`, and the same loop in plain float64 PyTorch."""

import random
from types import SimpleNamespace

import torch

import rlhf
from tests.support.models import VOCABULARY, load

RATES = (0.05, 0.02)


def policy_settings(model, folder, **train):
    return {
        "output_dir": str(folder / "run"),
        "model": {"name": str(model), "dtype": "float32"},
        "optimizer": {"name": "sgd", "lr": 0.05, "max_grad_norm": None},
        "rollout": {"engine": "local", "max_new_tokens": 6},
        "train": {"micro_batch_tokens": 40} | train,
    }


def make_items(seed):
    """Return sequences with masks, candidates and data, and pairs of plain ones."""
    rng = random.Random(seed)

    def words(most):
        return rng.choices(range(3, VOCABULARY), k=rng.randint(1, most))

    singles, pairs = [], []
    for width in (1, 2, 3):
        prompt = words(15)
        for _ in range(3):
            response = words(12)
            mask = [True, *(rng.random() < 0.7 for _ in response[1:])]
            candidates = [rng.sample(range(VOCABULARY), width) for _ in range(sum(mask))]
            singles.append(rlhf.Sequence(prompt, response, mask, candidates, data=rng.uniform(-1, 1)))
        pairs.append((rlhf.Sequence(prompt, words(12)), rlhf.Sequence(words(9), words(12))))
    rng.shuffle(singles)
    return singles, pairs


def single_loss(sequence, outputs):
    candidates = outputs.candidate_logprobs.logsumexp(1)
    return (-sequence.data * outputs.logprobs - 0.1 * outputs.entropy - 0.2 * candidates).mean()


def pair_loss(pair, outputs):
    return -torch.nn.functional.logsigmoid(outputs[0].logprobs.mean() - outputs[1].logprobs.mean())


def plain_outputs(model, sequence):
    prompt, response = list(sequence.prompt_tokens), list(sequence.response_tokens)
    mask = torch.tensor([True] * len(response) if sequence.mask is None else sequence.mask, dtype=torch.bool)
    rows = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1][mask].log_softmax(-1)
    return SimpleNamespace(
        rows=rows,
        logprobs=rows.gather(1, torch.tensor(response)[mask, None])[:, 0],
        entropy=-(rows.exp() * rows).sum(1),
        candidate_logprobs=rows.gather(1, torch.tensor(sequence.candidates)) if sequence.candidates else None,
    )


def interleaved_loop(policy, folder):
    """Take two steps, with every other call between the parts of a gradient. Returns each step's loss and norm."""
    figures = []
    for step, rate in enumerate(RATES):
        singles, pairs = make_items(step)
        loss = policy.forward_backward(singles[:1], single_loss)  # fewer items than ranks
        policy.forward(singles[:1])
        policy.save(folder / "checkpoint")
        policy.sample(["w5 w6"], n=3)
        loss += policy.forward_backward(singles[1:], single_loss)
        policy.export(folder / "model")
        loss += policy.forward_backward([], single_loss) + policy.forward_backward(pairs, pair_loss)
        figures += [loss, policy.optim_step(rate)]
    policy.export(folder / "model")
    return figures


def plain_loop(start):
    """Return the model and the figures that `interleaved_loop` should give."""
    model, figures = load(start), []
    for step, rate in enumerate(RATES):
        singles, pairs = make_items(step)
        loss = sum(single_loss(one, plain_outputs(model, one)) for one in singles)
        loss += sum(pair_loss(pair, [plain_outputs(model, one) for one in pair]) for pair in pairs)
        model.zero_grad()
        loss.backward()
        figures += [loss.item(), torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()]
        torch.optim.SGD(model.parameters(), rate).step()
    return model, figures
