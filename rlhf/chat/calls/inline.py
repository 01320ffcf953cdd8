"""Turns in which calls and thoughts stand within the text."""

import re
from collections.abc import Callable

from reward_server.protocol import END_THINKING, THINKING
from rlhf.chat.calls.cursor import Cursor
from rlhf.chat.calls.reading import Call, Reading, Tools

Block = Callable[[Cursor, Tools], list[Call]]


class Inline:
    def __init__(self, blocks: dict[str, Block], aside: dict[str, str] | None = None) -> None:
        """`blocks` maps a pattern for a form's markup to what reads on from there. It matches closing tags too, so
        that a stray one is an error. `aside` maps the opening of a thought that leaves the content to its end."""
        self._blocks = {f"block{index}": block for index, block in enumerate(blocks.values())}
        self._thoughts = {THINKING: END_THINKING} | (aside or {})
        self._ends = re.compile("|".join(map(re.escape, self._thoughts.values())))
        marks = dict(zip(self._blocks, blocks, strict=True))
        marks |= {"opening": "|".join(map(re.escape, self._thoughts)), "end": self._ends.pattern}
        self._marks = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in marks.items()), re.DOTALL)

    def __call__(self, text: str, tools: Tools) -> Reading:
        said: list[str] = []
        thoughts: list[str] = []
        calls: list[Call] = []
        kept = at = 0  # the text from `kept` to `at` is content
        may_be_thinking = True  # the prompt can open a thought, which shows only when it ends
        while mark := self._marks.search(text, at):
            if block := self._blocks.get(mark.lastgroup or ""):
                try:
                    calls += block(cursor := Cursor(text, mark.start()), tools)
                except ValueError:
                    if not (may_be_thinking and (ending := self._ends.search(text, mark.start()))):
                        raise
                    mark = ending
                else:
                    said.append(text[kept : mark.start()])
                    kept = at = cursor.at
                    continue
            if mark[0] in self._thoughts:
                closing, start, first = self._thoughts[mark[0]], mark.start(), mark.end()
                last = found if (found := text.find(closing, first)) >= 0 else len(text)
            elif may_be_thinking:
                closing, start, first, last = mark[0], 0, 0, mark.start()
                said, calls, kept = [], [], 0
            else:
                at = mark.end()
                continue
            at, may_be_thinking = last + len(closing), False
            if closing != END_THINKING:
                said.append(text[kept:start])
                thoughts.append(text[first:last].strip())
                kept = at
        content = "".join(said) + text[kept:]
        return Reading(content.rstrip() if calls else content, "\n".join(filter(None, thoughts)), calls)
