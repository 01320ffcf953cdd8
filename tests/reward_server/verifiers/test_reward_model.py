"""Tiny classifiers of real architectures, against the same model called on each text alone."""

import asyncio

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from reward_server.errors import SetupError
from reward_server.protocol import Item
from reward_server.verifiers.reward_model import RewardModel

pytestmark = pytest.mark.integration

WORDS = ["<unk>", "<pad>", "<end>", "user", "assistant", *"abcdef"]
TEMPLATE = (
    "{% for m in messages %}{{ raise_exception('no tools') if m.role == 'tool' }}"
    "{{ m.role }} {{ m.content }} <end> {% endfor %}"
)
SIZE = {"vocab_size": len(WORDS), "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZE |= {"num_attention_heads": 2, "pad_token_id": 1, "initializer_range": 0.5}
RESPONSES = ["a", "b c d e f a", "c c", "f e d"]


def save(folder, kind, config, template=TEMPLATE):
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    torch.manual_seed(0)
    (model := kind(config).eval()).save_pretrained(folder)
    return lambda text: model(torch.tensor([[WORDS.index(word) for word in text.split()]])).logits[0].detach()


def llama(folder, kind=transformers.LlamaForSequenceClassification):
    return save(folder, kind, transformers.LlamaConfig(**SIZE, num_labels=1))


def score_requests(requests, **options):
    """Sends the requests at once. Returns their results, and the size of each batch that the model ran."""

    async def run():
        scorer, batches = RewardModel(device="cpu", **options), []
        await scorer.start()
        scorer._classifier.register_forward_hook(lambda _, __, output: batches.append(len(output.logits)))
        results = await asyncio.gather(*map(scorer.score, requests))
        await scorer.close()
        return [result for request in results for result in request], batches

    return asyncio.run(run())


def test_served_rewards_are_the_model_s_own(serve, tmp_path):
    alone = llama(tmp_path)
    with serve("reward_model", options=[f"reward_model.model={tmp_path}", "reward_model.device=cpu"]) as server:
        items = [{"prompt": "a b", "response": response} for response in RESPONSES]
        tool = {"prompt": [{"role": "tool", "content": "a"}], "response": "a"}
        *verdicts, refused = server.verdicts("reward_model", *items, tool)
    expected = [alone(f"user a b <end> assistant {response} <end>").item() for response in RESPONSES]
    assert [reward for reward, _ in verdicts] == pytest.approx(expected, abs=1e-5)
    assert refused == (None, "invalid_reference")


def test_requests_share_batches_within_the_token_budget(tmp_path):
    llama(tmp_path)
    requests = [[Item(response=response)] for response in RESPONSES]
    assert score_requests(requests, model=str(tmp_path))[1] == [4]
    assert score_requests(requests, model=str(tmp_path), batch_tokens=10)[1] == [1, 2, 1]


def test_an_overlong_text_is_not_cut(tmp_path):
    llama(tmp_path)
    items = [Item(prompt="a " * 99, response="b c"), Item(prompt="a", response="b " * 99)]
    results, batches = score_requests([items], model=str(tmp_path), max_length=8)
    assert [(one.status, one.caused_by_response) for one in results] == [("invalid_reference", False), ("error", True)]
    assert not batches


def test_an_encoder_of_two_classes_needs_a_label(tmp_path):
    config = transformers.BertConfig(**SIZE, id2label={0: "bad", 1: "good"}, label2id={"bad": 0, "good": 1})
    alone = save(tmp_path, transformers.BertForSequenceClassification, config, template=None)
    with pytest.raises(SetupError, match="bad, good"):
        score_requests([], model=str(tmp_path))
    results, _ = score_requests([[Item(response=text) for text in RESPONSES]], model=str(tmp_path), label="good")
    expected = [alone(text).softmax(-1)[1].item() for text in RESPONSES]
    assert [result.reward for result in results] == pytest.approx(expected, abs=1e-5)


def test_a_model_without_a_trained_head_is_refused(tmp_path):
    llama(tmp_path, transformers.LlamaForCausalLM)
    with pytest.raises(SetupError, match=r"score\.weight"):
        score_requests([], model=str(tmp_path))
