"""The built-in constraints of the `instructions` verifier.

Each check returns True if the response's text follows the constraint. Its other parameters are the row's `kwargs`.
"""

import json
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from langdetect import DetectorFactory, LangDetectException
from langdetect.detector_factory import PROFILES_DIRECTORY
from pydantic import AfterValidator, ConfigDict, Field, StringConstraints, validate_call

# --- Counting sentences

_SENTENCE_END = re.compile(r"(?<!\S)(\S*?)([.!?]+)[\"'”’)\]*]*(?=\s+(\S))")
_ABBREVIATION = re.compile(r"(?i)\W*(?:mrs?|ms|dr|prof|sr|jr|st|vs|inc|ltd|co|corp|gen|mt|(?:[a-z]\.)+[a-z]|[a-z])")


def count_sentences(text: str) -> int:
    """Count the sentences in a text by punctuation rules. IFEval's trained tokenizer would need a download."""
    return 1 + sum(_ends_sentence(*match) for match in _SENTENCE_END.findall(text.strip()))


def _ends_sentence(word: str, marks: str, following: str) -> bool:
    """Return True if the punctuation `marks` after `word` end a sentence. `following` is the next character."""
    if marks == ".":
        return not _ABBREVIATION.fullmatch(word) and not (word.isdigit() and following.islower())
    return not marks.endswith("..")


# --- Detecting the language


@cache
def detectors() -> DetectorFactory:
    """Return langdetect's factory of detectors, loaded once and seeded so that a text always gets the same language."""
    factory = DetectorFactory()
    # In a fixed order, which the directory's own is not.
    factory.load_json_profile([file.read_text("utf-8") for file in sorted(Path(PROFILES_DIRECTORY).iterdir())])
    factory.set_seed(0)
    return factory


def _base_language(code: str) -> str:
    """Return a language code without its region: `zh` for `zh-cn`."""
    return code.partition("-")[0]


def _check_detectable(code: str) -> str:
    """Return `code`. Raise ValueError if langdetect does not know that language."""
    if _base_language(code) not in map(_base_language, detectors().get_lang_list()):
        raise ValueError(f"the language {code!r} cannot be detected")
    return code


LanguageCode = Annotated[str, AfterValidator(_check_detectable)]


def is_written_in(text: str, code: str) -> bool:
    """Return True if the text is detected to be in the language `code`.

    An upper-case text is also tried in lower case, as langdetect reads only the first letter of an upper-case word.
    """
    return _detect_language(text) == _base_language(code) or (
        text.isupper() and _detect_language(text.lower()) == _base_language(code)
    )


def _detect_language(text: str) -> str | None:
    detector = detectors().create()
    detector.append(text)
    try:
        return _base_language(detector.detect())
    except LangDetectException:  # no letters
        return None


# --- IFEval's 25 constraints, under its strict reading. Each is registered as `family:function name`.

Relation = Literal["less than", "at least"]
Count = Annotated[int, Field(ge=0)]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Words = Annotated[list[Text], Field(min_length=1)]
Check = Callable[..., bool]

CHECKS: dict[str, Check] = {}


def _validated(check: Check) -> Check:
    """Wrap a check so that pydantic validates and converts its arguments."""
    return validate_call(check, config=ConfigDict(coerce_numbers_to_str=True))  # type: ignore[call-overload]


def _constraint(family: str) -> Callable[[Check], Check]:
    """Return a decorator that registers a check under IFEval's id for it, `family:function name`."""

    def register(check: Check) -> Check:
        CHECKS[f"{family}:{check.__name__}"] = _validated(check)
        return check

    return register


def _meets_bound(count: int, relation: Relation, bound: int) -> bool:
    return count < bound if relation == "less than" else count >= bound


def _split_at(text: str, divider: str) -> list[str]:
    """Split the text at `divider` into its non-blank parts. Return [] if a part between two dividers is blank."""
    parts = [part.strip() for part in text.split(divider)]
    return [part for part in parts if part] if all(parts[1:-1]) else []


@_constraint("keywords")
def existence(text: str, /, keywords: Words) -> bool:
    return all(keyword.lower() in text.lower() for keyword in keywords)


@_constraint("keywords")
def frequency(text: str, /, keyword: Text, frequency: Count, relation: Relation) -> bool:
    return _meets_bound(text.lower().count(keyword.lower()), relation, frequency)


@_constraint("keywords")
def forbidden_words(text: str, /, forbidden_words: Words) -> bool:
    return not any(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text, re.IGNORECASE) for word in forbidden_words)


@_constraint("keywords")
def letter_frequency(
    text: str, /, letter: Annotated[Text, Field(max_length=1)], let_frequency: Count, let_relation: Relation
) -> bool:
    return _meets_bound(text.lower().count(letter.lower()), let_relation, let_frequency)


@_constraint("language")
def response_language(text: str, /, language: LanguageCode) -> bool:
    return is_written_in(text, language)


@_constraint("length_constraints")
def number_sentences(text: str, /, num_sentences: Count, relation: Relation) -> bool:
    return _meets_bound(count_sentences(text), relation, num_sentences)


@_constraint("length_constraints")
def number_paragraphs(text: str, /, num_paragraphs: Count) -> bool:
    return len(_split_at(text, "***")) == num_paragraphs


@_constraint("length_constraints")
def number_words(text: str, /, num_words: Count, relation: Relation) -> bool:
    return _meets_bound(len(re.findall(r"\w+", text)), relation, num_words)


@_constraint("length_constraints")
def nth_paragraph_first_word(
    text: str, /, num_paragraphs: Count, nth_paragraph: Annotated[int, Field(ge=1)], first_word: Text
) -> bool:
    paragraphs = [paragraph.split() for paragraph in text.split("\n\n")]
    if sum(map(bool, paragraphs)) != num_paragraphs or nth_paragraph > num_paragraphs:
        return False
    opening = "".join(paragraphs[nth_paragraph - 1][:1]).lstrip("'\"")
    return re.split(r"[.,?!'\"]", opening)[0].lower() == first_word.lower()


@_constraint("detectable_content")
def number_placeholders(text: str, /, num_placeholders: Count) -> bool:
    return len(re.findall(r"\[[^\[\]\n]*\]", text)) >= num_placeholders


@_constraint("detectable_content")
def postscript(text: str, /, postscript_marker: Text) -> bool:
    """Return True if the text contains the marker, such as "P.S.", in any case. A space may follow each dot."""
    return bool(
        re.search(re.escape(postscript_marker).replace(r"\.", r"\.\s?").removesuffix(r"\s?"), text, re.IGNORECASE)
    )


@_constraint("detectable_format")
def number_bullet_lists(text: str, /, num_bullets: Count) -> bool:
    return sum(bool(re.match(r"-|\*(?!\*)", line.lstrip())) for line in text.split("\n")) == num_bullets


@_constraint("detectable_format")
def constrained_response(text: str, /) -> bool:
    """Return True if the text gives exactly one of "My answer is yes.", "... no." and "... maybe."."""
    return len(set(re.findall(r"My answer is (yes|no|maybe)\.", text))) == 1


@_constraint("detectable_format")
def number_highlighted_sections(text: str, /, num_highlights: Count) -> bool:
    found = re.findall(r"\*([^\n*]*)\*", text) + re.findall(r"\*\*([^\n*]*)\*\*", text)
    return sum(bool(highlight.strip()) for highlight in found) >= num_highlights


@_constraint("detectable_format")
def multiple_sections(text: str, /, section_spliter: Text, num_sections: Count) -> bool:
    return len(re.findall(rf"{re.escape(section_spliter)}\s?\d+", text)) >= num_sections


@_constraint("detectable_format")
def json_format(text: str, /) -> bool:
    try:
        json.loads(re.sub(r"^```(?i:json)?", "", text.strip()).removesuffix("```").strip())
    except (ValueError, RecursionError):
        return False
    return True


@_constraint("detectable_format")
def title(text: str, /) -> bool:
    """Return True if a line has a title in double angle brackets, as in `<<Title>>`."""
    return any(line.partition("<<")[2].rpartition(">>")[0].strip("<> \t") for line in text.split("\n"))


@_constraint("combination")
def two_responses(text: str, /) -> bool:
    """Return True if the text is two different responses separated by `******`."""
    responses = _split_at(text, "******")
    return len(responses) == 2 and responses[0] != responses[1]


@_constraint("combination")
def repeat_prompt(text: str, /, prompt_to_repeat: Text) -> bool:
    return text.strip().lower().startswith(prompt_to_repeat.lower())


@_constraint("startend")
def end_checker(text: str, /, end_phrase: Text) -> bool:
    return text.strip().strip('"').lower().endswith(end_phrase.lower())


@_constraint("startend")
def quotation(text: str, /) -> bool:
    text = text.strip()
    return len(text) > 1 and text[0] == text[-1] == '"'


@_constraint("change_case")
def capital_word_frequency(text: str, /, capital_frequency: Count, capital_relation: Relation) -> bool:
    words = re.findall(r"\w+(?:[-./]\w+)*", text)
    return _meets_bound(sum(word.isupper() for word in words), capital_relation, capital_frequency)


@_constraint("change_case")
def english_capital(text: str, /) -> bool:
    return text.isupper() and is_written_in(text, "en")


@_constraint("change_case")
def english_lowercase(text: str, /) -> bool:
    return text.islower() and is_written_in(text, "en")


@_constraint("punctuation")
def no_comma(text: str, /) -> bool:
    return "," not in text


# --- The constraints that open-instruct's older data, such as Tülu 3's RLVR-IFeval, names by `func_name`. Their names
# and parameters are the data's, whose prompts ask for exact counts where IFEval's ask for bounds.

Quantifier = Literal["at least", "at most", "around"]

FUNCTIONS: dict[str, Check] = {
    "validate_forbidden_words": _validated(forbidden_words),
    "validate_title": _validated(title),
    "validate_json_format": _validated(json_format),
    "validate_two_responses": _validated(two_responses),
    "validate_end": _validated(end_checker),
    "validate_quotation": _validated(quotation),
    "validate_no_commas": _validated(no_comma),
}


def _tulu_constraint(check: Check) -> Check:
    """Register a check under its own name, as Tülu's `func_name`."""
    FUNCTIONS[check.__name__] = _validated(check)
    return check


def _meets_quantifier(count: int, quantifier: Quantifier, bound: int, slack: int) -> bool:
    return {"at least": count >= bound, "at most": count <= bound, "around": abs(count - bound) <= slack}[quantifier]


def _find_phrases(text: str, phrases: list[str]) -> list[str]:
    """Return every occurrence of the phrases as whole words, in any letter case.

    The longest phrase wins, so that "not sure" does not also count as "sure".
    """
    choices = "|".join(map(re.escape, sorted(phrases, key=len, reverse=True)))
    return re.findall(rf"(?<!\w)(?:{choices.lower()})(?!\w)", text.lower())


@_tulu_constraint
def verify_keywords(text: str, /, keyword_list: Words) -> bool:
    return existence(text, keyword_list)


@_tulu_constraint
def verify_keyword_frequency(text: str, /, word: Text, N: Count) -> bool:
    return len(_find_phrases(text, [word])) == N


@_tulu_constraint
def verify_letter_frequency(text: str, /, letter: Annotated[Text, Field(max_length=1)], N: Count) -> bool:
    return text.count(letter) == N


@_tulu_constraint
def validate_response_language(text: str, /, language: LanguageCode) -> bool:
    return response_language(text, language)


@_tulu_constraint
def verify_paragraph_count(text: str, /, N: Count) -> bool:
    paragraphs = text.split("* * *")
    return len(paragraphs) == N and all(map(str.strip, paragraphs))


@_tulu_constraint
def validate_word_constraint(text: str, /, N: Count, quantifier: Quantifier) -> bool:
    return _meets_quantifier(len(text.split()), quantifier, N, slack=max(round(N / 10), 1))


@_tulu_constraint
def verify_sentence_constraint(text: str, /, N: Count, quantifier: Quantifier) -> bool:
    return _meets_quantifier(count_sentences(text), quantifier, N, slack=1)


@_tulu_constraint
def validate_frequency_capital_words(text: str, /, N: Count, quantifier: Quantifier) -> bool:
    return _meets_quantifier(len(re.findall(r"\b[A-Z]+\b", text)), quantifier, N, slack=0)


@_tulu_constraint
def validate_paragraphs(text: str, /, N: Count, first_word: Text, i: Annotated[int, Field(ge=1)]) -> bool:
    return nth_paragraph_first_word(text, N, i, first_word)


@_tulu_constraint
def verify_postscript(text: str, /, postscript_marker: Text) -> bool:
    return bool(text.partition(postscript_marker)[2].strip())


@_tulu_constraint
def validate_placeholders(text: str, /, N: Count) -> bool:
    return number_placeholders(text, N)


@_tulu_constraint
def verify_bullet_points(text: str, /, N: Count) -> bool:
    return number_bullet_lists(text, N)


@_tulu_constraint
def validate_choice(text: str, /, options: Words | Text) -> bool:
    """Return True if the text has exactly one of the options as a whole word or phrase, in any letter case.

    Options given as one string are split at commas, slashes and "or".
    """
    if isinstance(options, str):
        options = [option.strip() for option in re.split(r"[/,]|\bor\b", options) if option.strip()] or [options]
    return len(set(_find_phrases(text, options))) == 1


@_tulu_constraint
def validate_highlighted_sections(text: str, /, N: Count) -> bool:
    return number_highlighted_sections(text, N)


@_tulu_constraint
def validate_sections(text: str, /, N: Count, section_splitter: Text) -> bool:
    return text.count(section_splitter) == N


@_tulu_constraint
def validate_repeat_prompt(text: str, /, original_prompt: Text) -> bool:
    return repeat_prompt(text, original_prompt)


@_tulu_constraint
def validate_uppercase(text: str, /) -> bool:
    return text.isupper()


@_tulu_constraint
def validate_lowercase(text: str, /) -> bool:
    return text.islower()
