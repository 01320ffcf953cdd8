"""Reads the options of a multiple-choice row, and finds the one that its reference names. The trainer uses this too."""

import ast
import contextlib
import json
import re
from string import ascii_uppercase
from typing import Any, NamedTuple

from reward_server.errors import InvalidReference

COLUMNS = ("options", "choices")
KIND_COLUMN = "answer_kind"  # says how a number in the reference names an option
KINDS = ("index_from_0", "index_from_1", "value")

Row = dict[str, Any]


class Option(NamedTuple):
    """One option of a multiple-choice question."""

    letter: str
    text: str
    label: str = ""  # as the row gives it, which in ARC may be a digit


def options_in(row: Row) -> list[Option]:
    """Return the options in a row's `options` or `choices` column, or [] if it has none.

    The column may be a list of texts or of `{label, text}`, a dict by label, or ARC's `{label: [...], text: [...]}`.
    """
    column = _options_column(row)
    if isinstance(column, dict) and isinstance(column.get("text"), list) and isinstance(column.get("label"), list):
        pairs = list(zip(column["label"], column["text"], strict=False))
    elif isinstance(column, dict) and all(re.fullmatch(r"[A-Za-z]|\d+", str(label)) for label in column):
        pairs = list(column.items())
    elif isinstance(column, list):
        pairs = [
            (option.get("label", ""), option.get("text")) if isinstance(option, dict) else ("", option)
            for option in column
        ]
    else:
        return []
    options = []
    for by_position, (label, text) in zip(ascii_uppercase, pairs, strict=False):
        letter = label.upper() if re.fullmatch("[A-Za-z]", str(label)) else by_position
        if text is not None:  # Parquet pads an object with nulls for the keys of other rows
            options.append(Option(letter, re.sub(rf"^(?:\(?{letter}(?: ?\)|[.:] ) *)+", "", str(text)), str(label)))
    return options


def _options_column(row: Row) -> Any:
    """Return the row's column of options, decoded if a CSV file holds it as text."""
    column = next(filter(None, map(row.get, COLUMNS)), None)
    if isinstance(column, str) and column.startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                return parse(column)
    return column


def as_letters(row: Row, reference: Any, prompt: str) -> Any:
    """Return the letters of the options that the reference names, such as "A, C", or else the reference unchanged.

    It is also unchanged if it is a number by which `prompt` labels that option. Raises InvalidReference if it is
    ambiguous, or is an index out of range.
    """
    if not (options := options_in(row)):
        return reference
    if any(_is_listed(re.escape(str(reference)), option, prompt) for option in _readings(options, reference).values()):
        return reference  # the prompt numbers its options, so the model is asked for that number
    parts = reference if isinstance(reference, list) else [reference]
    letters = [option.letter for part in parts if (option := named_option(row, part))]
    return ", ".join(sorted(letters)) if len(letters) == len(parts) else reference


def named_option(row: Row, reference: Any) -> Option | None:
    """Return the option that the reference names by label, index or text, or None if it names none.

    Raises InvalidReference if the reference is ambiguous, or is an index out of range.
    """
    options = options_in(row)
    if labelled := _by_label(options, reference):
        return labelled
    readings = _readings(options, reference)
    if (kind := row.get(KIND_COLUMN)) in KINDS and options:
        if kind != "value" and kind not in readings:
            raise InvalidReference(f"the answer {reference!r:.40} is no {kind} into {len(options)} options")
        return readings.get(kind)
    if _is_mmlu_layout(row, reference) and "index_from_0" in readings:
        return readings["index_from_0"]
    if len(set(readings.values())) == 1 and readings.keys() != {"index_from_1"}:
        return next(iter(readings.values()))
    if readings:
        found = " or ".join(f"{option.letter} as {kind}" for kind, option in readings.items())
        raise InvalidReference(f"the answer {reference!r:.40} may name {found}. Say which in a column `{KIND_COLUMN}`")
    if options and _is_mmlu_layout(row, reference) and not any(re.search(r"\d", option.text) for option in options):
        raise InvalidReference(f"the answer {reference} is no index into {len(options)} options")
    return None


def _by_label(options: list[Option], reference: Any) -> Option | None:
    return next((option for option in options if str(reference).strip() in (option.letter, option.label or None)), None)


def _readings(options: list[Option], reference: Any) -> dict[str, Option]:
    """Map each way to read the reference ("index_from_0", "index_from_1", "value") to the option it then names.

    A way under which it names no option is left out.
    """
    text = str(reference).strip()
    readings = {}
    if number := re.fullmatch(r"(\d{1,2})(?:\.0)?", text):  # a column of indices with gaps is often stored as floats
        for first in (0, 1):
            if 0 <= (index := int(number[1]) - first) < len(options):
                readings[f"index_from_{first}"] = options[index]
    if same := [option for option in options if option.text.strip() == text]:
        readings["value"] = same[0]
    return readings


def _is_mmlu_layout(row: Row, reference: Any) -> bool:
    """Return True if the reference is an integer and the options a list of texts, as in MMLU's 0-based labels."""
    column = _options_column(row)
    return type(reference) is int and isinstance(column, list) and all(isinstance(option, str) for option in column)


class AnswerKind:
    """Infers from all rows of a file whether references are 0-based indices, 1-based indices or option texts."""

    def __init__(self) -> None:
        self._possible = set(KINDS)

    def observe(self, row: Row, reference: Any) -> None:
        """Rule out the kinds that cannot apply to this row's reference."""
        options = options_in(row)
        if not _by_label(options, reference) and (readings := _readings(options, reference)):
            self._possible &= readings.keys()

    def column(self, row: Row) -> Row:
        """Return `{"answer_kind": kind}` to add to a row if only one kind is still possible, and otherwise {}.

        A row that has that column already, or has no options, also gets {}.
        """
        if len(self._possible) == 1 and KIND_COLUMN not in row and options_in(row):
            return {KIND_COLUMN: next(iter(self._possible))}
        return {}


def unlisted_options(row: Row, reference: Any, prompt: str) -> str:
    """Return the options as lettered lines to append to a prompt that does not list them, and otherwise "".

    Nothing is added unless the reference names an option.
    """
    options = options_in(row)
    names_one = _by_label(options, reference) or _readings(options, reference)
    if len(options) < 2 or not names_one or all(_is_listed(r"\w{1,2}", option, prompt) for option in options):
        return ""
    return "".join(f"\n{option.letter}. {option.text}" for option in options)


def _is_listed(label: str, option: Option, prompt: str) -> bool:
    """Return True if the prompt shows the option's text after a label that matches the pattern `label`."""
    return bool(re.search(rf"(?<![\w.]){label}(?: ?[)\]]|[.:]\s)\W*{re.escape(option.text.strip())}", prompt))
