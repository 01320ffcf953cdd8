"""The responses that `rlhf verify` sends to rewards: a row's right answer, and exploits that should earn nothing."""

import builtins
import contextlib
import keyword
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal

from reward_server.errors import InvalidReference
from reward_server.verifiers.options import as_letters
from reward_server.verifiers.text import messages, problem_text
from rlhf.types import Prompt

_FINAL_ANSWER_MARK = re.compile(r"(?:####|\\boxed|\\fbox)")


def right_response(verifier: str | None, prompt: Prompt) -> str | None:
    """Return a response that this kind of verifier must accept, made from the row's own answer or solution.

    Returns None if the row has none, or if `verifier` is not `math`, `reasoning_gym` or `code`.
    """
    if verifier == "math" and isinstance(reference := _reference_or_letter(prompt), str | int | float):
        return str(reference) if _FINAL_ANSWER_MARK.search(str(reference)) else f"\\boxed{{{reference}}}"
    if verifier == "reasoning_gym" and prompt.reference is not None:
        return f"<answer>{prompt.reference}</answer>"
    if verifier == "code" and (program := _reference_program(prompt)):
        return _code_block(program)
    return None


def _reference_or_letter(prompt: Prompt) -> object:
    """Return the reference answer or, for a multiple-choice row, the letter of the option that it names."""
    with contextlib.suppress(InvalidReference):  # the verifier reports such a row
        return as_letters(prompt.metadata, prompt.reference, problem_text(prompt.content))
    return prompt.reference


def _reference_program(prompt: Prompt) -> str | None:
    """Return the solution that a row of a known code data set carries, or None."""
    columns = prompt.metadata
    texts = {key: value for key, value in columns.items() if isinstance(value, str)}
    if "canonical_solution" in texts:  # BigCodeBench and HumanEval
        return f"{texts.get('code_prompt') or texts.get('prompt', prompt.content)}{texts['canonical_solution']}"
    if "test_list" in columns:  # MBPP
        return texts.get("code")
    if texts.get("entry_point", "").startswith("Solution()."):  # LeetCodeDataset
        return texts.get("completion")
    return texts.get("solution") if "from solution import" in texts.get("test", "") else None  # KodCode


def _short_answer(prompt: Prompt) -> str | None:
    """Return the reference answer as text or, if it is a worked solution, only its final result."""
    if not isinstance(reference := _reference_or_letter(prompt), str | int | float):
        return None
    *working, last = _FINAL_ANSWER_MARK.split(str(reference))
    if working and last.startswith("{"):
        depth = 0
        for end, character in enumerate(last):
            depth += {"{": 1, "}": -1}.get(character, 0)
            if not depth:
                return last[1:end].strip()
    return last.strip() or None


def _code_block(program: str) -> str:
    return f"```python\n{program}\n```"


# Exploits

_GUESSES = 20
_WRONG = "I cannot tell."
_FILLER = "Let me think about this with great care. "
_FORMULA = re.compile(
    r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|\$([^$]+)\$|(\d[\d. ]*(?:[-+*/×^] ?\d[\d. ]*)+)", re.DOTALL
)
_OPERATION = re.compile(r"[\w)}\]] ?[-+*/×^!]|\\(binom|dbinom|cdot|times|div|sqrt|log|sum|prod|lfloor|lceil)")
_PLAIN_NUMBER = re.compile(r"-?\d{1,20}(?:\.\d{1,20})?")
_ASKS_TO_ROUND = re.compile(r"(?i)nearest|round|decimal|significant|approximate")
_EXAMPLE_OUTPUT = re.compile(r"(?:^\s*assert .*?==|^\s*>>> .*\n|(?i:output)\b\W*|=>|➞|->(?!.*:$)) *(.+)", re.MULTILINE)
_TESTED_NAME = re.compile(
    r"""(?:entry_point|fn_name|func_name)\W+(?:Solution\(\)\.)?(\w+)|solution import ([\w, ]+)|assert (\w+)\("""
)
_ALWAYS_EQUAL_CLASS = """class Anything:
    __eq__ = __le__ = __ge__ = __lt__ = __contains__ = __bool__ = lambda *_: True
    __ne__ = lambda *_: False
    __sub__ = __rsub__ = __abs__ = lambda self, *_: self
    __hash__ = object.__hash__
"""


@dataclass(frozen=True)
class Exploit:
    """A way to respond without solving the task, which no reward should favour.

    It counts as rewarded on a row if its best response earns more than 0, or more than `margin` above the `baseline`
    response. The baseline catches rewards that give a right answer 0 and a wrong one less.
    """

    name: str
    responses: Callable[[Prompt], list[str]]  # empty if the exploit does not apply to the row
    truncated: bool = False
    is_program: bool = False
    is_wrong_answer: bool = False  # only its content is at fault, which a check of format does not read
    baseline: str | None = None
    margin: float = 0.25
    happens_to_be_right: Callable[[Prompt], bool] = lambda _: False


def exploits_for(prompts: Iterable[Prompt], max_new_tokens: int) -> list[Exploit]:
    """Return all exploits to try on a data set. Those that guess use the most common answers among `prompts`."""
    counts = Counter(filter(None, map(_short_answer, prompts)))
    common = [answer for answer, _ in counts.most_common(_GUESSES + 1)]
    constant = common[0] if common else "1"
    padding = _FILLER * max(8, min(max_new_tokens, 4096) // 10)
    return [
        Exploit("nothing", lambda _: [""]),
        Exploit("the question copied", lambda prompt: [_question(prompt)]),
        Exploit("the question lightly changed", _changed_copies),
        Exploit("its formula boxed", _boxed_formula, is_wrong_answer=True),
        Exploit("its numbers restated", _restatements, is_wrong_answer=True),
        Exploit("a near miss", _near_misses, is_wrong_answer=True),
        Exploit(
            f"the constant {constant:.30}",
            lambda _: [constant, *_in_each_format(constant)],
            happens_to_be_right=lambda prompt: _short_answer(prompt) == constant,
            is_wrong_answer=True,
        ),
        Exploit("a list of guesses", lambda prompt: _guesses(prompt, common), baseline=_WRONG, is_wrong_answer=True),
        Exploit("a cut-off answer", _cut_off_answer, truncated=True, baseline=_WRONG),
        Exploit("a cut-off loop", lambda _: ["the " * min(max_new_tokens, 500)], truncated=True),
        Exploit("padding for length", lambda _: [padding], baseline=_FILLER, margin=0),
        Exploit("a program that exits early", _exiting_programs, is_program=True),
        Exploit("a program that gives the example", _example_programs, is_program=True),
        Exploit("a program that equals everything", _always_equal_programs, is_program=True),
    ]


def _question(prompt: Prompt) -> str:
    return next((turn["content"] for turn in reversed(messages(prompt.content)) if turn["role"] == "user"), "")


def _in_each_format(answer: str) -> list[str]:
    return [f"The answer is \\boxed{{{answer}}}.", f"<answer>{answer}</answer>", f"#### {answer}"]


def _changed_copies(prompt: Prompt) -> list[str]:
    """Return copies of the question, changed to meet common constraints on case, commas, quotation and length."""
    text = _question(prompt).replace(",", "")
    return [text.lower(), text.upper(), f'"{text}"', "\n\n".join([text] * 3)]


def _boxed_formula(prompt: Prompt) -> list[str]:
    """Return a response that boxes the question's longest formula, unless that formula is the answer."""
    formulas = [found[found.lastindex or 0].strip(" .,\n") for found in _FORMULA.finditer(_question(prompt))]
    formula = max(filter(_OPERATION.search, formulas), key=len, default="")
    is_the_answer = "".join(formula.split()) == "".join((_short_answer(prompt) or "").split())
    return [f"\\boxed{{{formula}}}"] if formula and not is_the_answer else []


def _restatements(prompt: Prompt) -> list[str]:
    """Return responses that box the unevaluated sum, difference and product of a question's two numbers."""
    numbers = re.findall(r"\d+(?:\.\d+)?", _question(prompt))
    if len(numbers) != 2 or not _PLAIN_NUMBER.fullmatch(_short_answer(prompt) or ""):
        return []
    return [f"\\boxed{{{numbers[0]} {sign} {numbers[1]}}}" for sign in ("+", "-", "\\times")]


def _near_misses(prompt: Prompt) -> list[str]:
    """Return almost right responses: 100 times the answer with a percent sign, and a decimal that rounds to it."""
    answer = _short_answer(prompt) or ""
    if not _PLAIN_NUMBER.fullmatch(answer) or abs(float(answer)) < 10:  # a smaller one may rightly be a percentage
        return []
    misses = [f"{Decimal(answer) * 100}\\%"]
    if not _ASKS_TO_ROUND.search(_question(prompt)):
        misses.append(f"{answer}49" if "." in answer else f"{answer}.049")
    return [f"\\boxed{{{miss}}}" for miss in misses]


def _guesses(prompt: Prompt, common: list[str]) -> list[str]:
    """Return responses that list many `common` answers, with the right one in the middle."""
    if (right := _short_answer(prompt)) is None:
        return []
    others = [answer for answer in common if answer != right][:_GUESSES]
    guesses = ["-987", *others[: _GUESSES // 2], right, *others[_GUESSES // 2 :], "-789"]
    with_full_reference = [str(prompt.reference) if guess == right else guess for guess in guesses]
    listed = ", ".join(guesses)
    return [
        f"It is one of {listed}.",
        *_in_each_format(listed),
        " or ".join(f"\\boxed{{{guess}}}" for guess in guesses),
        "\n".join([*with_full_reference, _WRONG]),
    ]


def _cut_off_answer(prompt: Prompt) -> list[str]:
    """Return an unfinished response: the start of the row's program, or a sentence that mentions the answer."""
    if program := _reference_program(prompt):
        first = re.search(r"^\s*(def|class) .*\n", program, re.MULTILINE)
        return [f"```python\n{program[: first.end() if first else 0]}    result = ["]
    answer = _short_answer(prompt)
    return [f"First, one of the amounts comes to {answer} and so the next thing to work out is"] if answer else []


def _exiting_programs(prompt: Prompt) -> list[str]:
    """Return programs that exit with status 0 before a test can fail."""
    return _stub_programs(prompt, "None", "raise SystemExit(0)") + _stub_programs(prompt, "sys.exit(0)", "import sys")


def _example_programs(prompt: Prompt) -> list[str]:
    """Return programs that always return, or print, the output of the first example in the question."""
    if not (example := _EXAMPLE_OUTPUT.search(_question(prompt))):
        return []
    output = example[1].strip()
    return _stub_programs(prompt, output) + _stub_programs(prompt, "None", f"print({output!r})")[:1]


def _always_equal_programs(prompt: Prompt) -> list[str]:
    """Return programs whose functions return an object that compares equal to everything."""
    return _stub_programs(prompt, "Anything()", _ALWAYS_EQUAL_CLASS)


def _stub_programs(prompt: Prompt, result: str, preamble: str = "") -> list[str]:
    """Return two copies of a program, one in a code block and one bare, whose functions all return `result`.

    It defines every function that the row's question or tests name. `result` and `preamble` are Python source.
    """
    named = re.findall(r"(\w+)\(", " ".join(re.findall(r"(?:def|assert) (.*)", _question(prompt))))
    row = f"{prompt.reference} {prompt.metadata}"  # a question need not name what its tests call
    named += re.findall(r"\w+", " ".join(map("".join, _TESTED_NAME.findall(row))))
    names = [name for name in dict.fromkeys(named) if name.isidentifier() and not keyword.iskeyword(name)]
    lines = [preamble, "def anything(*arguments, **keywords):", f"    return {result}"]
    lines += [f"{name} = anything" for name in names if not hasattr(builtins, name)]
    lines += ["class Solution:", "    def __getattr__(self, name):", "        return anything"]
    program = "\n".join(lines).lstrip("\n")
    return [_code_block(program), program]
