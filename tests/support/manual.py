"""Reads the manual's pages: their code blocks, their inline code, and the commands in both."""

import re
from typing import NamedTuple

from tests.support.runs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"hidden_size": 64, "head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1}  # of its stand-in
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
LANGUAGES = {"bash", "sh", "python", "yaml", "json", "csv", "text", ""}
PROGRAM = re.compile(
    r"(\w+=\S+ )*(rlhf|reward-server|python|pip|make|pytest|deepspeed|docker|sbatch|vllm|hf|curl|git|jq) \S"
)


class Example(NamedTuple):
    kind: str  # "shell" or "python"
    text: str
    inline: bool = False


def page_id(page):
    return str(page.relative_to(ROOT))


def blocks(page, *languages):
    return [text for language, text in BLOCK.findall(page.read_text()) if language in languages]


def spans(text):
    """Return the inline code of Markdown `text`."""
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", BLOCK.sub("", text))]


def file_name(block):
    """Return the name in a block's first line, a comment such as `# rewards.py`, or None."""
    return found[1] if (found := re.match(r"# (\w+\.(py|yaml))\n", block)) else None


def examples(page):
    """Return the page's Python blocks and shell lines in order, followed by its inline commands."""
    found = []
    for language, text in BLOCK.findall(page.read_text()):
        lines = [re.sub(r"(^|\s+)#.*", "", line) for line in re.sub(r" *\\\n *", " ", text).splitlines()]
        if language == "python":
            found.append(Example("python", text))
        elif language in ("bash", "sh"):
            found += [Example("shell", line) for line in lines if line]
        else:
            found += [Example("shell", line[2:]) for line in lines if line.startswith("$ ")]
    found += [Example("shell", span, True) for span in dict.fromkeys(spans(page.read_text())) if PROGRAM.match(span)]
    return found
