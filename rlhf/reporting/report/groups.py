"""Picks the groups that the page shows. `rollouts.jsonl` may hold many gigabytes, so only their steps are read."""

import json
from collections.abc import Sequence
from pathlib import Path

from rlhf.reporting.report.episodes import EpisodeRow, join_rows, parse_row
from rlhf.reporting.report.logs import Row, coarse_to_fine, read_step
from rlhf.reporting.report.messages import shown_prompt, shown_text

STEPS_OF_A_LONG_RUN = 20


def sample_groups(path: Path, steps: Sequence[int], characters: int) -> list[Row]:
    """The first whole groups of steps spread over the run, until they take up about `characters`."""
    if not steps or not path.exists():
        return []
    share = characters / min(len(steps), STEPS_OF_A_LONG_RUN)
    sampled = []
    for step in coarse_to_fine(steps):
        groups = _read_step(path, step)
        kept, size = [], 0
        for group in groups:
            kept.append(group)
            size += len(json.dumps(group, ensure_ascii=False))
            if size >= share:
                break
        if kept:
            sampled.append({"step": step, "total": len(groups), "groups": kept})
        characters -= size
        if characters <= 0:
            break
    return sorted(sampled, key=lambda entry: entry["step"])


def _read_step(path: Path, step: int) -> list[Row]:
    groups: dict[str, Row] = {}
    episodes: dict[str, dict[object, list[EpisodeRow]]] = {}
    for _, (key, group, episode, row) in read_step(path, step, _parse):
        groups.setdefault(key, group)
        episodes.setdefault(key, {}).setdefault(episode, []).append(row)
    return [group | {"responses": list(map(join_rows, episodes[key].values()))} for key, group in groups.items()]


def _parse(row: Row) -> tuple[str, Row, object, EpisodeRow]:
    """A row's group id, what the group's rows have in common, its episode's id, and what is its own."""
    group = {"id": shown_text(row["group"]), **shown_prompt(row)}
    episode = object() if row.get("episode") is None else repr(row["episode"])  # with no id, it is like no other
    return repr(row["group"]), group, episode, parse_row(row)
