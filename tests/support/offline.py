"""Rows and recipes of the offline methods, and their formulas in float64, a sequence at a time."""

import random

import torch
from torch.nn.functional import logsigmoid
from transformers import AutoModelForSequenceClassification

from tests.support.models import END, WORDS, load
from tests.support.runs import merge, write_rows

BATCH, LR = 4, 0.05
METHODS = {
    "sft": {"name": "sft"},
    "reward_model": {"name": "reward_model", "center_coef": 0.1},
    "sigmoid": {"name": "dpo", "beta": 0.3, "label_smoothing": 0.2, "sft_coef": 0.4},
    "hinge": {"name": "dpo", "loss": "hinge", "beta": 0.5},
    "ipo": {"name": "dpo", "loss": "ipo", "beta": 0.5},
    "simpo": {"name": "dpo", "loss": "simpo"},
    "orpo": {"name": "dpo", "loss": "orpo", "beta": 0.7},
}


def make_pairs(count=7, seed=0):
    rng = random.Random(seed)

    def say(*roles):
        return [{"role": role, "content": " ".join(rng.choices(WORDS[5:], k=rng.randint(1, 9)))} for role in roles]

    return [
        {
            "prompt": say(*["user", "assistant"] * (index % 3), "user"),
            "chosen": say("assistant", *["user", "assistant"] * (index == 2)),
            "rejected": say("assistant"),
            "margin": rng.random(),
        }
        for index in range(count)
    ]


def offline_settings(model, /, folder, method, rows=None, output="run", **sections):
    rows = rows or make_pairs()
    if method == "sft":
        rows = [{"messages": row["prompt"] + row["chosen"]} if "chosen" in row else row for row in rows]
    folder.mkdir(exist_ok=True)
    settings = {
        "output_dir": str(folder / output),
        "model": {"name": str(model), "dtype": "float32"},
        "data": {"train": write_rows(folder / "rows.jsonl", rows), "shuffle": False},
        "algorithm": METHODS[method],
        "optimizer": {"name": "sgd", "lr": LR, "max_grad_norm": None},
        "train": {"batch_size": BATCH},
    }
    return merge(settings, sections)


def load_classifier(folder):
    keywords = {"dtype": torch.float64, "attn_implementation": "eager", "experts_implementation": "eager"}
    model, report = AutoModelForSequenceClassification.from_pretrained(
        folder, num_labels=1, output_loading_info=True, **keywords
    )
    model.config.get_text_config().pad_token_id = END  # as in the tiny tokenizer
    if "score.weight" in report["missing_keys"]:
        model.score.weight.data.zero_()
    return model


def tokens_of(chat, start=0):
    tokens, trained = [], []
    for index, message in enumerate(chat):
        said = [*map(WORDS.index, message["content"].split()), END]
        tokens += [WORDS.index(f"<{message['role']}>"), *said]
        trained += [False, *[message["role"] == "assistant" and index >= start] * len(said)]
    return torch.tensor(tokens), torch.tensor(trained)


def logprobs_of(model, chat, start=0):
    """Of the trained tokens, and whether each was the likeliest."""
    tokens, trained = tokens_of(chat, start)
    rows = model(input_ids=tokens[None], use_cache=False).logits[0, :-1].log_softmax(1)[trained[1:]]
    return rows[range(len(rows)), tokens[1:][trained[1:]]], rows.argmax(1) == tokens[1:][trained[1:]]


def figures_of(model, reference, rows, algorithm):
    if algorithm["name"] == "sft":
        logprobs, hits = zip(*(logprobs_of(model, row["prompt"] + row["chosen"]) for row in rows), strict=True)
        return {"loss": -torch.cat(logprobs).mean(), "token_accuracy": torch.cat(hits).double().mean()}
    chats = [(row["prompt"] + row[side], len(row["prompt"])) for row in rows for side in ("chosen", "rejected")]
    if algorithm["name"] == "reward_model":
        rewards = torch.cat([model(input_ids=tokens_of(chat)[0][None]).logits[0] for chat, _ in chats])
        gap, margins = rewards[::2] - rewards[1::2], torch.tensor([row["margin"] for row in rows])
        loss = (-logsigmoid(gap - margins) + algorithm["center_coef"] * (rewards[::2] + rewards[1::2]) ** 2).mean()
    elif algorithm.get("loss") in ("simpo", "orpo"):
        means = torch.stack([logprobs_of(model, *chat)[0].mean() for chat in chats])
        rewards = algorithm.get("beta", 2) * means
        gap, odds = rewards[::2] - rewards[1::2], means.exp() / (1 - means.exp())
        if algorithm["loss"] == "simpo":
            loss = -logsigmoid(gap - 0.5).mean()
        else:
            loss = (-means[::2] - algorithm["beta"] * (odds[::2] / (odds[::2] + odds[1::2])).log()).mean()
    else:
        beta, kind, smoothing = algorithm["beta"], algorithm.get("loss"), algorithm.get("label_smoothing", 0)
        now, before = ([logprobs_of(one, *chat)[0] for chat in chats] for one in (model, reference))
        pool = torch.mean if kind == "ipo" else torch.sum
        rewards = beta * torch.stack([pool(one - other) for one, other in zip(now, before, strict=True)])
        gap = rewards[::2] - rewards[1::2]
        losses = {"hinge": (1 - gap).relu(), "ipo": ((gap - 0.5) / beta) ** 2}
        loss = losses.get(kind, -(1 - smoothing) * logsigmoid(gap) - smoothing * logsigmoid(-gap)).mean()
        loss = loss - algorithm.get("sft_coef", 0) * torch.cat(now[::2]).mean()
    sides = {"reward/chosen": rewards[::2].mean(), "reward/rejected": rewards[1::2].mean()}
    return {"loss": loss, "accuracy": (gap > 0).double().mean(), "margin": gap.mean(), **sides}


def oracle(settings, rows, epochs=1):
    """The trained model, each step's figures, and then those of all rows."""
    loader = load_classifier if settings["algorithm"]["name"] == "reward_model" else load
    model, reference = loader(settings["model"]["name"]), loader(settings["model"]["name"]).requires_grad_(False)
    optimizer, logged = torch.optim.SGD(model.parameters(), LR), []
    for start in [*range(0, len(rows), BATCH)] * epochs:
        logged.append(figures_of(model, reference, rows[start : start + BATCH], settings["algorithm"]))
        optimizer.zero_grad()
        logged[-1]["loss"].backward()
        optimizer.step()
    logged.append(figures_of(model, reference, rows, settings["algorithm"]))
    return model, [{name: value.item() for name, value in row.items()} for row in logged]


def export_error(settings, expected, output=None):
    """The distance between two updates, relative to the expected one."""
    loader = load_classifier if settings["algorithm"]["name"] == "reward_model" else load
    models = loader(settings["model"]["name"]), expected, loader(output or f"{settings['output_dir']}/model")
    start, wanted, got = (
        torch.cat([p.detach().flatten() for name, p in one.named_parameters() if "vis" not in name]) for one in models
    )
    return ((wanted - got).norm() / (wanted - start).norm()).item()
