"""Finds the formulas in running text, and a response's final answer with every alternative offered beside it."""

import itertools
import re
from dataclasses import dataclass

from reward_server.verifiers.math.notation import (
    FUNCTIONS,
    NUMBER_WORD,
    SCALES,
    TEXT_COMMANDS,
    UNIT_NAMES,
    number_from_words,
    translate_digits_and_joiners,
)
from reward_server.verifiers.text import after_thinking

# --- Formulas in running text

COPULA = r"\b(?:is|are|was|were|be|equals?|equal to|gives?(?: us| you)?|gets?|got|makes?|has|have|total of)|'s"
_OPERATORS = r"-+*/=^<>−–×÷·±≤≥≠≈∪∈"
_OPERATOR_WORDS = "times|plus|minus|multiplied[ ]by|divided[ ]by"
_UNITS = "|".join([*(unit for unit in UNIT_NAMES if unit not in ("in", "ins")), *SCALES, "percent"])
# What can be part of a formula: LaTeX, numbers, units and functions, letters that are no word, and signs.
_TOKEN = re.compile(
    rf"""
      \\begin\{{(\w+)\}}(?s:.{{0,1000}}?)\\end\{{\1\}} | \\(?:{TEXT_COMMANDS})\{{[^{{}}]*\}}
    | \\[a-zA-Z]+ | \\[{{}}%,!;:\ ]
    | (?:\d{{1,3}}(?:,\d{{3}})+(?!\d)|\d+)(?:\.\d+(?:\.\.\.)?|\.(?=\\[ob]))?(?::\d+)*(?:\ ?[ap]\.?m\b)?
    | (?<![\w.])\.\d+
    | (?<=\d\ )(?:(?:{_OPERATOR_WORDS})(?=\ ?[\d(]|\s*$)|{_UNITS})\b
    | (?<![a-zA-Z])(?:{FUNCTIONS}|pi|infinity|negative)(?![a-zA-Z])
    | (?<=[\d}}{{^_+=])[a-zA-Z]{{1,3}}(?![a-zA-Z]) | (?<![\w'’])[a-z]{{2}}(?=\^|\ ?\+)
    | (?<![a-zA-Z'’])(?:[b-zB-HJ-Z]|[aAI](?=\ ?[{_OPERATORS})}}_\\])|(?<=[{_OPERATORS}]\ )a)
      (?![a-zA-Z'’]|\.[a-z]|-[a-z]{{2}})
    | (?P<per>/(?!sqrt|sin|cos|tan|log)[a-z]{{3,}}) | (?<![a-z]{{2}})-(?![a-z]{{3}})
    | -(?=sqrt|sin|cos|tan|log|inf) | [{_OPERATORS[1:]}()\[\]{{}}|_%°!√π∞²³¼-¾]
    | (?P<comma>,) | (?P<other>[^\W\d]+|[^ ])
    """,
    re.VERBOSE,
)
_HAS_VALUE = re.compile(rf"[\d¼-¾π∞]|\\(?!{TEXT_COMMANDS})[a-zA-Z]|\bpi\b|infinity|[a-z] ?[-+/^=] ?[a-z]")
_UNFINISHED = re.compile(rf"(?:[{_OPERATORS}]|{_OPERATOR_WORDS}|\\times|\\cdot)$")
_ARITHMETIC = re.compile(
    rf"[-\d.,() ]*\d[) ]*(?:(?:[-+*x×−÷]|\\times|\\cdot|\\div|{_OPERATOR_WORDS})[ (]*\d[\d.,) ]*)+"
)
# A number word counts only where it is stated as a value, since `one` is also a pronoun.
_SPELLED = re.compile(rf"(?i)(^\s*|(?:{COPULA}|\bor|[:=]) +)({NUMBER_WORD})(?! of\b|-| half| third| quarter)")


@dataclass(frozen=True)
class Span:
    """A piece of a text, with its start and end offsets. For a box, `text` is only the content."""

    start: int
    end: int
    text: str


def strip_markup(text: str) -> str:
    """Remove calculator notes, Markdown, currency signs and math delimiters, and write stated numbers as digits."""
    text = re.sub(r"<<[^<>]*>>|`|(?m:^ *[-*•] (?=\S))", "", text)
    text = re.sub(r"(?<![\w)])\*\*|\*\*(?![\w(])", "", text)  # bold, not a power
    text = re.sub(r"(?<![\w)])\*([\d.,]+)\*(?!\d)", r"\1", text)  # italics, not a product
    text = re.sub(r"!(?=\s+[A-Z]|\s*$|\n)", ".", text)  # an exclamation, not a factorial
    text = re.sub(r"(?<!\\)\\[()\[\]]|\\?\$|[€£¥₹]|(?<=\d),\\! ?", "", text)
    return _SPELLED.sub(lambda match: match[1] + number_from_words(match[2]), text)


def values_in(text: str) -> list[Span]:
    """Return the formulas in `text` that state a result, leaving out unfinished arithmetic such as `3 + 4`.

    `text` must have been through `strip_markup`.
    """
    return [s for s in formulas_in(text) if not _UNFINISHED.search(s.text) and not _ARITHMETIC.fullmatch(s.text)]


def formulas_in(text: str) -> list[Span]:
    """Return the formulas in running text: the longest runs of mathematical tokens that contain a value."""
    spans: list[Span] = []
    run: list[re.Match[str]] = []
    opened: list[int] = []  # where in `run` the brackets that are still open stand

    def end_run() -> None:
        # An open bracket that never closes belongs to the prose around it, and splits the run.
        for first, last in zip([-1, *opened], [*opened, len(run)], strict=True):
            tokens = run[first + 1 : last]
            while tokens and tokens[-1]["comma"]:
                tokens.pop()
            if tokens:
                spans.append(Span(tokens[0].start(), tokens[-1].end(), text[tokens[0].start() : tokens[-1].end()]))
        run.clear()
        opened.clear()

    for token in _TOKEN.finditer(text):
        closes = token[0][-1] in ")]}" and len(token[0]) <= 2
        if token["other"] or token["per"] or (not opened and (token["comma"] or closes)):
            end_run()
            continue
        if token[0] == "(" and not opened and re.fullmatch(r"\d ", text[max(token.start() - 2, 0) : token.start()]):
            end_run()  # a remark after a number, not a factor
        if token[0] in ("(", "[", "{", r"\{"):
            opened.append(len(run))
        elif closes:
            opened.pop()
        run.append(token)
    end_run()
    return [span for span in spans if _HAS_VALUE.search(span.text)]


# --- The final answer

# How far from a marker, or from the end of an unmarked response, the answer may stand.
_SEARCH_CHARS = 600
_MAX_HEDGE_CHARS = 70

_BRACES = re.compile(r"\\(?:boxed|fbox)\s*\{|\\boxed +(?P<bare>[^\s{$]+)|\\.|[{}]", re.DOTALL)
# `#### 7` but no Markdown heading, `A: 7`, `Answer: 7`, `the answer is 7`.
_MARKER = re.compile(
    r"#### *(?=[-\\$(*€£]*(?:\.?\d|[a-z]+\{)|[^\s:]+ *$)(?!\d+[.)] +\**[A-Z][a-z])|^A: *"
    r"|(?:Answer|answer|ANSWER)[* ]*"
    r"(?:[:：=]|(?<=\*)\n|(?<=Final Answer)\n|(?P<verb>is\b|(?:would|should|must|will) be\b))[*:\s]*"
    r"|答案[是为：:]+",
    re.MULTILINE,
)
SENTENCE_END = re.compile(r"(?<!\.)[.?。](?=\s|$)|\n")
# What may stand just before a value.
_STATED = re.compile(rf"(?i)(?:{COPULA})[: ]+(?:(?:about|approximately|exactly|just|simply|indeed) )?$")
_FILLER = re.compile(r"(?i)[\s:]*(?:(?:about|approximately|exactly|just|simply|indeed|therefore|thus|either)[, ]+)?")
_DENIED = re.compile(
    r"(?i)(?:\bnot|n't|\bnever|\b(?:more|less|greater|fewer|smaller|larger) than)"
    r"(?: be| equal(?: to)?)?[\s$]*(?:\\\()?$"
)
# What may stand between two values.
_MARKUP = re.compile(r"\\(?:text|mbox|mathrm|q?quad)|\\[,;!()\[\] ]|[${}*]")
_LIST = re.compile(r"[\s,;/&]*(?:and\s+)?(?:[a-zA-Z](?:_\w)?\s*=\s*)?")
_DOUBT = (
    r"maybe|perhaps|possibly|alternatively|(?:could|might|may|can) (?:also |instead )?be"
    r"|also possible|another possib\w+"
)
HEDGE = re.compile(rf"(?i)\b(?:or|ou|oder|{_DOUBT})\b")
_TIGHT_HEDGE = re.compile(
    rf"(?i)\W*(?:[a-z]+\W+)??(?:(?:but|though|it|the answer)\W+)*(?:or|{_DOUBT})\b"
    rf"(?:\W+(?:or|else|even|it|is|s|{_DOUBT})\b)*\W*(?:[a-z] ?=\W*)?"
)
_GUESS = re.compile(r"(?i)\b(?:maybe|perhaps|possibly|alternatively|might)\b")
_CORRECTION = re.compile(r"(?i)\b(?:wait|actually|no|mistake|wrong|correct\w*|so|therefore|thus|hence|final)\b")


@dataclass(frozen=True)
class FinalAnswer:
    """The final answer of a response, with any other parts or alternatives that stand beside it."""

    offered: list[str]  # one answer, or the parts or alternatives that stand side by side; empty if there is none
    boxes: list[str]  # every box, for a reference of several parts
    gaps: list[str]  # the words between the several `offered`, or else between the boxes

    def joined(self, parts: list[str]) -> str | None:
        """Join `parts` into one answer, with "or" if the response did and with commas otherwise.

        Returns None if the response offered them as guesses, as with "maybe".
        """
        if any(map(_GUESS.search, self.gaps)):
            return None
        return (" or " if any(map(HEDGE.search, self.gaps)) else ", ").join(parts)


# A value, the words up to the next value, that value, and so on.
Chain = list[str]


def answering_part(response: str) -> str:
    """Return the part of a response that follows its thinking, or the content of the `<answer>` tags there."""
    text = translate_digits_and_joiners(after_thinking(response))
    return _tagged_answer(text) if "<answer>" in text else text


def answer_before_cutoff(response: str) -> str:
    """Return the part of a truncated response that states a complete answer, or "" if there is none."""
    text = answering_part(response)
    _, tagged, inside = after_thinking(response).rpartition("<answer>")
    if tagged and "</answer>" in inside:
        return text
    if boxes := boxes_in(text):
        return text[: boxes[-1].end] if text[boxes[-1].end - 1] == "}" or text[boxes[-1].end :].strip() else ""
    for marker in reversed(list(_MARKER.finditer(text))[-8:]):
        if (end := SENTENCE_END.search(text, marker.end())) and (text[end.end() :] or end[0][-1].isspace()):
            return text[marker.start() : end.end()]
    return ""


def final_answer(text: str, prompt: str, in_words: bool) -> FinalAnswer:
    """Find the final answer: the last box, else the value after a marker such as "Answer:", else the last value.

    A later "the answer is ..." overrides a box. The result's `offered` is empty if there is no answer. Sentences that
    repeat `prompt` are not searched for an unmarked one. Set `in_words` if the reference is a word, so that a phrase is
    looked for and not a number.
    """
    boxes = boxes_in(text)
    if not boxes:
        if in_words:
            chain = _answer_phrase(_ending_without_prompt(text, prompt))
        else:
            chain = _marked_answer(text) or _unmarked_answer(_ending_without_prompt(text, prompt))
        chain = _with_earlier_guess(text, chain)
        return FinalAnswer(chain[::2], [], chain[1::2])
    if not boxes[-1].text.strip():
        return FinalAnswer([], [], [])
    later = [] if in_words else _marked_answer(text[boxes[-1].end :], directly=True)
    chain = _with_earlier_guess(text, later or _boxed_answer(text, boxes))
    if len(set(chain[::2])) > 1:
        gaps = chain[1::2]
    else:
        gaps = [gap[-_MAX_HEDGE_CHARS:] for gap in _to_chain(text, boxes)[1::2]]
    return FinalAnswer(chain[::2], list(dict.fromkeys(box.text for box in boxes)), gaps)


def last_boxes(solution: str) -> FinalAnswer:
    """Return the last box of a reference solution, together with the boxes listed beside it."""
    boxes = boxes_in(solution)
    chain = _to_chain(solution, _last_box_group(solution, boxes)) if boxes else []
    return FinalAnswer(chain[::2], chain[::2], chain[1::2])


def _to_chain(text: str, spans: list[Span]) -> Chain:
    """Return the spans' texts alternating with the text between them."""
    chain = [spans[0].text]
    for left, right in itertools.pairwise(spans):
        chain += [text[left.end : right.start], right.text]
    return chain


def _ending_without_prompt(text: str, prompt: str) -> str:
    """Return the end of the text without the sentences that repeat the prompt. Very short sentences are kept."""
    sentences = re.split(r"(?<=[.?]\s)|(?<=\n)", text[-_SEARCH_CHARS:])
    return "".join(s for s in sentences if len(s.split()) < 4 or s.strip() not in prompt or _MARKER.search(s))


def _with_earlier_guess(text: str, chain: Chain) -> Chain:
    """Return `chain` with the previous sentence's answer before it as a guess, if both use the same wording.

    `chain` is the final answer's values alternating with the words between them. `The answer is 6. The answer is 7.`
    gives ["6", "maybe", "7"], since nothing takes the first one back.
    """
    *_, previous, last = ["", "", *filter(None, map(str.strip, SENTENCE_END.split(text[-_SEARCH_CHARS:])))]
    if not chain or previous[:3] != last[:3]:
        return chain
    (words, earlier), (last_words, _) = _split_statement(previous), _split_statement(last)
    return [*earlier, "maybe", *chain] if earlier and words == last_words and earlier != chain else chain


def _split_statement(sentence: str) -> tuple[str, Chain]:
    """Return the wording around a sentence's boxed or marked answer, and that answer."""
    if boxes := boxes_in(sentence):
        words = sentence[: boxes[0].start] + sentence[boxes[-1].end :]
        return words, [] if "=" in words else _to_chain(sentence, boxes)
    marker = _MARKER.search(sentence)
    return (sentence[: marker.end()], _marked_answer(sentence)) if marker else ("", [])


def _tagged_answer(text: str) -> str:
    """Return the content of the `<answer>` tags. Several different ones are joined with "or"."""
    blocks = [block.partition("</answer>")[0].strip() for block in text.split("<answer>")[1:]]
    return " or ".join(dict.fromkeys(blocks)) if blocks[-1] else ""


def boxes_in(text: str) -> list[Span]:
    r"""Return the outermost `\boxed{}` and `\fbox{}` spans in the text. A box that is never closed has empty text."""
    first = min((at for at in (text.find(r"\boxed"), text.find(r"\fbox")) if at >= 0), default=len(text))
    boxes: list[Span] = []
    opened: list[re.Match[str]] = []
    for token in _BRACES.finditer(text, first):
        if token["bare"]:
            boxes.append(Span(token.start(), token.end(), token["bare"]))
        elif token[0].endswith("{") and token[0] != r"\{":
            opened.append(token)
        elif token[0] == "}" and opened and (opening := opened.pop())[0] != "{":
            while boxes and boxes[-1].start > opening.start():
                boxes.pop()
            boxes.append(Span(opening.start(), token.end(), text[opening.end() : token.start()]))
    unclosed = [token.start() for token in opened if token[0] != "{"]
    if unclosed and (not boxes or unclosed[-1] > boxes[-1].start):
        boxes.append(Span(unclosed[-1], len(text), ""))
    return boxes


def _last_box_group(text: str, boxes: list[Span]) -> list[Span]:
    """Return the last box together with the boxes just before it that form a list or alternatives with it."""
    first = len(boxes) - 1
    while first and _boxes_go_together(_MARKUP.sub(" ", text[boxes[first - 1].end : boxes[first].start])):
        first -= 1
    return boxes[first:]


def _boxed_answer(text: str, boxes: list[Span]) -> Chain:
    """Return the last boxed answer and its alternatives as [value, words between, value, ...], or [] if denied."""
    boxes = _last_box_group(text, boxes)
    before = text[max(boxes[0].start - _MAX_HEDGE_CHARS, 0) : boxes[0].start]
    if _DENIED.search(before):
        return []
    offered = _to_chain(text, boxes)
    if rival := re.search(r"(?:either|answer is|could be) ([^\n]+?),? or\W*$", before):
        offered = [piece for span in values_in(strip_markup(rival[1])) for piece in (span.text, "or")] + offered
    after = text[boxes[-1].end : boxes[-1].end + 2 * _MAX_HEDGE_CHARS]
    if HEDGE.search(after):
        after = strip_markup(_MARKUP.sub(" ", after) if r"\text" in after else after)
        spans = [Span(0, 0, ""), *values_in(after)]
        if len(spans) > 1 and _is_alternative(after, spans[0], spans[1]):
            offered += _to_chain(after, spans[:2])[1:]
    return offered


def _boxes_go_together(gap: str) -> bool:
    """Return True if the text between two boxes makes them a list or alternatives, not a correction."""
    if _LIST.fullmatch(re.sub(r"\n *(?:[-•]|\d+[.)]) |\.(?!\d)", " ", gap)):  # bullets and full stops say nothing
        return True
    return len(gap) <= _MAX_HEDGE_CHARS and bool(HEDGE.search(gap)) and not _CORRECTION.search(gap)


def _marked_answer(text: str, directly: bool = False) -> Chain:
    """Return the values after the last marker such as "Answer:" that has any, or [] if none does.

    The result is [value, words between, value, ...], with several values for a list or alternatives. With `directly`,
    only a value right after "the answer is" or "final answer" counts.
    """
    for marker in reversed(list(_MARKER.finditer(text))[-8:]):
        if directly and not (marker["verb"] or text[: marker.start()].lower().endswith("final ")):
            continue
        rest = text[marker.end() : marker.end() + _SEARCH_CHARS]
        if re.fullmatch(r"-?[\d,]*\.?\d+\s*", rest):
            return [rest.strip()]
        rest = strip_markup(rest).lstrip()
        spans = values_in(rest)
        sentence = [span for span in spans if not SENTENCE_END.search(rest, 0, span.start)]
        if not sentence:
            continue
        if _FILLER.fullmatch(rest, 0, sentence[0].start):
            return _with_neighbours(rest, spans, sentence[0])
        if not (directly or marker["verb"]):
            chosen = _main_value(rest, sentence)
            return [] if _DENIED.search(rest, 0, chosen.start) else _with_neighbours(rest, spans, chosen)
    return []


def _unmarked_answer(text: str) -> Chain:
    """Return the main value of the last sentence that asserts one, or [] if none does.

    The result is [value, words between, value, ...], with any values that form a list or alternatives with it.
    """
    text = strip_markup(text)
    spans = values_in(text)
    claims = [
        span
        for span in spans
        if not _DENIED.search(text, max(span.start - 30, 0), span.start) and not _is_in_question(text, span)
    ]
    if not claims:
        return []
    sentence = [span for span in claims if not SENTENCE_END.search(text, span.end, claims[-1].start)]
    return _with_neighbours(text, spans, _main_value(text, sentence))


def _is_in_question(text: str, span: Span) -> bool:
    """Return True if the span stands in a sentence that ends with a question mark."""
    end = SENTENCE_END.search(text, span.end)
    return bool(end and end[0] == "?")


def _main_value(text: str, sentence: list[Span]) -> Span:
    """Return the answer among a sentence's values: the last that is an equation or follows a verb such as "is".

    Failing that, it is the first value if "is the" or "is what" follows it, and otherwise the last. So it is 56 both in
    `7 times 8 is 56 eggs in 2 boxes` and in `56 is the product of 7 and 8`.
    """
    stated = [
        span for span in sentence if "=" in span.text or _STATED.search(text, max(span.start - 30, 0), span.start)
    ]
    if stated:
        return stated[-1]
    return sentence[0] if text.startswith((" is the ", " is what "), sentence[0].end) else sentence[-1]


def _with_neighbours(text: str, spans: list[Span], chosen: Span) -> Chain:
    """Return `chosen` and the values listed or offered beside it, as [value, words between, value, ...]."""
    first = last = spans.index(chosen)
    while first and _values_go_together(text, spans[first - 1], spans[first]):
        first -= 1
    while last + 1 < len(spans) and _values_go_together(text, spans[last], spans[last + 1]):
        last += 1
    return _to_chain(text, spans[first : last + 1])


def _values_go_together(text: str, left: Span, right: Span) -> bool:
    """Return True if two adjacent values are alternatives, items of a list, or joined by " to ".

    The steps of a worked equation are not a list, nor is a value followed by a remark in brackets.
    """
    gap = text[left.end : right.start]
    # Worked equations follow one another as steps, and a remark in brackets explains.
    is_step = any(re.match(r"(?![a-z](?:_\w)? ?=[^=]*$).*=", span.text) for span in (left, right))
    is_step |= "\n" in gap and "=" in left.text + right.text
    is_remark = right.text.startswith("(") and not gap.strip()
    return _is_alternative(text, left, right) or bool(
        not (is_step or is_remark) and (_LIST.fullmatch(gap) or gap == " to ")
    )


def _is_alternative(text: str, left: Span, right: Span) -> bool:
    """Return True if two adjacent values are rival answers, joined by "or" or a word of doubt such as "maybe".

    A plain "or" does not count between different nouns: `2 boxes, or 24 eggs` says one thing twice.
    """
    hedge = _TIGHT_HEDGE.fullmatch(text, left.end, right.start)
    if not hedge:
        return False
    before, after = _counted_noun(text, left), _counted_noun(text, right)
    return before == after or not (before and after) or bool(re.search(_DOUBT, hedge[0]))


def _counted_noun(text: str, span: Span) -> str:
    """Return the noun that a value counts, in the singular: "cat" for `7 cats`. Return "" if there is none."""
    noun = re.search(r" ([a-z]{3,})$", span.text) or re.match(r" +([a-z]{3,})", text[span.end :])
    return noun[1].removesuffix("s") if noun else ""


def _answer_phrase(text: str) -> list[str]:
    """Return the phrase that answers a question in words, as a list of one, or [] if it is hedged or missing."""
    markers = list(_MARKER.finditer(text))
    rest = text[markers[-1].end() :][:_SEARCH_CHARS] if markers else text[-_SEARCH_CHARS:]
    sentences = [sentence.strip() for sentence in SENTENCE_END.split(rest) if sentence.strip()]
    if not sentences:
        return []
    phrase = sentences[0] if markers else sentences[-1]
    # A sentence that opens with "Or" or "Maybe" hedges the one before it.
    if len(sentences) > 1 and HEDGE.match(sentences[1] if markers else phrase):
        return []
    if not markers:
        verdict = re.match(r"(?i)(yes|no|true|false),(?! ?(?:or|yes|no|true|false)\b)", phrase)
        phrase = verdict[1] if verdict else re.split(rf"(?:{COPULA}) ", phrase)[-1]
    return [re.split(r",? (?:because|since|as|which) ", phrase)[0]]
