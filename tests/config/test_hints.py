import pytest

import rlhf
from rlhf.config.hints import NAMES, REASONS, hint
from rlhf.config.recipe import OfflineRecipe
from rlhf.config.validation import recipe_keys

KEYS = [key for key, _ in recipe_keys()]
MEANT = """
algorithm.ppo_epochs train.passes_per_step
train.num_iterations train.passes_per_step
train.num_train_epochs train.epochs
algorithm.epochs train.epochs or train.passes_per_step
learning_rate optimizer.lr
optimizer.learning-rate optimizer.lr
rollout.num_generations rollout.samples_per_prompt
eval.num_generations eval.samples_per_prompt
rollout.n rollout.samples_per_prompt
beta algorithm.kl_coef
algorithm.beta algorithm.kl_coef
optimizer.beta optimizer.betas
algorithm.epsilon algorithm.clip_low or algorithm.clip_high
optimizer.epsilon optimizer.eps
algorithm.target_kl algorithm.kl_target
train.vllm_importance_sampling_clip_max algorithm.sampler_clip_high
algorithm.delta algorithm.dual_clip
train.save_steps train.checkpoint_every
train.batch_size rollout.prompts_per_step
rollout.max_tokens rollout.max_new_tokens
data.max_tokens data.max_prompt_tokens
model.path model.name
model.lora.r model.lora.rank
actor_rollout_ref.actor.optim.lr optimizer.lr
critic.optim.lr algorithm.critic_lr
trainer.save_freq train.checkpoint_every
actor_rollout_ref.model.lora_adapter_path model.name
data.val_max_samples data.eval.limit
ckpt_path output_dir
policy_loss_type algorithm.name
train_max_tokens_per_gpu train.micro_batch_tokens
vllm_is_truncated_threshold algorithm.sampler_clip_high
algorithm.kl_ctrl.target_kl algorithm.kl_target
algo.kl.init_coef algorithm.kl_coef
train.stop rollout.stop
train.seed seed
train.temperature rollout.temperature or eval.temperature
train.setps train.steps
rollout.temp rollout.temperature
rollout.maxNewTokens rollout.max_new_tokens
rollout.sample_per_promt rollout.samples_per_prompt
algorithm.kl_coefficient algorithm.kl_coef
train.warmup_step optimizer.warmup_steps
data.eval.held.pth data.eval.path
"""


def refusal(*overrides):
    with pytest.raises(rlhf.InputError) as error:
        rlhf.load_recipe({"model": {"name": "m"}, "data": {"train": "t"}}, overrides)
    return str(error.value)


@pytest.mark.parametrize(("typed", "meant"), [line.split(" ", 1) for line in MEANT.strip().splitlines()])
def test_the_key_that_was_meant(typed, meant):
    assert f"id you mean {meant}?" in refusal(f"{typed}=2")


@pytest.mark.parametrize(
    "typed",
    ["rollout.min_new_tokens", "rollout.repetition_penalty", "algorithm.vf_coef", "algorithm.sapo_tau", "train.shop",
     "optimizer.momentum", "train.name", "train.weight", "model.lora.dropout", "rollout.vllm.beta", "x"],
)  # fmt: skip
def test_a_key_that_is_close_to_none_gets_the_list_and_no_guess(typed):
    message = refusal(f"{typed}=2")
    assert "The keys here are" in message and "you mean" not in message


def test_a_rewards_option_is_not_taken_for_the_samplers():
    for name in ("max_tokens", "temperature", "top_p"):
        assert "The keys here are verifier" in refusal(f"rewards=[{{verifier: judge, {name}: 1}}]")


def test_a_setting_that_has_no_key_gets_the_reason():
    assert "whole distribution" in refusal("rollout.top_p=0.9")
    assert "train.micro_batch_tokens" in refusal("train.gradient_accumulation_steps=4")
    assert "named `text`" in refusal("algorithm.name=sft", "data.dataset_text_field=body")


def test_only_the_methods_own_keys_are_suggested():
    assert "Did you mean algorithm.beta?" in refusal("algorithm.name=dpo", "beta=0.2")
    assert "Did you mean train.epochs?" in refusal("algorithm.name=sft", "train.max_epochs=2")
    assert "you mean" not in refusal("algorithm.name=sft", "train.ppo_epochs=2")


def test_each_key_of_another_trainers_section_is_translated():
    message = refusal("trainer={save_freq: 5, nnodes: 1, test_freq: 2}")
    assert "For trainer.save_freq: did you mean train.checkpoint_every? For trainer.test_freq: did" in message


def test_the_table_names_real_keys_and_no_name_is_both_a_key_and_a_reason():
    assert set(NAMES) <= {*KEYS, *dict(recipe_keys(OfflineRecipe))}
    assert not set(" ".join(NAMES.values()).split()) & set(" ".join(REASONS.values()).split())


def test_a_doubled_letter_in_any_key_finds_that_key():
    for key in KEYS:
        *section, name = key.split(".")
        assert key in hint([*section, name[0] + name], 1, KEYS).strip("?").split(), key
