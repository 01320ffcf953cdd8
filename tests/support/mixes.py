"""Mixes of several sources."""

from rlhf.data.prompts import PromptFormat
from tests.support.runs import live_settings, write_rows


def same_format(chat, token_budget=None):
    return lambda _: PromptFormat(chat, token_budget)


def mix_settings(model, folder, output="run", **sections):
    """Three sources with three lengths and a schedule. Only `code` has a tool, which the template shows as `w40`."""

    def source(name, word, **keys):
        rows = [{"prompt": f"{word} w{5 + index}", "answer": "1"} for index in range(7)]
        return {"path": write_rows(folder / f"{name}.jsonl", rows), **keys}

    tool = {"tools": [f"{__name__}:w40"], "max_turns": 2}
    own = {"max_new_tokens": 9, "environment": tool, "system_prompt": "w31"}
    train = [
        source("math", "w20", weight={1: 3, 4: 0}, max_new_tokens=3),
        source("code", "w21", weight=1, **own),
        source("chat", "w22", weight={1: 0, 3: 2}, system_prompt="", chat_template_kwargs={"mode": "w33"}),
    ]
    held_out = {"plain": source("plain", "w23", limit=2), "tooled": source("tooled", "w24", limit=2, **own)}
    data = {"train": train, "eval": held_out, "system_prompt": "w30", "chat_template_kwargs": {"mode": "w32"}}
    settings = live_settings(model, folder, output, rewards=[{"function": f"{__name__}:even_tokens"}], **sections)
    return settings | {"data": data, "eval": {"samples_per_prompt": 1, "max_new_tokens": 4}}


def even_tokens(completion_ids, **_):
    return [sum(token % 2 == 0 for token in tokens) / 4 for tokens in completion_ids]


def w40(text: str) -> str:
    """Returns its text.

    Args:
        text: Any text.
    """
    return text
