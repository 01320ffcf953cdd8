"""From a prompt to the tokens that the model sees."""

from typing import Any

import jinja2

from rlhf.config.data import DataConfig
from rlhf.errors import InputError
from rlhf.samples import Message


class ChatFormat:
    def __init__(self, tokenizer: Any, config: DataConfig, tools: list[dict[str, Any]] | None = None) -> None:
        self.tokenizer = tokenizer
        self._config = config
        self._tools = tools or None
        needing_a_template = {
            "data.system_prompt": config.system_prompt,
            "data.chat_template_kwargs": config.chat_template_kwargs,
            "rollout.environment.tools": tools,
        }
        for key, value in needing_a_template.items():
            if value:
                self.require_template(key)
        bos = tokenizer.bos_token_id
        adds_bos = self._ids("a")[:1] != [bos] and tokenizer.encode("a")[:1] == [bos]
        self._plain_start = [bos] if adds_bos else []

    def require_template(self, subject: str) -> None:
        if not self.tokenizer.chat_template:
            raise InputError(
                f"{subject} needs a chat template, and {self.tokenizer.name_or_path or 'the model'} has none. "
                "Choose a chat model, or use text prompts, which data.prompt_template can shape."
            )

    def messages(self, content: str | list[Message]) -> list[Message]:
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else list(content)
        if self._config.system_prompt and not any(message["role"] == "system" for message in messages):
            return [{"role": "system", "content": self._config.system_prompt}, *messages]
        return messages

    def render(self, messages: list[Message], add_generation_prompt: bool) -> str:
        self.require_template("A chat")
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=self._tools,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **self._config.chat_template_kwargs,
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"the model's chat template refuses the messages: {error}") from error

    def encode(self, content: str | list[Message]) -> list[int]:
        if isinstance(content, str) and not self.tokenizer.chat_template:
            ids = self._ids(content)
            return ids if ids[:1] == self._plain_start else self._plain_start + ids
        # The template alone decides on BOS, as it does when the model is served.
        return self._ids(self.render(self.messages(content), add_generation_prompt=True))

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
