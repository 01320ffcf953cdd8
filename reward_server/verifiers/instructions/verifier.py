"""The `instructions` verifier, which checks a response against constraints such as IFEval's."""

import inspect
import itertools
import random
import re
from collections import Counter
from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Any, Literal

from pydantic import Field, ValidationError

from reward_server.errors import InvalidReference, SetupError
from reward_server.protocol import Item, Prompt, Result
from reward_server.registry import import_function
from reward_server.signatures import signature
from reward_server.verifiers.base import Verifier
from reward_server.verifiers.instructions.constraints import CHECKS, FUNCTIONS, Check, detectors
from reward_server.verifiers.instructions.reference import UNKNOWN, Constraint, read_constraints
from reward_server.verifiers.text import after_thinking, messages, problem_text

# --- Constraints from a user's file or module: plain functions, or checker classes like IFBench's

Rule = Callable[[Constraint, str, str], bool]  # (constraint, response, prompt) -> whether it is followed

_TABLES = ("INSTRUCTION_DICT", "CONSTRAINTS")


def _load_rules(source: str, built_in: Container[str]) -> dict[str, Rule]:
    """Load the constraints that a user's file or module defines, by name. Raise SetupError if one is unusable.

    A checker class whose name is in `built_in` is skipped.
    """
    rules: dict[str, Rule] = {}
    for name, entry in _import_constraints(source).items():
        if inspect.isclass(entry) and hasattr(entry, "build_description") and hasattr(entry, "check_following"):
            if name not in built_in:  # such registries repeat IFEval's checkers, whose verdicts vary
                rules[name] = partial(_check_with_class, entry)
        elif callable(entry) and not inspect.isclass(entry) and not inspect.iscoroutinefunction(entry):
            rules[name] = partial(_check_with_function, entry, signature(entry))
        else:
            raise SetupError(
                f"{source}: the constraint {name!r} must be a plain function, "
                "or a class with `build_description` and `check_following`"
            )
    return rules


def _import_constraints(source: str) -> dict[str, Any]:
    """Import `source` and return its dict of constraints, by name."""
    try:
        found = import_function(source if ":" in source else f"{source}:__dict__")
    except Exception as error:
        raise SetupError(f"cannot load the constraints in {source!r}: {type(error).__name__}: {error}") from error
    tables = [found] if ":" in source else [found[name] for name in _TABLES if name in found]
    if not any(tables) or not all(isinstance(table, Mapping) for table in tables):
        raise SetupError(f"{source} must define {' or '.join(_TABLES)}: a dict from names to constraints")
    return {name: entry for table in tables for name, entry in table.items()}


def _check_with_function(
    function: Callable[..., Any], signature: inspect.Signature, constraint: Constraint, text: str, prompt: str
) -> bool:
    """Check a constraint by calling a user's function. Raise InvalidReference if the arguments do not fit it."""
    arguments = ({"prompt": prompt} if "prompt" in signature.parameters else {}) | _restore_integers(
        constraint.arguments
    )
    try:
        signature.bind(text, **arguments)
    except TypeError as error:
        raise InvalidReference(f"{constraint.name}: {error}") from error
    verdict = bool(text) and function(text, **arguments)
    if verdict not in (True, False):  # (False, "why") would count as true
        raise TypeError(f"{constraint.name} returned {verdict!r}, not True or False")
    return bool(verdict)


def _check_with_class(kind: Any, constraint: Constraint, text: str, _prompt: str) -> bool:
    """Check a constraint with an IFBench-style checker class. Raise InvalidReference if it rejects the arguments."""
    random.seed(0)  # checkers draw at random any argument that a row leaves out
    checker = kind(constraint.name)
    try:
        checker.build_description(**_restore_integers(constraint.arguments))
    except (TypeError, ValueError) as error:
        raise InvalidReference(f"{constraint.name}: {error}") from error
    try:
        return bool(text and checker.check_following(text))
    except (IndexError, ZeroDivisionError):  # the checker assumed a word or a sentence that the response lacks
        return False


def _restore_integers(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments with floats such as 3.0 made ints.

    A column of counts with gaps is often stored as floats.
    """
    return {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in arguments.items()
    }


# --- Responses that meet constraints without answering: a copy of the prompt, or a few words in a loop

_HIGH_OVERLAP = 0.7  # the share of distinct words that a copy has in common with its request
_LOW_OVERLAP = 0.4  # the share of the request's words that is enough if the response adds none
_NEAR_TOTAL_OVERLAP = 0.85
_MIN_SHUFFLED_WORDS = 10  # a shorter question, reordered, may be its own answer
_MIN_EXCERPT_WORDS = 8
_MIN_LOOP_WORDS = 50
_MIN_FRESH_TRIGRAMS = 0.15  # a song with its choruses has over a third

_WORD = re.compile(r"[^\W\u3040-\u9fff]+|\w")  # Chinese and Japanese have no spaces, so each character counts
_SENTENCE_BREAK = re.compile(r"(?<=[.?!:])[\"”']?\s+|(?<=[。？！：])|\n|\s(?=[\"“])")
_TEMPLATE_MARK = re.compile(r"(?:<[|｜]?[\w▁-]+[|｜]>|<\w+_of_turn>|\[/?INST\])(?:user\n)?")
_POINTS_AT_A_PASSAGE = re.compile(
    r"(?i)\b(?:th(?:is|ese)|following|above|below|rewrite|convert|correct|fix|proofread|capitalize)\b|[:：]$"
)
_OPENER = re.compile(r"(?i)^\W*(?:sure|certainly|of course|ok(?:ay)?|here (?:it is|you go)|answer|response)[!.,:]\s+")
_ASKS_FOR_COPIES = re.compile(r"repeat|copy|echo")  # in the names of IFBench's and open-instruct's constraints
_REPEATED_ARGUMENTS = ("prompt_to_repeat", "original_prompt")


def _is_copy(text: str, prompt: Prompt | None, constraints: list[Constraint]) -> bool:
    """Return True if the response is a user message copied whole, lightly changed or repeated, with little added.

    Copying that the `constraints` ask for is allowed.
    """
    if _asks_for_copies(constraints):
        return False
    turns = [turn["content"] for turn in messages(prompt) if turn["role"] == "user"]
    requests = [part for turn in turns for part in _TEMPLATE_MARK.split(turn)]
    for repeated in (
        str(constraint.arguments.get(key, "")).strip() for constraint in constraints for key in _REPEATED_ARGUMENTS
    ):
        if repeated and text.strip().lower().startswith(repeated.lower()):
            # This copy was asked for. What follows it must not be only more of the prompt.
            rest = text.strip()[len(repeated) :]
            parts = [repeated, *(request.replace(repeated, "") for request in requests)]
            return set(_words(rest)) <= set(_words(" ".join(parts))) and any(
                _copies_request(rest, part) for part in [*parts, *requests]
            )
    return any(_copies_request(_OPENER.sub("", text), request) for request in requests)


def _copies_request(text: str, request: str) -> bool:
    """Return True if `text` is mostly a copy of `request`, and not an answer or an edit that reuses its words."""
    said = _words(text)
    used, asked = set(said), set(_words(request))
    shared = len(used & asked)
    min_overlap = _LOW_OVERLAP if used <= asked else _HIGH_OVERLAP
    if len(asked) < 2 or shared < _HIGH_OVERLAP * len(used) or shared < min_overlap * len(asked):
        return False
    pairs = set(itertools.pairwise(said))
    sentences = {sentence: words for sentence in _SENTENCE_BREAK.split(request) if (words := _words(sentence))}
    is_excerpt = len(said) >= _MIN_EXCERPT_WORDS and " ".join(said) in " ".join(_words(request))
    is_unedited = is_excerpt and " ".join(text.split()) in " ".join(request.split())
    openings = [words[:2] for words in sentences.values()]
    if is_unedited and said[:2] not in openings[1:] and (said[:2] == openings[0] or 2 * shared > len(asked)):
        return True  # a passage that was asked for would start at a later sentence
    left_out = [
        sentence
        for sentence, words in sentences.items()
        if not used.issuperset(words) and len(pairs.intersection(itertools.pairwise(words))) < len(words) / 4
    ]
    if any(map(_POINTS_AT_A_PASSAGE.search, left_out)):
        return False  # an edited passage, without the instruction to edit it
    if used <= asked and len(asked) >= _MIN_SHUFFLED_WORDS and shared >= _NEAR_TOTAL_OVERLAP * len(asked):
        return True
    if is_excerpt and 2 * shared > len(asked):
        return True
    # "Jupiter is the largest planet" has the words of its question, but not the opening "Which is".
    return any(tuple(opening) in pairs for opening in openings)


def _is_loop(text: str, prompt: str, constraints: list[Constraint]) -> bool:
    """Return True if nearly every three-word sequence in the text is a repeat, and the prompt did not ask for that."""
    words = _words(text)
    if len(words) < _MIN_LOOP_WORDS or _asks_for_copies(constraints):
        return False
    if len(set(zip(words, words[1:], words[2:], strict=False))) >= _MIN_FRESH_TRIGRAMS * len(words):
        return False
    times_asked = [int(times) for times in re.findall(r"\b(\d{1,6}) times\b", prompt)]
    return not any(times <= Counter(words).most_common(1)[0][1] <= 2 * times for times in times_asked)


def _asks_for_copies(constraints: list[Constraint]) -> bool:
    """Return True if a user-defined constraint asks for copying or repetition, judging by its name."""
    names = [
        constraint.name
        for constraint in constraints
        if constraint.name not in CHECKS and constraint.name not in FUNCTIONS
    ]
    return any(map(_ASKS_FOR_COPIES.search, names))


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


# --- The verifier


def _check_built_in(check: Check, constraint: Constraint, text: str, _prompt: str) -> bool:
    """Run a built-in check. Raise InvalidReference if the row's arguments do not fit it."""
    try:
        return check(text, **constraint.arguments)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InvalidReference(f"{constraint.name}: {fault['loc'][0]}: {fault['msg']}") from error


_BUILT_IN: dict[str, Rule] = {name: partial(_check_built_in, check) for name, check in (CHECKS | FUNCTIONS).items()}


class InstructionsVerifier(Verifier):
    """Rewards 1 if a response follows all its row's constraints, or with `pass_rate` the share that it follows."""

    mode: Literal["all", "pass_rate"] = "all"
    constraints: str | list[str] = Field(default_factory=list)  # files or modules that define more
    _rules: dict[str, Rule] = _BUILT_IN

    def prepare(self) -> None:
        detectors()
        for source in [self.constraints] if isinstance(self.constraints, str) else self.constraints:
            self._rules = self._rules | _load_rules(source, _BUILT_IN)

    def judge(self, item: Item) -> Result:
        rules, text, prompt = self._rules, _visible_text(item.response), problem_text(item.prompt)
        wanted = read_constraints((item.metadata or {}) if item.reference is None else item.reference)
        if unknown := [repr(constraint.name) for constraint in wanted if constraint.name not in rules]:
            raise InvalidReference(f"{UNKNOWN} {', '.join(unknown)}")
        # Also for an empty response, so that bad arguments are reported whatever the model wrote.
        broken = [constraint.name for constraint in wanted if not rules[constraint.name](constraint, text, prompt)]
        if not text:
            return Result.ok(0, "the response is empty")
        # Most constraints only forbid something or count, so a cut-off, copied or looping text could meet them
        # without answering.
        if item.truncated:
            return Result.ok(0, "it was cut off")
        if _is_copy(text, item.prompt, wanted):
            return Result.ok(0, "it copies the prompt")
        if _is_loop(text, prompt, wanted):
            return Result.ok(0, "it repeats itself")
        reward = 1 - len(broken) / len(wanted) if self.mode == "pass_rate" else not broken
        return Result.ok(reward, f"not followed: {', '.join(broken)}" if broken else "followed every constraint")


def _visible_text(response: str) -> str:
    """Return the response without its reasoning and answer tags, or "" if no visible character remains."""
    text = after_thinking(response)
    if tagged := re.fullmatch(r"<answer>(.*)</answer>", text.strip(), re.DOTALL):
        text = tagged[1].strip()
    return text if any(mark.isprintable() and mark != " " for mark in re.sub("</?answer>", "", text)) else ""
