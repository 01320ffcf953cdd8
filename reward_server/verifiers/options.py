"""The options of a multiple-choice row, and the one that its reference names. The trainer imports this too."""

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
    letter: str
    text: str
    label: str = ""  # the row's own, which ARC sometimes gives as a digit


def options_in(row: Row) -> list[Option]:
    """Reads a list of texts or of `{label, text}`, an object by label, or ARC's `{label: [...], text: [...]}`."""
    column = _column(row)
    if isinstance(column, dict) and isinstance(column.get("text"), list) and isinstance(column.get("label"), list):
        pairs = list(zip(column["label"], column["text"], strict=False))
    elif isinstance(column, dict) and all(re.fullmatch(r"[A-Za-z]|\d+", str(label)) for label in column):
        pairs = list(column.items())
    elif isinstance(column, list):
        pairs = [(one.get("label", ""), one.get("text")) if isinstance(one, dict) else ("", one) for one in column]
    else:
        return []
    options = []
    for by_position, (label, text) in zip(ascii_uppercase, pairs, strict=False):
        letter = label.upper() if re.fullmatch("[A-Za-z]", str(label)) else by_position
        if text is not None:  # Parquet pads an object with nulls for the keys of other rows
            options.append(Option(letter, re.sub(rf"^(?:\(?{letter}(?: ?\)|[.:] ) *)+", "", str(text)), str(label)))
    return options


def _column(row: Row) -> Any:
    """Returns the column of options, decoded if a CSV file holds it as text."""
    column = next(filter(None, map(row.get, COLUMNS)), None)
    if isinstance(column, str) and column.startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                return parse(column)
    return column


def as_letters(row: Row, reference: Any, prompt: str) -> Any:
    """Returns the letter or letters of the options that the reference names, and any other reference as it is."""
    if not (options := options_in(row)):
        return reference
    if any(_is_listed(re.escape(str(reference)), one, prompt) for one in _readings(options, reference).values()):
        return reference  # the prompt numbers its options, so the model is asked for that number
    parts = reference if isinstance(reference, list) else [reference]
    letters = [option.letter for part in parts if (option := named_option(row, part))]
    return ", ".join(sorted(letters)) if len(letters) == len(parts) else reference


def named_option(row: Row, reference: Any) -> Option | None:
    """Finds the option that the reference names by label, index or text. Raises InvalidReference if that is unclear."""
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
    if options and _is_mmlu_layout(row, reference) and not any(re.search(r"\d", one.text) for one in options):
        raise InvalidReference(f"the answer {reference} is no index into {len(options)} options")
    return None


def _by_label(options: list[Option], reference: Any) -> Option | None:
    return next((one for one in options if str(reference).strip() in (one.letter, one.label or None)), None)


def _readings(options: list[Option], reference: Any) -> dict[str, Option]:
    """Maps each of KINDS that fits the reference to the option that it would name."""
    text = str(reference).strip()
    readings = {}
    if number := re.fullmatch(r"(\d{1,2})(?:\.0)?", text):  # a column of indices with gaps is often stored as floats
        for first in (0, 1):
            if 0 <= (index := int(number[1]) - first) < len(options):
                readings[f"index_from_{first}"] = options[index]
    if same := [one for one in options if one.text.strip() == text]:
        readings["value"] = same[0]
    return readings


def _is_mmlu_layout(row: Row, reference: Any) -> bool:
    """True for an integer beside a list of texts, which is how Hugging Face stores a class label."""
    column = _column(row)
    return type(reference) is int and isinstance(column, list) and all(isinstance(one, str) for one in column)


class AnswerKind:
    """Works out from all the rows of a file how their references name options, which one row often leaves open."""

    def __init__(self) -> None:
        self._possible = set(KINDS)

    def observe(self, row: Row, reference: Any) -> None:
        options = options_in(row)
        if not _by_label(options, reference) and (readings := _readings(options, reference)):
            self._possible &= readings.keys()

    def column(self, row: Row) -> Row:
        """Returns the column to add to a row: none unless the file leaves just one kind possible."""
        if len(self._possible) == 1 and KIND_COLUMN not in row and options_in(row):
            return {KIND_COLUMN: next(iter(self._possible))}
        return {}


def unlisted_options(row: Row, reference: Any, prompt: str) -> str:
    """Returns lettered lines to append to the prompt, if the reference names an option and the prompt lists none."""
    options = options_in(row)
    names_one = _by_label(options, reference) or _readings(options, reference)
    if len(options) < 2 or not names_one or all(_is_listed(r"\w{1,2}", one, prompt) for one in options):
        return ""
    return "".join(f"\n{one.letter}. {one.text}" for one in options)


def _is_listed(label: str, option: Option, prompt: str) -> bool:
    """True if the prompt shows the option after a label that matches the pattern `label`."""
    return bool(re.search(rf"(?<![\w.]){label}(?: ?[)\]]|[.:]\s)\W*{re.escape(option.text.strip())}", prompt))
