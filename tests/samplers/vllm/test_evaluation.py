"""`rlhf eval` on real servers: as they are, with new weights, and through their chat route."""

import re
import shutil

import httpx
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlhf
from rlhf.runtime.errors import InputError
from tests.support.engines import generate, warped
from tests.support.models import WORDS, write_model
from tests.support.runs import merge, write_rows
from tests.support.vllm_servers import PlainWeights, ask, forget_weights, recipe_for, request, vllm_engine

pytestmark = pytest.mark.vllm
PROMPTS = ["1 2 3", "9", "40 41 7 7"]
READING = {"/v1/models", "/weight_info", "/health", "/v1/completions"}


@pytest.fixture
def responses(model, tmp_path):
    """Evaluates, and gives the greedy and the sampled responses, with the figures of the first."""

    def evaluate(name=model, **sections):
        rounds = []

        def record(completions, **_):
            rounds.append([completion.split() for completion in completions])
            return [1.0] * len(completions)

        settings = {
            "output_dir": str(tmp_path / "run"),
            "model": {"name": str(name), "dtype": "float32"},
            "data": {"eval": write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt} for prompt in PROMPTS])},
            "rollout": {"max_new_tokens": 12},
            "eval": {"samples_per_prompt": 2},
        }
        greedy = rlhf.evaluate(rlhf.load_recipe(merge(settings, sections)), [record])["eval"]["greedy"]
        return *rounds, (greedy["response_len"], greedy["truncated_fraction"])

    return evaluate


@pytest.fixture
def served(model, plain):
    forget_weights(plain, model)
    return plain


@pytest.fixture
def other(model, tmp_path):
    """A folder with the tokenizer of `model`, and other weights."""
    folder = shutil.copytree(model, tmp_path / "other")
    PlainWeights(recipe_for(model, tmp_path)).save(folder)
    return folder


def on(*urls):
    return {"engine": "vllm", "urls": list(urls)}


def test_servers_keep_their_weights_unless_asked(served, other, proxy, responses, capsys):
    watched, theirs, others = proxy(served), responses()[0], responses(other)[0]
    assert theirs != others
    tokenizer_only = shutil.copytree(other, other.with_name("bare"), ignore=shutil.ignore_patterns("*.safetensors"))
    assert responses(tokenizer_only, rollout=on(watched.url) | {"temperature": 0.5})[0] == theirs
    assert {path for path, _ in watched.seen} <= READING
    assert ask(f"{served}/weight_info").json()["weight_version"] == "default"
    assert "Scoring the weights that the servers hold" in capsys.readouterr().out

    assert responses(other, rollout=on(served), eval={"load_weights": True})[0] == others
    assert "servers hold" not in capsys.readouterr().out
    assert responses(rollout=on(served))[0] == others
    assert "with weights that were sent to it" in capsys.readouterr().out


def test_an_adapter_is_scored_only_if_it_is_named(model, adapting, responses, tmp_path, capsys):
    forget_weights(adapting, model)
    tuned, folder = AutoModelForCausalLM.from_pretrained(model), tmp_path / "adapter"
    get_peft_model(tuned, LoraConfig(r=4, lora_alpha=32, init_lora_weights=False)).save_pretrained(folder)
    base, adapted = responses()[0], responses(folder)[0]
    with httpx.Client(base_url=adapting, trust_env=False, timeout=60) as client:
        client.post("/v1/load_lora_adapter", json={"lora_name": "mine", "lora_path": str(folder)}).raise_for_status()
        try:
            assert responses(rollout=on(adapting))[0] == base != adapted
            assert re.search("adapters are not scored: .*mine", capsys.readouterr().out)
            assert responses(folder, rollout=on(adapting))[0] == adapted
        finally:
            client.post("/v1/unload_lora_adapter", json={"lora_name": "mine"})


def test_a_server_needs_no_routes_for_weights_to_be_scored(served, proxy, responses):
    public = proxy(served)
    public.fault = lambda path, body: None if path.startswith(("/v1/", "/health")) else 404
    assert responses(rollout=on(public.url))[0] == responses()[0]


def test_weights_that_change_in_mid_evaluation_leave_no_figures(served, proxy, responses):
    def relabel(path, body):
        if body and body.get("temperature"):
            httpx.post(f"{served}/update_weight_version", json={"new_version": "later"}, trust_env=False)

    watched = proxy(served)
    watched.fault = relabel
    with pytest.raises(rlhf.RunError, match="changed during the evaluation, from 'default' to 'later'"):
        responses(rollout=on(watched.url))


def test_a_server_of_another_tokenizer_is_refused(served, responses, tmp_path):
    foreign = write_model(tmp_path / "foreign", words=[*WORDS, "quick", "fox"])
    with pytest.raises(InputError, match="another tokenizer"):
        responses(foreign, rollout=on(served))


def test_prompts_that_fill_a_servers_context_count_as_wrong(model, served, tmp_path):
    """The server holds 512 tokens: one prompt leaves room for a single token, and one for none."""
    settings = {
        "output_dir": str(tmp_path),
        "model": {"name": str(model), "dtype": "float32"},
        "data": {"max_prompt_tokens": 900},
        "rollout": on(served) | {"max_new_tokens": 12},
        "eval": {"samples_per_prompt": 0},
    }

    def right(completions, **_):
        return [1.0] * len(completions)

    rows = [{"prompt": prompt} for prompt in (*PROMPTS, " ".join("3" * 511), " ".join("3" * 600))]
    greedy = rlhf.evaluate(settings, [right], eval_data=rows)["eval"]["greedy"]
    assert [greedy[key] for key in ("accuracy", "reward", "failed", "outages")] == [3 / 5, 3 / 5, 2, 0]


def test_a_server_without_room_for_a_response_is_refused(served, responses):
    with pytest.raises(InputError, match=r"max-model-len, 512.*eval.max_new_tokens=600"):
        responses(rollout=on(served), eval={"max_new_tokens": 600})


def test_top_k_and_top_p_keep_the_tokens_that_transformers_does(model, plain, tmp_path):
    recipe, prompt = recipe_for(model, tmp_path, [plain]), [5, 9, 30]
    weights, cuts = PlainWeights(recipe), [(4, 1.0), (None, 0.3), (8, 0.6)]
    fields = {"tokens": prompt, "max_tokens": 1, "temperature": 1.5}
    requests = [request(seed=150 * at, top_k=k, top_p=p, **fields) for at, (k, p) in enumerate(cuts)]
    with vllm_engine(recipe, weights) as engine:
        engine.load(0)
        drawn = [int(one.tokens[0]) for one in generate(engine, *requests, count=150)]  # their seeds run on unbroken
    logits = weights.model(torch.tensor([prompt])).logits[:, -1].detach()
    for at, cut in enumerate(cuts):
        kept = warped(logits, 1.5, *cut)[0].isfinite().nonzero().flatten().tolist()
        assert set(drawn[150 * at : 150 * (at + 1)]) == set(kept)


@pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 1e-4}])
def test_a_cut_to_one_token_gives_the_greedy_responses_everywhere(served, responses, cut):
    name = ask(f"{served}/v1/models").json()["data"][0]["id"]
    local, on_vllm = responses(eval=cut), responses(eval=cut, rollout=on(served))
    for greedy, sampled, _ in (local, on_vllm, responses(name, eval=cut | {"endpoint": f"{served}/v1"})):
        assert sampled[::2] == sampled[1::2] == greedy


def test_the_chat_route_gives_the_local_engines_responses(model, served, responses):
    name, endpoint = ask(f"{served}/v1/models").json()["data"][0]["id"], {"endpoint": f"{served}/v1"}
    local, _, figures = responses()
    greedy, sampled, their_figures = responses(name, eval=endpoint | {"samples_per_prompt": 8})
    assert (greedy, their_figures) == (local, figures)

    # The model's generation_config.json has top_k=3, which the server applies to a request that is silent on it.
    tokenizer = AutoTokenizer.from_pretrained(model)
    logits = AutoModelForCausalLM.from_pretrained(model)(torch.tensor([tokenizer.encode("user 9 </s> assistant")]))
    likeliest = tokenizer.convert_ids_to_tokens(logits.logits[0, -1].topk(3).indices.tolist())
    assert len({words[0] for words in sampled[8:16] if words} - set(likeliest)) > 1

    stop = {"stop": [max(local, key=len)[0]]}
    stopped, _, figures = responses(rollout=stop)
    assert responses(name, eval=endpoint, rollout=stop)[::2] == (stopped, figures) and stopped != local
    with pytest.raises(InputError, match=f"does not list model.name=other, only {name}"):
        responses("other", eval=endpoint)
