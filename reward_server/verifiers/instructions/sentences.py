"""Counts sentences by rule, as IFEval's trained tokenizer would have to be downloaded."""

import re

_END = re.compile(r"(?<!\S)(\S*?)([.!?]+)[\"'”’)\]*]*(?=\s+(\S))")
_ABBREVIATION = re.compile(r"(?i)\W*(?:mrs?|ms|dr|prof|sr|jr|st|vs|inc|ltd|co|corp|gen|mt|(?:[a-z]\.)+[a-z]|[a-z])")


def count_sentences(text: str) -> int:
    return 1 + sum(_ends_sentence(*match) for match in _END.findall(text.strip()))


def _ends_sentence(word: str, marks: str, following: str) -> bool:
    if marks == ".":
        return not _ABBREVIATION.fullmatch(word) and not (word.isdigit() and following.islower())
    return not marks.endswith("..")
