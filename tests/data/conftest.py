import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from rlhf.chat.template import ChatFormat
from rlhf.config.data import DataConfig
from rlhf.data import PromptStream
from tests.support.mixes import same_format
from tests.support.prompts import next_prompts

TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for message in messages %}{{ message.role }}{{ '!' if 'name' in message }}:{{ message.content }}|{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ opening | default('') }}{% endif %}"
)


@pytest.fixture(scope="session")
def make_tokenizer():
    """One token a byte; BOS is 0 and EOS is 1."""

    def make(template=TEMPLATE, wrap="<s> $A"):
        pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        core.post_processor = processors.TemplateProcessing(single=wrap, special_tokens=[("<s>", 0), ("</s>", 1)])
        return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)

    return make


@pytest.fixture(scope="session")
def tokenizer(make_tokenizer):
    return make_tokenizer()


@pytest.fixture(scope="session")
def stream(tokenizer):
    def make(train, seed=0, room=None, require_reference=True, **settings):
        config = DataConfig(train=train if isinstance(train, list | dict) else str(train), **settings)
        return PromptStream(config, same_format(ChatFormat(tokenizer, config), room), seed, require_reference)

    return make


@pytest.fixture(scope="session")
def epoch(stream):
    """Every prompt of a source, in order."""

    def read(train, **settings):
        prompts = stream(train, shuffle=False, **settings)
        return next_prompts(prompts, sum(map(len, prompts._tables)))

    return read


@pytest.fixture
def write(tmp_path):
    """Saves text or bytes as they are, and rows as JSONL."""

    def save(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return save
