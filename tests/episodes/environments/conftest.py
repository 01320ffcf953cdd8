"""A tiny model that reads bytes through Qwen's template, and episodes whose turns are scripted."""

import asyncio
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rlhf.episodes.rollouts import EpisodeRunner
from rlhf.methods.rl.source import tasks_of
from rlhf.models.pretrained import open_pretrained
from rlhf.samplers.interface import Completion
from rlhf.types import Prompt
from tests.support.models import write_model
from tests.support.samples import recipe

PIECES = ["<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("qwen"), words=PIECES, max_position_embeddings=4096)
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(PIECES)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(PIECES[:2])
    template = (Path(find_spec("trl").origin).with_name("chat_templates") / "qwen2_5.jinja").read_text()
    ends = {"eos_token": PIECES[1], "pad_token": PIECES[1]}
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **ends).save_pretrained(folder)
    return str(folder)


class Table:
    """Every episode says the same turns, all at once."""

    def __init__(self, model, environment, ranks=1, template=None, **sections):
        self.recipe = recipe(rollout={"engine": "local", "environment": environment}, **sections)
        policy = open_pretrained(model, "m")
        policy.tokenizer.chat_template = template or policy.tokenizer.chat_template
        self.runner = EpisodeRunner(self.recipe, policy, ranks)
        self.think_seconds = 0

    def episodes(self, *turns, content="Play.", groups=(0,), members=1, reference=None, **columns):
        self._turns = turns
        token_ids = np.int32(self.runner.chat.encode(content))
        prompt = Prompt(content=content, token_ids=token_ids, reference=reference, metadata=columns)
        tasks = [task for group in groups for task in tasks_of(group, prompt, members, 1.0, 2000)]
        return self.runner.play(self, tasks, lambda _: None)()

    def play(self, episodes):
        async def together():
            return await asyncio.gather(*(episode(self._sampler()) for episode in episodes))

        return lambda: asyncio.run(together())

    def _sampler(self):
        turns = iter(self._turns)

        async def sample(request):
            await asyncio.sleep(self.think_seconds)
            tokens = np.int32(self.runner.chat.ids(next(turns, "Done.") + PIECES[1]))
            return Completion(tokens=tokens, logprobs=np.zeros(len(tokens), np.float32), finish_reason="stop")

        return SimpleNamespace(sample=sample)


@pytest.fixture
def table(qwen, request):
    def make(environment, **settings):
        made = Table(qwen, environment, **settings)
        request.addfinalizer(made.runner.close)
        return made

    return make
