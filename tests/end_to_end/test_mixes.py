"""Whole runs on a mix of sources that each have their own length, system prompt, template switches and tools."""

import shutil
import time
from statistics import fmean

import pytest
from transformers import AutoConfig, AutoTokenizer

import rlhf
from rlhf.cli import main
from rlhf.memory.job import Job
from rlhf.models.shape import ModelShape
from rlhf.runs.inputs import input_fingerprints
from rlhf.runs.resume import changed_settings
from tests.support.mixes import mix_settings
from tests.support.models import TEMPLATE, weights_of
from tests.support.offline import offline_settings
from tests.support.runs import logs_without_timings, read_rows, train_on_ranks, write_recipe, write_rows

SWITCHED = "{{ mode }} " + TEMPLATE
# By source: how its prompts begin, and its most tokens.
EXPECTED = {
    "w20": ("w32 <unk> w30 <end> <user>", 3),
    "w21": ("w32 w40 <unk> w31 <end> <user>", 9),
    "w22": ("w33 <user>", 6),
}


@pytest.fixture(scope="module")
def model(tiny):
    return tiny(template=SWITCHED)


@pytest.fixture(scope="module")
def whole(model, tmp_path_factory):
    """The settings of a finished run, and a copy of its folder as a kill after step 3 would leave it."""
    folder = tmp_path_factory.mktemp("mix")
    settings = mix_settings(model, folder, train={"steps": 5, "checkpoint_every": 2})

    def copy(event):
        if (event.kind, event.step) == ("step", 3):
            deadline = time.monotonic() + 60
            while not (folder / "run/checkpoints/step-000002").exists() and time.monotonic() < deadline:
                time.sleep(0.01)  # it is written beside training
            shutil.copytree(folder / "run", folder / "killed")

    rlhf.train(settings, callbacks=[copy])
    return settings, folder


def assert_each_source_has_its_settings(model, run):
    tokenizer, lengths = AutoTokenizer.from_pretrained(model), {word: set() for word in EXPECTED}
    for row in read_rows(run / "rollouts.jsonl"):
        word = row["prompt"].split()[0]
        assert tokenizer.decode(row["prompt_tokens"]) == f"{EXPECTED[word][0]} {row['prompt']} <end> <assistant>"
        assert ("messages" in row) == (word == "w21")
        assert (word, row["step"]) not in (("w22", 1), ("w20", 4), ("w20", 5))
        lengths[word].add(len(row["response_tokens"]))
    assert {word: max(seen) for word, seen in lengths.items()} == {word: most for word, (_, most) in EXPECTED.items()}
    held_out = read_rows(run / "eval_samples.jsonl")
    for name, most in (("plain", 4), ("tooled", 9)):
        assert max(len(row["response"].split()) for row in held_out if row["set"] == name) == most


@pytest.mark.integration
def test_only_the_code_prompts_show_the_tool_and_each_source_has_its_length(model, whole):
    assert_each_source_has_its_settings(model, whole[1] / "run")


@pytest.mark.integration
def test_each_sources_metrics_are_those_of_its_rollouts(whole):
    metrics, rollouts = logs_without_timings(whole[1] / "run")
    for row in metrics:
        for name, word in {"math": "w20", "code": "w21", "chat": "w22"}.items():
            own = [one for one in rollouts if one["step"] == row["step"] and one["prompt"].startswith(word)]
            logged = {key.split("/", 2)[2]: value for key, value in row.items() if key.startswith(f"source/{name}/")}
            assert bool(logged) == bool(own)
            if own:
                groups = [{one["reward"] for one in own[at : at + 4]} for at in range(0, len(own), 4)]
                expected = {
                    "reward/mean": fmean(one["reward"] for one in own),
                    "accuracy": fmean(one["correct"] for one in own),
                    "response_len/mean": fmean(len(one["response_tokens"]) for one in own),
                    "truncated_fraction": fmean(one["finish_reason"] == "length" for one in own),
                    "flat_group_fraction": fmean(len(rewards) == 1 for rewards in groups),
                    "samples": len(own),
                    "share": len(own) / 16,
                }
                assert {key: logged[key] for key in expected} == pytest.approx(expected)


@pytest.mark.integration
def test_a_killed_run_resumes_bit_for_bit(whole, tmp_path):
    settings, folder = whole
    run = rlhf.train(settings | {"output_dir": str(shutil.copytree(folder / "killed", tmp_path / "run"))})
    assert weights_of(run / "model").equal(weights_of(folder / "run" / "model"))
    assert logs_without_timings(run) == logs_without_timings(folder / "run")


@pytest.mark.integration
def test_weights_lengths_and_environments_may_change_at_a_resume_and_prompts_may_not(whole, tmp_path):
    settings, folder = whole
    settings = settings | {"output_dir": str(shutil.copytree(folder / "killed", tmp_path / "run"))}
    for fixed in ("data.train.1.system_prompt=w5", "data.train.0.chat_template_kwargs.more=1"):
        with pytest.raises(rlhf.InputError, match=r"other settings:\n  data.train.\d.(system_prompt|chat_template)"):
            rlhf.train(rlhf.load_recipe(settings, [fixed]))
    changes = ["0.weight=1", "1.weight=0", "2.weight=0", "0.max_new_tokens=2", "1.environment.max_turns=3"]
    run = rlhf.train(rlhf.load_recipe(settings, [f"data.train.{change}" for change in changes]))
    recorded = {(row["step"], row["key"]) for row in read_rows(run / "changes.jsonl")}
    assert recorded == {(3, f"data.train.{change.partition('=')[0]}") for change in changes}
    rows = read_rows(run / "rollouts.jsonl")[::4]
    assert all(row["prompt"].startswith("w20") and len(row["response_tokens"]) <= 2 for row in rows[8:])
    math = [row["prompt"] for row in rows if row["prompt"].startswith("w20")]
    assert len(set(math[:7])) == len(set(math[7:14])) == 7  # no row repeats within its source's epoch


@pytest.mark.integration
def test_a_source_opts_out_of_the_recipes_environment_and_evaluation_opens_only_its_own(model, tmp_path, capsys):
    settings = mix_settings(model, tmp_path, rollout={"environment": {"tools": ["tests.support.mixes:w40"]}})
    recipe = write_recipe(tmp_path / "recipe.yaml", settings)
    assert main(["check", recipe, "data.train.0.environment=none", "--show", "1"]) == 0
    shown = [line for line in capsys.readouterr().out.splitlines() if "⟦" in line]
    assert ["w40" in line for line in shown] == [False, True, True]
    missing = rlhf.load_recipe(settings, ["data.train.1.environment.tools=[missing.py:tool]"])
    assert set(rlhf.evaluate(missing)) == {"plain", "tooled"}
    with pytest.raises(rlhf.InputError, match=r"^data\.train\.1\.environment\.tools"):
        rlhf.train(missing)
    with pytest.raises(rlhf.InputError, match=r"data\.eval\.plain\.max_new_tokens=1024 leaves no room"):
        rlhf.evaluate(rlhf.load_recipe(settings, ["data.eval.plain.max_new_tokens=1024"]))


@pytest.mark.integration
def test_a_prompt_is_measured_with_its_own_sources_tools_and_response_limit(model, tmp_path, capsys):
    recipe = write_recipe(tmp_path / "recipe.yaml", mix_settings(model, tmp_path))
    # The prompts have 9, 10 and 6 tokens, and the model's context 1,024.
    limits = "data.max_prompt_tokens=9", "data.train.2.max_new_tokens=1019"
    assert main(["check", recipe, *limits, "--show", "1"]) == 0
    headings = [line for line in capsys.readouterr().out.splitlines() if line.startswith("--- ")]
    assert ["too long" in line for line in headings] == [False, True, True]
    with pytest.raises(rlhf.InputError, match=r"chat.jsonl: every prompt is over .* lower data.train.2.max_new_tokens"):
        rlhf.train(rlhf.load_recipe(recipe, limits[1:]))


@pytest.mark.integration
def test_a_policy_samples_with_the_settings_of_its_only_source(model, tmp_path):
    settings = mix_settings(model, tmp_path)
    settings["data"]["train"] = settings["data"]["train"][1]
    with rlhf.Policy(settings) as policy:
        [group] = policy.sample(["w21"], n=8)
        assert policy.tokenizer.decode(group[0].sequences[0].prompt_tokens).startswith(EXPECTED["w21"][0])
    assert max(len(episode.sequences[0].response_tokens) for episode in group) == 9


@pytest.mark.integration
def test_sft_renders_each_source_with_its_own_settings(model, tmp_path, capsys):
    messages = [{"role": "user", "content": "w5"}, {"role": "assistant", "content": "w6"}]
    path = write_rows(tmp_path / "a.jsonl", [{"messages": messages}])
    own = {"path": path, "system_prompt": "", "chat_template_kwargs": {"mode": "w33"}}
    data = {"train": [path, own], "system_prompt": "w30", "chat_template_kwargs": {"mode": "w32"}}
    recipe = write_recipe(
        tmp_path / "r.yaml", {"model": {"name": str(model)}, "algorithm": {"name": "sft"}, "data": data}
    )
    assert main(["check", recipe, "--show", "1"]) == 0
    shown = [line.partition(" <user>")[0] for line in capsys.readouterr().out.splitlines() if "⟦" in line]
    assert shown == ["w32 <unk> w30 <end>", "w33"]


def test_memory_and_code_fingerprints_count_a_sources_own_settings(model, tmp_path):
    overrides = ["data.train.1.environment.max_reply_tokens=50", "data.eval.plain.max_new_tokens=70"]
    overrides += ["data.eval.tooled.environment.max_turns=1"]
    recipe = rlhf.load_recipe(mix_settings(model, tmp_path), overrides)
    job = Job(recipe, ModelShape.of(AutoConfig.from_pretrained(model)), 1, 1, 2**33, "cuda")
    assert (job.longest_trained, job.longest_generated) == (9 + 50, 70)
    assert {"data.train.1.environment.tools.0", "data.eval.tooled.environment.tools.0"} <= set(
        input_fingerprints(recipe)
    )


@pytest.mark.parametrize(
    ("before", "now"), [({}, {"a": 1}), ({"a": 1}, {}), ({"a": {"b": 1}}, {"a": {"b": 1, "c": 2}})]
)
def test_a_key_that_is_added_to_or_removed_from_a_free_form_mapping_is_a_change(before, now):
    def recipe(options):
        keys = {"data": {"chat_template_kwargs": options}, "rewards": [{"verifier": "a=b:c", "options": options}]}
        loaded = rlhf.load_recipe({"model": {"name": "m"}, **keys})
        loaded.algorithm.options = options
        return loaded

    keys = [key.removesuffix(".a") for key in changed_settings(recipe(before).model_dump(mode="json"), recipe(now))]
    assert sorted(keys) == ["algorithm.options", "data.chat_template_kwargs", "rewards"]


@pytest.mark.slow
def test_two_ranks_play_each_source_in_its_own_environment(model, tmp_path):
    train_on_ranks(2, [mix_settings(model, tmp_path, train={"steps": 5})], tmp_path)
    assert_each_source_has_its_settings(model, tmp_path / "run")


@pytest.mark.integration
def test_dpo_keeps_the_reference_of_one_file_apart_under_each_system_prompt(tiny, tmp_path):
    settings = offline_settings(tiny(), tmp_path, "sigmoid", optimizer={"lr": 0.0})
    path = settings["data"]["train"]
    settings["data"]["train"] = [path, {"path": path, "system_prompt": "w30 w31"}]
    margins = [row["margin"] for row in read_rows(rlhf.train(settings) / "metrics.jsonl")]
    assert margins == pytest.approx([0] * 4, abs=1e-5)  # the policy is still the reference
