"""One source of prompts."""

import math
from collections.abc import Sequence
from dataclasses import replace

from rlhf.chat.outline import Outline, outline_of, require_whole, stand_ins
from rlhf.chat.template import PROBE_TOOL, ChatFormat, Tools
from rlhf.config.data import DataConfig, SourceConfig
from rlhf.data.layout import Layout
from rlhf.data.sources import read_source
from rlhf.data.store import RowStore
from rlhf.types import Prompt


class Table(RowStore):
    def __init__(self, source: SourceConfig, config: DataConfig, splits: Sequence[str], require_reference: bool):
        self._layout = layout = Layout(source, config, require_reference)
        super().__init__(source, read_source(source, splits, layout.prompt_columns), layout, layout.template_text or "")
        self.first_chat, layout.unused.finished_answers = layout.first_chat, layout.endings.finished
        self._whole: set[Outline] = set()  # the shapes of chat of which the template leaves nothing out

    def report_unused(self, chat_format: ChatFormat | None) -> None:
        """Log what the rows hold and the model does not see. A generator's columns are not the user's."""
        if chat_format and chat_format.tools and self._layout.has_tools:  # the recipe's take their place
            self._layout.unused.columns["tools"] = None
        if not self.source.is_generated:
            self._layout.unused.report(self.source.path, chat_format, self.origin, is_rl=True)

    def prompt(self, index: int, chat_format: ChatFormat | None, limit: float = math.inf) -> Prompt:
        """Has no tokens without a `chat_format`, and not all of them if they are far over `limit`."""
        with self.naming(index):
            prompt = self._layout.prompt(self.row(index), self.origin(index))
            if not chat_format:
                return prompt
            own, tools = self._checked_format(prompt, chat_format)
            return replace(prompt, tokens=own.encode(prompt.content, limit, tools), tools=tools)

    def text(self, index: int, chat_format: ChatFormat) -> str:
        prompt = self.prompt(index, None)
        with self.naming(index):
            own, tools = self._checked_format(prompt, chat_format)
            return own.text(prompt.content, tools)

    def _checked_format(self, prompt: Prompt, chat_format: ChatFormat) -> tuple[ChatFormat, Tools]:
        """Return the row's format and tools. Raises TemplateFailure if the model would not see all of the prompt."""
        own = chat_format.for_prompt(prompt)
        tools = None if chat_format.tools else prompt.tools  # those that the recipe runs take the place of the row's
        messages = own.messages(prompt.content)
        chat_format.require_shown(messages, tools)
        if messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        if len(messages) > 1 and own.tokenizer.chat_template and (outline := outline_of(messages)) not in self._whole:
            text = own.render_chat(stand_ins(outline), True, [PROBE_TOOL] if tools else None)
            require_whole(outline, text, text, is_turn=False)
            self._whole.add(outline)
        return own, tools
