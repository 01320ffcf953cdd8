"""The conversation that a judge or a reward model is shown."""

from reward_server.protocol import END_THINKING, THINKING, Item
from reward_server.verifiers.text import messages

Chat = list[dict[str, str]]


def turns_before(item: Item) -> Chat:
    """Return the prompt's messages, without a final assistant prefill that the response repeats as its start."""
    chat = messages(item.prompt)
    if chat and chat[-1]["role"] == "assistant":
        prefill = chat[-1]["content"]
        if item.response.startswith((prefill, THINKING + prefill)):
            return chat[:-1]
    return chat


def without_reasoning(response: str) -> str:
    """Return what all the turns of a response say outside their thinking blocks. An unclosed block runs to the end."""
    *closed, last = response.split(END_THINKING)
    # A block with no opening tag began in the prompt.
    said = [piece.partition(THINKING)[0] for piece in closed if THINKING in piece]
    text = "".join([*said, last.partition(THINKING)[0]])
    return text.lstrip() if closed else text


def with_system_as_user(chat: Chat) -> Chat:
    """Move a leading system message into the first user message, for a chat template that has no system role."""
    system, first, *rest = chat
    if first["role"] != "user":
        return [system | {"role": "user"}, first, *rest]
    return [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
