import pytest
import yaml

import rlhf
from rlhf.config import dump_recipe
from rlhf.config.files import shipped_recipes
from tests.support.oracle import PAPERS

OPD = "algorithm.name=opd algorithm.teachers.a=m"

# The last override is the mistake, and the message must name its key and value.
REFUSED = """
algorithm.name=gpro
algorithm.norm_std=global
algorithm.kl_coef=.nan
algorithm.kl_coef=inf
optimizer.lr=fast
train.steps=true
train.steps=1.5
algorithm.name=dr_grpo algorithm.norm_mean=batch
algorithm.name=dr_grpo algorithm.norm_std=group
algorithm.name=dr_grpo algorithm.whiten_advantages=true
algorithm.name=dr_grpo algorithm.reduction=token_mean
algorithm.name=gspo algorithm.reduction=token_mean
algorithm.name=reinforce_plus_plus algorithm.whiten_advantages=false
algorithm.reduction=token_budget
algorithm.norm_std=none algorithm.reduction=token_budget algorithm.whiten_advantages=true
algorithm.name=reinforce_plus_plus_baseline algorithm.reduction=token_budget
algorithm.name=dr_grpo algorithm.token_budget=0
rollout.samples_per_prompt=1
algorithm.name=ppo algorithm.norm_std=group rollout.samples_per_prompt=1
algorithm.name=ppo algorithm.dynamic_sampling=true rollout.samples_per_prompt=1
rollout.prompts_per_step=0
rollout.max_new_tokens=0
rollout.temperature=0
train.updates_per_step=0
train.updates_per_step=9
algorithm.name=rloo train.updates_per_step=2
algorithm.name=rloo rollout.max_staleness=1
algorithm.name=rloo algorithm.sampler_correction=in_ratio
algorithm.force_on_policy_ratio=true train.updates_per_step=2
algorithm.force_on_policy_ratio=true algorithm.sampler_correction=in_ratio
train.passes_per_step=0
algorithm.name=rloo train.passes_per_step=2
algorithm.force_on_policy_ratio=true train.passes_per_step=2
algorithm.kl_target=6.0
algorithm.log_kl=true algorithm.kl_target=6.0
algorithm.kl_coef=0.1 algorithm.kl_target=0
algorithm.kl_coef=0.1 algorithm.kl_horizon=100
algorithm.kl_coef=0.1 algorithm.kl_target=6 algorithm.kl_horizon=0
algorithm.kl_in_reward=true
algorithm.kl_coef=-0.1
algorithm.entropy_coef=-0.1
algorithm.clip_low=1.5
algorithm.clip_high=-0.1
algorithm.dual_clip=1
algorithm.name=sapo algorithm.sapo_tau_neg=0
algorithm.name=m2po algorithm.m2po_budget=0
algorithm.name=ppo algorithm.value_clip=0
algorithm.name=ppo algorithm.gamma=1.1
algorithm.name=ppo algorithm.gae_lambda=-1
algorithm.name=ppo algorithm.critic_warmup_steps=-1
algorithm.advantage_clip_high=1 algorithm.advantage_clip_low=2.0
algorithm.seq_logprob_error_threshold=0.9
algorithm.sampler_clip_low=1.5
algorithm.sampler_clip_high=0.5
algorithm.overlong_buffer=257
algorithm.overlong_penalty=-1
algorithm.dynamic_sampling_max_rounds=0
algorithm.name=opd
OPD algorithm.default_teacher=b
rewards=[]
algorithm.sapo_tau_pos=2.0
algorithm.m2po_budget=0.1
algorithm.value_clip=null
algorithm.critic_lr=0.1
algorithm.teacher_key=topic
algorithm.gamma=0.9
algorithm.name=reinforce_plus_plus algorithm.gae_lambda=0.9
algorithm.name=sapo algorithm.clip_low=0.2
algorithm.name=rloo algorithm.clip_high=0.0
algorithm.name=cispo algorithm.dual_clip=3.0
algorithm.token_budget=100
algorithm.name=ppo algorithm.kl_estimator=k2
OPD algorithm.dynamic_sampling=true
OPD algorithm.overlong_buffer=5
algorithm.reference_model=other
optimizer.name=sgd optimizer.eps=0.1
rollout.engine=replay
rollout.replay_path=saved.jsonl
train.zero_stage=2 train.offload=all
algorithm.overlong_penalty=2.0
algorithm.dynamic_sampling_max_rounds=3
"""
ACCEPTED = """
algorithm.name=dr_grpo algorithm.norm_std=none algorithm.reduction=token_budget algorithm.token_budget=1000
algorithm.name=ppo rollout.samples_per_prompt=1
algorithm.norm_mean=batch algorithm.norm_std=running rollout.samples_per_prompt=1
algorithm.name=ppo algorithm.kl_coef=0.1 algorithm.kl_in_reward=false algorithm.kl_estimator=k2
algorithm.name=dapo algorithm.dynamic_sampling=false algorithm.overlong_buffer=0
train.updates_per_step=3
train.passes_per_step=20
algorithm.kl_coef=0.1 algorithm.kl_target=6 algorithm.kl_horizon=100
rollout.max_staleness=2 algorithm.force_on_policy_ratio=true
rewards=[] OPD
rewards=[] data=null rollout.engine=replay rollout.replay_path=saved.jsonl
"""


def load(line):
    return rlhf.load_recipe({"model": {"name": "m"}, "data": {"train": "t"}}, line.replace("OPD", OPD).split())


def again(recipe, folder):
    (folder / "resolved.yaml").write_text(dump_recipe(recipe))
    return rlhf.load_recipe(folder / "resolved.yaml")


@pytest.mark.parametrize("line", REFUSED.strip().splitlines())
def test_refused_with_the_key_and_value(line):
    with pytest.raises(rlhf.InputError) as refusal:
        load(line)
    assert line.split()[-1] in str(refusal.value)


@pytest.mark.parametrize("line", ACCEPTED.strip().splitlines())
def test_accepted_and_accepted_again_once_resolved(line, tmp_path):
    recipe = load(line)
    assert dump_recipe(again(recipe, tmp_path)) == dump_recipe(recipe)


@pytest.mark.parametrize("name", shipped_recipes())
def test_every_shipped_recipe_passes_twice(name, tmp_path):
    recipe = rlhf.load_recipe(name, ["data.train=prompts.jsonl"] if name == "base" else [])
    assert dump_recipe(again(recipe, tmp_path)) == dump_recipe(recipe)


def test_each_algorithm_has_a_recipe():
    assert [rlhf.load_recipe(f"algorithms/{name}").algorithm.name for name in PAPERS] == list(PAPERS)


def test_defaults_are_derived_after_the_merge():
    resolved = yaml.safe_load(dump_recipe(rlhf.load_recipe("quickstart", ["rollout.max_new_tokens=77"])))["algorithm"]
    assert (resolved["token_budget"], resolved["norm_std"], resolved["force_on_policy_ratio"]) == (77, "none", True)
    assert load("algorithm.name=dapo rollout.max_new_tokens=100").algorithm.overlong_buffer == 20
    assert load("OPD").algorithm.default_teacher == "a"
    assert load("train.passes_per_step=2").algorithm.force_on_policy_ratio is False
