"""Detects responses that meet constraints without answering: a copy of the prompt, or a few words in a loop."""

import itertools
import re
from collections import Counter

from reward_server.protocol import Prompt
from reward_server.verifiers.instructions.constraints import CHECKS
from reward_server.verifiers.instructions.reference import Constraint
from reward_server.verifiers.instructions.tulu import FUNCTIONS
from reward_server.verifiers.text import messages

_MOST = 0.7  # of the distinct words of a response, or of a request
_MUCH = 0.4  # of the words of a request, which is enough where the response adds none
_NEARLY_ALL = 0.85
_MIN_SHUFFLED_WORDS = 10  # a shorter question, turned round, may be its own answer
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


def is_copy(text: str, prompt: Prompt | None, constraints: list[Constraint]) -> bool:
    """True if the response is a user's message, whole, lightly changed or repeated, with little of its own."""
    if _asks_for_copies(constraints):
        return False
    turns = [turn["content"] for turn in messages(prompt) if turn["role"] == "user"]
    requests = [part for turn in turns for part in _TEMPLATE_MARK.split(turn)]
    for repeated in (str(one.arguments.get(key, "")).strip() for one in constraints for key in _REPEATED_ARGUMENTS):
        if repeated and text.strip().lower().startswith(repeated.lower()):
            # This copy was asked for. What follows it must not be only more of the prompt.
            rest = text.strip()[len(repeated) :]
            parts = [repeated, *(request.replace(repeated, "") for request in requests)]
            return set(_words(rest)) <= set(_words(" ".join(parts))) and any(
                _copies(rest, part) for part in [*parts, *requests]
            )
    return any(_copies(_OPENER.sub("", text), request) for request in requests)


def _copies(text: str, request: str) -> bool:
    said = _words(text)
    used, asked = set(said), set(_words(request))
    shared = len(used & asked)
    if len(asked) < 2 or shared < _MOST * len(used) or shared < (_MUCH if used <= asked else _MOST) * len(asked):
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
    if used <= asked and len(asked) >= _MIN_SHUFFLED_WORDS and shared >= _NEARLY_ALL * len(asked):
        return True
    if is_excerpt and 2 * shared > len(asked):
        return True
    # "Jupiter is the largest planet" has the words of its question, but not the opening "Which is".
    return any(tuple(opening) in pairs for opening in openings)


def is_loop(text: str, prompt: str, constraints: list[Constraint]) -> bool:
    """True if nearly every run of three words has come before, and the prompt did not ask for that many."""
    words = _words(text)
    if len(words) < _MIN_LOOP_WORDS or _asks_for_copies(constraints):
        return False
    if len(set(zip(words, words[1:], words[2:], strict=False))) >= _MIN_FRESH_TRIGRAMS * len(words):
        return False
    times_asked = [int(times) for times in re.findall(r"\b(\d{1,6}) times\b", prompt)]
    return not any(times <= Counter(words).most_common(1)[0][1] <= 2 * times for times in times_asked)


def _asks_for_copies(constraints: list[Constraint]) -> bool:
    """True if a registered constraint is about copying. Its own check says how much of that is right."""
    names = [one.name for one in constraints if one.name not in CHECKS and one.name not in FUNCTIONS]
    return any(map(_ASKS_FOR_COPIES.search, names))


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())
