"""Suggests what an unknown recipe key may have meant: a typo, or another trainer's name for one of our keys.

The matching is strict, because a wrong guess costs the user more than none.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import islice
from typing import Any

MAX_GUESSES = 2
MAX_INNER_KEYS = 8
_ENTRIES = ("rewards.", "data.train.", "data.eval.")  # their keys describe one reward or one source


def hint(location: Sequence[int | str], value: Any, keys: Sequence[str]) -> str:
    """Return advice to append to "… is not a recipe key.": the key that was likely meant, or the section's keys.

    It starts with a space. `location` and `value` are the unknown key's, and `keys` are the valid dotted keys.
    """
    if known := foreign_key_hint(location, value, keys):
        return known
    section, name = _split(location, keys)
    name = name.rpartition(".")[2]
    siblings = [key for key in keys if key.rpartition(".")[0] == section]
    others = [key for key in _plausible_keys(section, keys) if not key.startswith(_ENTRIES)]
    for candidates, matches in ((siblings, _is_same), (others, _is_same), (siblings, _is_typo), (others, _is_typo)):
        guesses = [key for key in candidates if matches(name, _leaf(key))]
        if 0 < len(guesses) <= MAX_GUESSES:
            return f" Did you mean {' or '.join(guesses)}?"
    return f" The keys here are {', '.join(map(_leaf, siblings))}."


def foreign_key_hint(location: Sequence[int | str], value: Any, keys: Sequence[str]) -> str:
    """Return advice if an unknown key, or one under it, is a setting of TRL, OpenRLHF or verl, and otherwise "".

    The advice starts with a space, and names our key for that setting or says why there is none.
    """
    section, name = _split(location, keys)
    typed, keys = f"{section}.{name}".lstrip("."), _plausible_keys(section, keys)
    inner = ((path, _translate(path, section, keys)) for path in _paths_under(typed, value))
    found = [f" For {path}: {text[0].lower()}{text[1:]}" for path, text in islice(inner, 1000) if text]
    own = _translate(typed, section, keys)
    return "".join(found[:MAX_INNER_KEYS]) or (f" {own}" if own else "")


def _translate(typed: str, section: str, keys: Sequence[str]) -> str:
    """Return a sentence that gives our key for another trainer's, or the reason that we have none, or no text."""
    parts = typed.lower().replace("-", "_").split(".")
    for ending in (".".join(parts[start:]) for start in range(len(parts))):
        if meant := [key for key, names in NAMES.items() if key in keys and ending in names.split()]:
            # Under `eval`, a name for rollout.max_new_tokens means eval.max_new_tokens.
            here = [eval_key for key in meant if section == "eval" and (eval_key := f"eval.{_leaf(key)}") in keys]
            return f"Did you mean {' or '.join(here or meant)}?"
        for reason, names in REASONS.items():
            if ending in names.split() and not _is_nested(section):
                return reason
    return ""


def _paths_under(path: str, value: Any, depth: int = 6) -> Iterator[str]:
    """Yield the dotted key of each scalar under `path`, down to `depth` levels."""
    for name, inner in value.items() if isinstance(value, Mapping) and depth else ():
        if isinstance(inner, Mapping):
            yield from _paths_under(f"{path}.{name}", inner, depth - 1)
        else:
            yield f"{path}.{name}"


def _split(location: Sequence[int | str], keys: Sequence[str]) -> tuple[str, str]:
    """Split a validation error's path into its dotted section and its last name.

    The section keeps only parts that lead to one of the recipe's `keys`, so no list index or held-out set's name.
    """
    section = ""
    for part in location[:-1]:
        inner = f"{section}.{part}".lstrip(".")
        section = inner if any(key.startswith(f"{inner}.") for key in keys) else section
    return section, str(location[-1])


def _is_nested(section: str) -> bool:
    """Return whether `section` lies inside another section, or is an entry of `rewards`."""
    return "." in section or f"{section}." in _ENTRIES


def _plausible_keys(section: str, keys: Sequence[str]) -> Sequence[str]:
    """Return the keys to suggest for a typo in `section`: all, or if it is nested, those of its top-level section."""
    top = section.partition(".")[0]
    return [key for key in keys if key.startswith(f"{top}.")] if _is_nested(section) else keys


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def _words(name: str) -> list[str]:
    return re.split(r"[-_ ]+", name.lower().strip("-_ "))


def _is_same(typed: str, name: str) -> bool:
    """Return whether two names differ only in case and separators."""
    return "".join(_words(typed)) == "".join(_words(name))


def _is_typo(typed: str, name: str) -> bool:
    """Return whether `typed` has the words of `name`, reordered or misspelt.

    It compares word by word, because min_new_tokens is not a typo for max_new_tokens.
    """
    first, second = _words(typed), _words(name)
    return len(first) == len(second) and (sorted(first) == sorted(second) or all(map(_is_close, first, second)))


def _is_close(typed: str, word: str) -> bool:
    """Return whether two words differ only by swapped letters, an abbreviation or a small misspelling."""
    short, long = sorted((typed, word), key=len)
    swapped, shortened = sorted(typed) == sorted(word), len(short) >= 4 and long.startswith(short)
    return swapped or shortened or (len(long) <= 2 * len(short) and SequenceMatcher(None, typed, word).ratio() >= 0.8)


# The names that TRL, OpenRLHF and verl have for each of our keys: the ends of their dotted keys, in lower case.
# A name under several keys suggests those of them that the recipe's method has.
NAMES = {
    "output_dir": "save_path ckpt_path default_local_dir save_dir",
    "trackers": "report_to logger use_wandb use_tensorboard wandb tensorboard",
    "model.name": "model_name model_name_or_path pretrain model.path model_path lora_adapter_path",
    "model.dtype": "bf16 torch_dtype param_dtype mixed_precision precision",
    "model.lora": "peft_config use_peft use_lora",
    "model.lora.rank": "lora_r lora_rank lora.r lora.rank peft_config.r",
    "model.lora.alpha": "lora_alpha lora.alpha",
    "model.lora.target_modules": "lora_target_modules",
    "data.train": "train_dataset train_files dataset dataset_name prompt_data prompt_dataset data.path",
    "data.eval": "eval_dataset val_files eval.dataset data.val data.validation",
    "data.prompt_key": "input_key",
    "data.answer_key": "label_key output_key ground_truth",
    "data.prompt_template": "input_template",
    "data.chat_template": "chat_template_path custom_chat_template",
    "data.max_prompt_tokens": "max_prompt_length prompt_max_len data.max_tokens data.max_length",
    "data.max_tokens": "max_length max_len max_seq_length data.max_length",
    "data.shuffle": "shuffle_dataset",
    "data.train.limit": "max_samples train_max_samples",
    "data.eval.limit": "val_max_samples",
    "rewards": "reward_funcs reward_fn custom_reward_function custom_reward_function.path",
    "rewards.weight": "reward_weights",
    "rewards.url": "remote_rm_url remote_url",
    "algorithm.name": "adv_estimator advantage_estimator estimator loss_type loss_mode importance_sampling_level "
    "policy_loss_type",
    "algorithm.loss": "loss_type",
    "algorithm.reduction": "loss_agg_mode loss_type",
    "algorithm.norm_std": "scale_rewards no_std_norm no_advantage_std_norm norm_adv_by_std_in_grpo",
    "algorithm.whiten_advantages": "normalize_advantages advantage_normalization",
    "algorithm.clip_low": "epsilon epsilon_low cliprange clip_range clip_ratio clip_ratio_low eps_clip "
    "eps_clip_low_high",
    "algorithm.clip_high": "epsilon epsilon_high cliprange clip_range clip_ratio clip_ratio_high eps_clip "
    "eps_clip_high eps_clip_low_high",
    "algorithm.dual_clip": "clip_ratio_c delta",
    "algorithm.sapo_tau_pos": "sapo_temperature_pos tau_pos",
    "algorithm.sapo_tau_neg": "sapo_temperature_neg tau_neg",
    "algorithm.kl_coef": "beta init_kl_coef kl_loss_coef kl.init_coef kl_ctrl.kl_coef",
    "algorithm.beta": "beta",
    "algorithm.kl_target": "target_kl adap_kl_ctrl kl.target",
    "algorithm.kl_horizon": "horizon",
    "algorithm.kl_estimator": "kl_loss_type kl_penalty kl.estimator use_bias_correction_kl",
    "algorithm.kl_in_reward": "use_kl_in_reward use_kl_loss kl.use_loss",
    "algorithm.reference_model": "ref_model ref_model_name_or_path ref_pretrain",
    "algorithm.entropy_coef": "entropy_coeff entropy_loss_coef ent_coef",
    "algorithm.router_balance_coef": "router_aux_loss_coef aux_loss_coef",
    "algorithm.sampler_correction": "vllm_importance_sampling_correction vllm_importance_sampling_mode "
    "enable_vllm_is_correction rollout_is",
    "algorithm.sampler_clip_low": "vllm_importance_sampling_clip_min",
    "algorithm.sampler_clip_high": "vllm_importance_sampling_clip_max vllm_importance_sampling_cap tis_imp_ratio_cap "
    "rollout_is_threshold vllm_is_truncated_threshold",
    "algorithm.overlong_filtering": "mask_truncated_completions",
    "algorithm.overlong_buffer": "overlong_buffer_len",
    "algorithm.overlong_penalty": "overlong_penalty_factor",
    "algorithm.dynamic_sampling": "dynamic_filtering filter_groups filter_groups.enable",
    "algorithm.dynamic_sampling_max_rounds": "max_num_gen_batches",
    "algorithm.gae_lambda": "lam lambd lambda",
    "algorithm.value_clip": "cliprange_value",
    "algorithm.critic_warmup_steps": "critic_warmup freezing_actor_steps",
    "algorithm.critic_model": "critic_pretrain value_model critic.model.path critic.model_name_or_path",
    "algorithm.critic_lr": "critic_learning_rate critic.lr critic.optim.lr critic.adam.lr",
    "algorithm.train_on": "assistant_only_loss completion_only_loss",
    "algorithm.center_coef": "center_rewards_coefficient",
    "rollout.engine": "use_vllm rollout.name",
    "rollout.urls": "vllm_server_base_url vllm_server_host vllm_server_port",
    "rollout.prompts_per_step": "generation_batch_size rollout_batch_size train_batch_size batch_size",
    "rollout.samples_per_prompt": "num_generations n_samples_per_prompt num_return_sequences group_size n",
    "rollout.max_new_tokens": "max_completion_length max_response_length response_length generate_max_len max_tokens",
    "rollout.stop": "stop_strings stop_sequences",
    "rollout.vllm.servers": "vllm_num_engines num_engines",
    "rollout.vllm.tensor_parallel": "vllm_tensor_parallel_size tensor_parallel_size tensor_model_parallel_size",
    "rollout.vllm.args": "vllm_gpu_memory_utilization gpu_memory_utilization enforce_eager max_model_len "
    "vllm_max_model_length",
    "rollout.vllm.start_timeout": "vllm_server_timeout",
    "rollout.environment.max_turns": "max_assistant_turns max_tool_calling_iterations",
    "optimizer.name": "optim",
    "optimizer.lr": "learning_rate actor_learning_rate optim.lr adam.lr",
    "optimizer.betas": "adam_beta1 adam_beta2 adam_betas beta1 beta2 optimizer.beta",
    "optimizer.eps": "adam_epsilon optimizer.epsilon",
    "optimizer.weight_decay": "l2",
    "optimizer.max_grad_norm": "max_norm grad_clip clip_grad gradient_clipping",
    "optimizer.schedule": "lr_scheduler_type lr_scheduler scheduler warmup_style",
    "optimizer.warmup_steps": "lr_warmup_steps num_warmup_steps warmup warmup_ratio lr_warmup_ratio "
    "lr_warmup_steps_ratio",
    "train.steps": "max_steps num_steps total_steps total_training_steps",
    "train.epochs": "num_train_epochs total_epochs num_episodes num_epochs max_epochs algorithm.epochs",
    "train.passes_per_step": "ppo_epochs num_ppo_epochs num_iterations num_epochs max_epochs algorithm.epochs",
    "train.updates_per_step": "steps_per_generation num_mini_batches ppo_mini_batch_size mini_batch_size",
    "train.batch_size": "train_batch_size per_device_train_batch_size batch_size",
    "train.micro_batch_tokens": "per_device_train_batch_size micro_batch_size micro_train_batch_size "
    "max_tokens_per_gpu train_max_tokens_per_gpu ppo_max_token_len_per_gpu ppo_micro_batch_size_per_gpu",
    "train.sequence_parallel": "ulysses_sequence_parallel_size sequence_parallel_size ring_attn_size",
    "train.activation_checkpointing": "gradient_checkpointing enable_gradient_checkpointing",
    "train.compile": "torch_compile use_torch_compile",
    "train.deterministic": "full_determinism deterministic_mode",
    "train.offload": "adam_offload optimizer_offload param_offload",
    "train.checkpoint_every": "save_steps save_freq save_every save_interval",
    "train.keep_checkpoints": "save_total_limit max_ckpt_num max_actor_ckpt_to_keep",
    "train.keep_best": "load_best_model_at_end",
    "eval.every": "eval_steps test_freq eval_every eval_interval eval.steps",
    "eval.samples_per_prompt": "num_generations_eval eval_n_samples_per_prompt val_kwargs.n",
    "eval.temperature": "eval_temperature val_kwargs.temperature",
    "eval.top_p": "val_kwargs.top_p",
    "eval.top_k": "val_kwargs.top_k",
    "eval.metric": "metric_for_best_model",
}

# Their settings for which we have no key, under the reason that the hint gives.
REASONS = {
    "Training samples from the whole distribution, as cutting it would bias the ratio. Only evaluation has "
    "eval.top_p and eval.top_k.": "top_p top_k min_p",
    "Gradients are added up over as many micro-batches as an update needs, and train.micro_batch_tokens sets "
    "their size.": "gradient_accumulation_steps",
    "Sequences are always packed.": "packing packing_samples padding_free use_remove_padding",
    "The same command resumes the run in output_dir.": "resume resume_from_checkpoint resume_mode load_checkpoint",
    "SFT trains on a column of plain text if it is named `text`.": "dataset_text_field",
    "Every step is logged.": "logging_steps",
}
