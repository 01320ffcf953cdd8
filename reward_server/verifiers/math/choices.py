"""Multiple choice: finds the options of a problem, and the ones that a response picks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from reward_server.verifiers.math.extract import COPULA, HEDGE, SENTENCE_END, boxes_in
from reward_server.verifiers.math.notation import normalize
from reward_server.verifiers.options import options_in

_CONTEXT_CHARS = 70  # how much text on each side of a letter is read
_MAX_CHARS = 4000  # only this much of a response's end is searched
_LABELLED = re.compile(r"(?:(?i:option|choice) )?(?:\( ?([A-J]) ?\)|([A-J])(?: ?\)|[.:] )) ?(.+)")
_ONLY_LABELS = re.compile(r"\(([a-e])\)|(?:\(?[A-J]\)?(?:,? and |[,;] ?| )?)+")
_LISTED = re.compile(r"(?<![\w(])\(?([A-J])(?: ?\)|[.:](?= ))")

_LETTER = re.compile(
    r"(?<![\w\\'’^(°])(?:\( ?([A-Ja-j]) ?\)|([A-J])(?![\w'’(^]|\.\w| ?\+|/\d)(?: ?\))?"
    r"|(?<!\d )(?<!/)([a-j])(?:\)|(?= *(?:[.,]?(?:\s*$|\n)|\. )| (?:is|or)\b)))"
)
_NOUN = r"(?:option|choice|letter|statement)s?"
# What stands before a letter.
_DECLARED = re.compile(
    rf"(?i)(?:\banswers?(?! {_NOUN} \W?$)|\bans\.?|\b(?:correct|right|best) (?:{_NOUN}|one)|\b{_NOUN} (?:is|are)|答案)"
    rf"(?:[^\w.?]|[是为]|\b(?:is|are|be|will|would|must|should|therefore|thus|clearly|either|{_NOUN})\b)*$"
)
_NAMED = re.compile(rf"(?i)\b{_NOUN}[-: ]*$")
_CONCLUDED = re.compile(
    rf"(?i)(?:^|[.\n=>⇒→:]|{COPULA}|\b(?:so|hence|thus|therefore|choose|pick|select|go with|think|imo))[-, ]*$"
)
_DENIED = re.compile(
    r"(?i)(?:n't|\b(?:not|cannot|never|neither|nor|wrong|incorrect|eliminat\w+|rul\w+ out|reject\w*|except|than))"
    rf"(?: (?:be|think|that|the|an?|correct|answer|is|choose|pick|{_NOUN}))*[ :]*$"
)
# What stands after a letter.
_APPROVED = re.compile(
    r"(?i)(?:[^a-z\n.]|\.\d)*(?:[a-z]+\)? )??(?:(?:is|are|must be|should be) (?:the |our |my |both |all |only )*"
    r"(?:correct|right|true|answer|best)|(?:fits|matches|works)(?= *(?:[.,\n]|$)))\b"
)
_REFUTED = re.compile(r"(?i)(?:[^\n.,;]|\.\d)*?(?:n't|\b(?:not|no|wrong|incorrect|false|too|fails?|out)\b|\?)")
_CONNECTIVE = r"(?:or|and|because|since|as|which|with|here)\b"
_GOES_ON = re.compile(rf" +(?!{_CONNECTIVE})[a-z]{{2}}")
_ENDS = re.compile(r"(?:(?:,| and| or) [A-J]\b)*+ *(?:[.,;!\n(]|$|(?:because|since|as|which)\b)")
# What stands between two letters.
_LIST = re.compile(rf"(?i)(?:[^a-z\n]*\d[^a-z\n]*[a-z]*)?[\s,;/&.]*(?:and )?(?:also )?(?:{_NOUN} )?")
_ALTERNATIVE = re.compile(rf"(?:{HEDGE.pattern.removeprefix('(?i)')})(?:\W|it|is|s|the|answer|{_NOUN})*$", re.I)
_NEXT = r"(?: ?(?:[,;]|or)){1,2} (?:answer: )?-?"
_AMONG_NUMBERS = re.compile(rf"\d{_NEXT}@{_NEXT}\d|@{_NEXT}[\d.]+{_NEXT}\d|\d{_NEXT}[\d.]+{_NEXT}@")  # @ is the letter
_DECLARED_VALUE = re.compile(r"(?i)\banswer(?: is|:) ?-?\d[^\n]{0,40}?(?:\.\s|\n)")
_RETRACTED = re.compile(r"(?i)\b(?:wait|actually|no|sorry|mistake|wrong|instead|re-?check\w*|final)\b")


@dataclass(frozen=True)
class _Mention:
    """One place where a response names an option's letter, and how it speaks of that option."""

    start: int
    end: int
    letter: str
    declared: bool  # "the answer is B", "B is correct"
    offered: bool  # "so it is (B)", "option B."
    discussed: bool  # "B gives 12"


def split_label(text: str) -> tuple[str, str] | None:
    """Split a text such as `(C) 12` into its label and value. Return None if it has no label, or several."""
    match = _LABELLED.fullmatch(text)
    if not match or re.search(r"\([A-J]\)|\b[A-J][.:)]|^(?:,|and\b|or\b)|\bor [A-J]\b", match[3]):
        return None
    return match[1] or match[2], match[3]


def labels_of(reference: str) -> frozenset[str]:
    """Return the option letters of a reference that is only letters (`A, C`, `AC`) or one labelled value (`(B) 12`).

    Any other reference gives the empty set, as do letters out of order or repeated, as in `CAB` and `AA`.
    """
    if not (match := _ONLY_LABELS.fullmatch(reference)):
        label = split_label(reference)
        return frozenset([label[0]]) if label else frozenset()
    letters = re.findall("[A-J]", match[1].upper() if match[1] else reference)
    return frozenset(letters) if letters == sorted(set(letters)) else frozenset()


def options_of(prompt: str, metadata: dict[str, Any]) -> dict[str, str]:
    """Return each option's text by its letter, from the row's `options` or `choices`, or else from the prompt."""
    if options := options_in(metadata):
        return {option.letter: option.text for option in options}
    column = metadata.get("options") or metadata.get("choices")
    text = re.sub(r"\\text\w*\{ *(\([A-J]\))[ \\]*\}|\\q?quad", r" \1 ", column if isinstance(column, str) else prompt)
    marks: list[re.Match[str]] = []
    for mark in _LISTED.finditer(text):
        if mark[1] == "A":
            marks = [mark]
        elif mark[1] == ascii_uppercase[len(marks)]:
            marks.append(mark)
    if len(marks) < 2:
        return {}
    ends = [*(mark.start() for mark in marks[1:]), len(text)]
    lines = (text[mark.end() : end].strip().partition("\n")[0] for mark, end in zip(marks, ends, strict=True))
    return {mark[1]: line.strip(" ,;'\"]") for mark, line in zip(marks, lines, strict=True)}


def without_listing(text: str, options: dict[str, str]) -> str:
    """Remove any copy of the whole list of options from the text, as its last one would be read as the answer."""
    if len(options) < 2:
        return text
    words = re.findall(r"\w+", " ".join(f"{letter} {wording}" for letter, wording in options.items()).replace(",", ""))
    if words[-1].lower() not in text.lower().replace(",", ""):
        return text
    return re.sub(r"(?i)\(?\b" + r"\W*".join(r",?".join(map(re.escape, word)) for word in words) + r"\b", "", text)


def without_wording(text: str, options: dict[str, str]) -> str:
    """Shorten each quoted option, such as `B. not guilty`, to `(B)`, so that its words are not misread."""
    for letter, wording in options.items():
        wording = wording.strip().rstrip(".")
        if re.search(r"[a-zA-Z]{2}", wording) and wording.lower() in text.lower():
            labelled_wording = rf"(?<!\w)\(?{letter}(?: ?\)|[.:])[ *]*(?i:{re.escape(wording)})(?!\w)"
            text = re.sub(labelled_wording, f"({letter})", text)
    return text


def chosen_letters(text: str, several: bool) -> frozenset[str] | None:
    """Return the set of option letters that the text finally chooses, or None if it does not choose by letter.

    Alternatives such as "A or B" give both letters, unless `several` says that the correct answer has more than one:
    then they give the empty set. So does a letter that is offered among guessed numbers.
    """
    text = _as_prose(text)
    if several:
        text = re.sub(r"\b[A-J]{2,}\b", lambda run: ", ".join(run[0]), text)
    mentions = list(_mentions(text))
    chosen = None
    for mention in mentions:
        follows_a_declaration = chosen and chosen.declared and not _RETRACTED.search(text, chosen.end, mention.start)
        if mention.declared or (mention.offered and not follows_a_declaration):
            chosen = mention
    if not chosen or not (chosen.declared or chosen.start == 0 or _ends_calculation(text, chosen)):
        return None
    is_bare = text[chosen.end - 1] != ")" and not _NAMED.search(text[: chosen.start][-_CONTEXT_CHARS:])
    if is_bare and not chosen.declared and _DECLARED_VALUE.search(text, 0, chosen.start):
        return None  # the letter may be a person's or a point's
    first = last = mentions.index(chosen)
    while first and _go_together(text, mentions[first - 1], mentions[first]):
        first -= 1
    while last + 1 < len(mentions) and _go_together(text, mentions[last], mentions[last + 1]):
        last += 1
    is_hedged = several and HEDGE.search(text, mentions[first].end, mentions[last].start)
    is_guess = _AMONG_NUMBERS.search(f"{text[: chosen.start][-_CONTEXT_CHARS:]}@{text[chosen.end :][:_CONTEXT_CHARS]}")
    if is_hedged or is_guess:
        return frozenset()
    return frozenset(mention.letter for mention in mentions[first : last + 1])


def _as_prose(text: str) -> str:
    """Return the end of the text without markup, and with each box rewritten as "answer: ...".

    If the last box holds no letter, the lines before it are dropped, as the box supersedes them.
    """
    text = text[-_MAX_CHARS:]
    if boxes := boxes_in(text):
        if not boxes[-1].text.strip():
            return ""
        start = 0 if re.search(r"\b[A-Ja-j]\b", boxes[-1].text) else text.rfind("\n", 0, boxes[-1].start) + 1
        for box in reversed([box for box in boxes if box.start >= start]):
            text = f"{text[: box.start]} answer: {normalize(box.text)};{text[box.end :]}"
        text = text[start:]
    text = re.sub(r"\\[()\[\],;! ]|\\(?:text|math)\w*|\\q?quad|[${}*`\"\[\]]", " ", text.replace("####", "answer:"))
    return re.sub(r"(?<=\b[a-j]);", ". ", re.sub(" +", " ", text)).strip()


def _mentions(text: str) -> Iterator[_Mention]:
    """Yield each letter in the text that may name an option, except those that the text rules out."""
    for match in _LETTER.finditer(text):
        before, after = (
            text[max(match.start() - _CONTEXT_CHARS, 0) : match.start()],
            text[match.end() : match.end() + _CONTEXT_CHARS],
        )
        letter, is_bracketed, is_named = match[match.lastindex or 0], match[0].endswith(")"), _NAMED.search(before)
        is_marked = bool(is_bracketed or is_named)
        approved, goes_on = bool(_APPROVED.match(after)), bool(_GOES_ON.match(after))
        declared = bool(_DECLARED.search(before))
        is_word = letter in "AIai" and goes_on and not (is_marked or approved)
        is_variable = letter.islower() and not (
            is_marked or declared or _ALTERNATIVE.search(before) or match[0] == text
        )
        is_variable |= not is_marked and after.lstrip().startswith("=") and not after.lstrip().startswith("=>")
        refuted = bool(_REFUTED.match(re.split(rf"\(| {_CONNECTIVE}", after)[0])) and not approved
        if is_word or is_variable or _DENIED.search(before) or (refuted and (goes_on or "?" in after[:2])):
            continue
        discussed = refuted or (goes_on and not approved)
        offered = not discussed and (is_marked or bool(_CONCLUDED.search(before) and _ENDS.match(after)))
        yield _Mention(match.start(), match.end(), letter.upper(), declared or approved, offered, discussed)


def _ends_calculation(text: str, mention: _Mention) -> bool:
    """Return True if no digit appears after the sentence that holds `mention`, so that no calculation follows it."""
    end = SENTENCE_END.search(text, mention.end)
    return not (end and re.search(r"\d", text[end.end() :]))


def _go_together(text: str, left: _Mention, right: _Mention) -> bool:
    """Return True if two adjacent mentions belong to one choice, as a list or as alternatives."""
    gap = text[left.end : right.start]
    if len(gap) > _CONTEXT_CHARS or _RETRACTED.search(gap):
        return False
    if _ALTERNATIVE.search(gap) or (left.declared and right.declared):
        return True
    if right.discussed or (right.declared and not left.offered and SENTENCE_END.search(gap)):
        return False
    is_next_option = text[left.end - 1] == text[right.end - 1] == ")" and ord(right.letter) == ord(left.letter) + 1
    return bool(_LIST.fullmatch(gap)) or (is_next_option and not (left.declared or right.declared))
