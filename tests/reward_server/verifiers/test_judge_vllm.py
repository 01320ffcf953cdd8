"""The judge against a real vLLM server, which serves a tiny model that has been taught to grade four responses."""

import time

import pytest

from reward_server.protocol import Item
from reward_server.verifiers.judge import _grading_messages, read_rubric

CRITERIA = [{"criterion": "Rhymes.", "points": 3}, {"criterion": "Scans.", "points": 1}]
# The rubric, the response and the reply. A judge that samples would give `good` a 5 a third of the time.
LESSONS = [
    ("Be kind.", "good", "<think> hm </think> Score: 9 </s>"),
    ("Be kind.", "good", "<think> hm </think> Score: 9 </s>"),
    ("Be kind.", "good", "<think> hm </think> Score: 5 </s>"),
    ("Be kind.", "bad", "Score: 2 </s>"),
    (CRITERIA, "verse", "1:yes\n 2:no </s>"),
    ("Be kind.", "endless", "on " * 12),
]


def write_judge(folder):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    from tests.support.vllm_servers import TEMPLATE, write_model

    words = ["<unk>", "</s>", "user", "assistant"]
    words += sorted({word for _, said, reply in LESSONS for word in (said, *reply.split(" ")) if word} - set(words))
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="<unk>", eos_token="</s>", chat_template=TEMPLATE
    )
    examples = []
    for rubric, response, reply in LESSONS:
        chat = _grading_messages(read_rubric(rubric, 10).instructions, Item(response=response), response)
        prompt = tokenizer.encode(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
        answer = [words.index(word) for word in reply.split(" ") if word]
        examples.append((torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])))
    model = AutoModelForCausalLM.from_pretrained(write_model(folder, vocab_size=len(words)))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(80):
        optimizer.zero_grad()
        sum(model(tokens, labels=labels).loss for tokens, labels in examples).backward()
        optimizer.step()
    model.generation_config.update(top_k=None, repetition_penalty=None)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.vllm
def test_vllm_judges_greedily_within_its_context(serve, refusal, tmp_path):
    from rlhf.runtime.network import free_ports
    from rlhf.samplers.vllm.launch import ServerProcess, still_starting
    from rlhf.samplers.vllm.serve_command import find_program, serve_environment
    from tests.support.vllm_servers import PROGRAM

    program = str(find_program(PROGRAM))
    command = [program, "serve", str(write_judge(tmp_path / "model")), "--served-model-name=tiny", "--dtype=float32"]
    command += ["--enforce-eager", "--max-model-len=680", "--kv-cache-memory-bytes=50000000"]
    environment = serve_environment(program, [], shared=False) | {"OMP_NUM_THREADS": "1"}
    vllm = ServerProcess(command, environment, tmp_path / "log", free_ports(1)[0])
    try:
        began = time.monotonic()
        while still_starting([vllm], began, 600):
            time.sleep(0.25)
        url = f"judge.url={vllm.url}/v1"
        flags = ["--verifiers=judge", f"--option={url}", "--option=judge.model=typo"]
        assert "has no model 'typo', only tiny" in refusal(*flags)
        with serve("judge", options=[url, "judge.model=tiny", "judge.rubric=Be kind.", "judge.timeout=120"]) as judge:
            assert judge.verdicts("judge", *[{"response": "good"}] * 20) == [(0.9, "ok")] * 20
            verse = {"response": "verse", "metadata": {"rubrics": CRITERIA}}
            assert judge.verdicts("judge", {"response": "bad"}, verse) == [(0.2, "ok"), (0.75, "ok")]
            endless, overlong = judge.score("judge", {"response": "endless"}, {"response": "good " * 700})
            assert endless["detail"].startswith("the judge was cut off")
            assert overlong["detail"].startswith("the judge answered 400")
            assert judge.verdicts("judge", {"response": "good"}) == [(0.9, "ok")]
    finally:
        vllm.stop()
