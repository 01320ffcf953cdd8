"""What an unknown key may have meant. A wrong guess costs the user more than none."""

import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import islice
from typing import Any

from rlhf.config.foreign_keys import NAMES, REASONS

MOST_GUESSES = 2
MOST_INNER_KEYS = 8
_ENTRIES = ("rewards.", "data.train.", "data.eval.")  # their keys describe one reward or one source


def hint(location: Sequence[int | str], value: Any, keys: Sequence[str]) -> str:
    """Sentences to follow "… is not a recipe key.", each after a space. `keys` are those of the recipe's method."""
    if known := known_hint(location, value, keys):
        return known
    section, name = _split(location, keys)
    name = name.rpartition(".")[2]
    siblings = [key for key in keys if key.rpartition(".")[0] == section]
    others = [key for key in _within_reach(section, keys) if not key.startswith(_ENTRIES)]
    for candidates, matches in ((siblings, _is_same), (others, _is_same), (siblings, _is_slip), (others, _is_slip)):
        guesses = [key for key in candidates if matches(name, _leaf(key))]
        if 0 < len(guesses) <= MOST_GUESSES:
            return f" Did you mean {' or '.join(guesses)}?"
    return f" The keys here are {', '.join(map(_leaf, siblings))}."


def known_hint(location: Sequence[int | str], value: Any, keys: Sequence[str]) -> str:
    """Only for another trainer's name, or a section of them. Otherwise it is empty."""
    section, name = _split(location, keys)
    typed, keys = f"{section}.{name}".lstrip("."), _within_reach(section, keys)
    inner = ((path, _translate(path, section, keys)) for path in _paths_under(typed, value))
    found = [f" For {path}: {text[0].lower()}{text[1:]}" for path, text in islice(inner, 1000) if text]
    own = _translate(typed, section, keys)
    return "".join(found[:MOST_INNER_KEYS]) or (f" {own}" if own else "")


def _translate(typed: str, section: str, keys: Sequence[str]) -> str:
    parts = typed.lower().replace("-", "_").split(".")
    for ending in (".".join(parts[start:]) for start in range(len(parts))):
        if meant := [key for key, names in NAMES.items() if key in keys and ending in names.split()]:
            # Under `eval`, a name for rollout.max_new_tokens means eval.max_new_tokens.
            here = [twin for key in meant if section == "eval" and (twin := f"eval.{_leaf(key)}") in keys]
            return f"Did you mean {' or '.join(here or meant)}?"
        for reason, names in REASONS.items():
            if ending in names.split() and not _is_inner(section):
                return reason
    return ""


def _paths_under(path: str, value: Any, depth: int = 6) -> Iterator[str]:
    for name, inner in value.items() if isinstance(value, Mapping) and depth else ():
        if isinstance(inner, Mapping):
            yield from _paths_under(f"{path}.{name}", inner, depth - 1)
        else:
            yield f"{path}.{name}"


def _split(location: Sequence[int | str], keys: Sequence[str]) -> tuple[str, str]:
    """The section, without any list's index or held-out set's name, and the unknown name in it."""
    section = ""
    for part in location[:-1]:
        inner = f"{section}.{part}".lstrip(".")
        section = inner if any(key.startswith(f"{inner}.") for key in keys) else section
    return section, str(location[-1])


def _is_inner(section: str) -> bool:
    return "." in section or f"{section}." in _ENTRIES


def _within_reach(section: str, keys: Sequence[str]) -> Sequence[str]:
    """A key that was put into a reward's entry, or into a section's section, is not meant for a distant one."""
    top = section.partition(".")[0]
    return [key for key in keys if key.startswith(f"{top}.")] if _is_inner(section) else keys


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def _words(name: str) -> list[str]:
    return re.split(r"[-_ ]+", name.lower().strip("-_ "))


def _is_same(typed: str, name: str) -> bool:
    return "".join(_words(typed)) == "".join(_words(name))


def _is_slip(typed: str, name: str) -> bool:
    """Word by word, since one other word makes another key: min_new_tokens is no slip for max_new_tokens."""
    first, second = _words(typed), _words(name)
    return len(first) == len(second) and (sorted(first) == sorted(second) or all(map(_is_close, first, second)))


def _is_close(typed: str, word: str) -> bool:
    short, long = sorted((typed, word), key=len)
    swapped, shortened = sorted(typed) == sorted(word), len(short) >= 4 and long.startswith(short)
    return swapped or shortened or (len(long) <= 2 * len(short) and SequenceMatcher(None, typed, word).ratio() >= 0.8)
