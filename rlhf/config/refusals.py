"""Rules against combinations of keys that cannot work. Each yields a message, with a fix, for every violation."""

from collections.abc import Iterator

import yaml

from reward_server.registry import known_verifiers
from reward_server.secrets import masked
from rlhf.config.algorithm import METHODS, OfflineAlgorithmConfig
from rlhf.config.recipe import AnyRecipe, OfflineRecipe, Recipe, VllmConfig, split_credentials
from rlhf.config.rewards import by_name

# Flags of `vllm serve` that a run sets itself, and whose values it relies on.
_FIXED_FLAGS = ("--host", "--port", "--uds", "--model", "--tensor-parallel-size", "-tp", "--weight-transfer-config")


def rl_refusals(recipe: Recipe) -> list[str]:
    """Return a message for each rule that an RL recipe breaks. Its derived defaults must be filled in."""
    rules = (
        _locked_keys_keep_their_values,
        _token_budget_needs_unscaled_advantages,
        _groups_and_batches_are_large_enough,
        _on_policy_settings_stay_on_policy,
        _bounds_are_in_order,
        _adaptive_kl_needs_a_coefficient,
        _teachers_are_named,
        _process_credit_fits_the_estimator,
        _options_are_the_plugins_own,
        _rl_keys_have_an_effect,
        _samples_and_rewards_have_a_source,
        _every_step_has_a_source,
        _optimizer_and_zero_settings_agree,
        _vllm_servers_can_start,
    )
    return [message for rule in rules for message in rule(recipe)]


def offline_refusals(recipe: OfflineRecipe) -> list[str]:
    """Return a message for each rule that a recipe for SFT, a reward model or DPO breaks."""
    rules = _offline_keys_have_an_effect, _every_step_has_a_source, _optimizer_and_zero_settings_agree
    return [message for rule in rules for message in rule(recipe)]


def _shown(recipe: AnyRecipe, key: str) -> str:
    """Return `key=value` for a key of the form `section.name`, as an override would write it."""
    section, name = key.split(".")
    value = recipe.model_dump(mode="json", include={section: {name}})[section][name]
    return f"{key}={yaml.safe_dump([value], default_flow_style=True, width=2**20).strip()[1:-1]}"


def _locked_keys_keep_their_values(recipe: Recipe) -> Iterator[str]:
    algorithm = recipe.algorithm
    for key in algorithm.spec.locked:
        fixed = getattr(algorithm.spec, key)
        if getattr(algorithm, key) != fixed:
            yield (
                f"{_shown(recipe, f'algorithm.{key}')}: {_shown(recipe, 'algorithm.name')} fixes it at "
                f"{str(fixed).lower()}. Remove the key, or start from an algorithm that leaves it free, such as grpo."
            )


def _token_budget_needs_unscaled_advantages(recipe: Recipe) -> Iterator[str]:
    algorithm = recipe.algorithm
    for key, off in (("norm_std", "none"), ("whiten_advantages", False)):
        if (
            algorithm.reduction == "token_budget"
            and getattr(algorithm, key) != off
            and key not in algorithm.spec.locked
        ):
            yield (
                f"algorithm.reduction=token_budget with {_shown(recipe, f'algorithm.{key}')} is half of Dr. GRPO. "
                f"Set algorithm.{key}={str(off).lower()}, or use algorithm.name=dr_grpo."
            )


def _groups_and_batches_are_large_enough(recipe: Recipe) -> Iterator[str]:
    algorithm = recipe.algorithm
    compared_by = [key for key in ("norm_mean", "norm_std") if getattr(algorithm, key) == "group"]
    compared_by += ["dynamic_sampling"] if algorithm.dynamic_sampling else []
    if recipe.rollout.samples_per_prompt < 2 and compared_by:
        yield (
            f"rollout.samples_per_prompt=1: {_shown(recipe, 'algorithm.name')} compares the samples of a group "
            f"({_shown(recipe, f'algorithm.{compared_by[0]}')}), so it needs at least 2."
        )
    if recipe.train.updates_per_step > recipe.rollout.prompts_per_step:
        yield (
            f"{_shown(recipe, 'train.updates_per_step')} is above {_shown(recipe, 'rollout.prompts_per_step')}, "
            "and each update needs a whole group. Lower the first or raise the second."
        )


def _on_policy_settings_stay_on_policy(recipe: Recipe) -> Iterator[str]:
    algorithm = recipe.algorithm
    for key, off_policy, fix, moves_ratio in (
        ("train.updates_per_step", recipe.train.updates_per_step > 1, "1", True),
        ("train.passes_per_step", recipe.train.passes_per_step > 1, "1", True),
        ("algorithm.sampler_correction", algorithm.sampler_correction == "in_ratio", "tis", True),
        ("rollout.max_staleness", recipe.rollout.max_staleness > 0, "0", False),
    ):
        if off_policy and algorithm.spec.on_policy_only:
            yield (
                f"{_shown(recipe, key)}: {_shown(recipe, 'algorithm.name')} has no importance ratio, so it must stay "
                f"on policy. Set {key}={fix}, or use an algorithm with a ratio, such as grpo."
            )
        elif off_policy and moves_ratio and algorithm.force_on_policy_ratio:
            yield (
                f"algorithm.force_on_policy_ratio=true with {_shown(recipe, key)} would hide a ratio that is not 1. "
                f"Set algorithm.force_on_policy_ratio=null, or {key}={fix}."
            )


def _bounds_are_in_order(recipe: Recipe) -> Iterator[str]:
    algorithm = recipe.algorithm
    low, high = algorithm.advantage_clip_low, algorithm.advantage_clip_high
    if low is not None and high is not None and low > high:
        yield (
            f"{_shown(recipe, 'algorithm.advantage_clip_low')} is above "
            f"{_shown(recipe, 'algorithm.advantage_clip_high')}. Both are signed values: for ±2, write -2 and 2."
        )
    key, shortest = min(map(recipe.response_limit, recipe.training_keys), key=lambda limit: limit[1])
    if (algorithm.overlong_buffer or 0) > shortest:
        yield (
            f"{_shown(recipe, 'algorithm.overlong_buffer')} is above {key}={shortest}. "
            "The buffer is the last part of that budget, so lower it."
        )


def _adaptive_kl_needs_a_coefficient(recipe: Recipe) -> Iterator[str]:
    if recipe.algorithm.kl_target and not recipe.algorithm.kl_coef:
        yield (
            f"{_shown(recipe, 'algorithm.kl_target')} has no effect with algorithm.kl_coef=0, as it only scales that "
            "coefficient. Give algorithm.kl_coef a first value, such as 0.05."
        )


def _teachers_are_named(recipe: Recipe) -> Iterator[str]:
    algorithm = recipe.algorithm
    if algorithm.spec.needs_teacher and not algorithm.teachers:
        yield f"{_shown(recipe, 'algorithm.name')} needs a teacher. Set algorithm.teachers={{alias: model}}."
    if algorithm.teachers and algorithm.default_teacher not in (None, *algorithm.teachers):
        yield (
            f"{_shown(recipe, 'algorithm.default_teacher')} is not among algorithm.teachers. "
            f"Choose from {', '.join(algorithm.teachers)}."
        )


def _process_credit_fits_the_estimator(recipe: Recipe) -> Iterator[str]:
    algorithm, estimator = recipe.algorithm, recipe.algorithm.spec.estimator
    if algorithm.credit != "process":
        return
    if estimator == "leave_one_out":
        yield (
            f"algorithm.credit=process: {_shown(recipe, 'algorithm.name')} compares the rewards of whole samples. "
            "Use grpo or dr_grpo, or remove the key."
        )
    for key in ("norm_mean", "norm_std") if estimator in ("returns", "gae") else ():
        if getattr(algorithm, key) != "none":
            yield (
                f"algorithm.credit=process with {_shown(recipe, f'algorithm.{key}')}: the {estimator} estimator takes "
                f"each reward as it is. Set algorithm.{key}=none."
            )


def _options_are_the_plugins_own(recipe: Recipe) -> Iterator[str]:
    known = recipe.algorithm.spec.options
    for name in recipe.algorithm.options if known else ():
        if name not in known:
            yield (
                f"algorithm.options.{name} is not an option of {_shown(recipe, 'algorithm.name')}. "
                f"Choose from {', '.join(known)}."
            )


def unread_keys(recipe: Recipe) -> dict[str, str]:
    """Return the keys of `algorithm` that have no effect in this recipe, each with the setting that is the cause."""
    algorithm, spec = recipe.algorithm, recipe.algorithm.spec
    name, reference = _shown(recipe, "algorithm.name"), "algorithm.kl_coef=0 and algorithm.log_kl=false"
    own_objective, is_bounded = callable(spec.objective), algorithm.sampler_correction in ("tis", "icepop")
    uses = (
        ("sapo_tau_pos sapo_tau_neg", spec.objective == "sapo" or own_objective, name),
        ("m2po_budget", spec.objective == "m2po", name),
        ("clip_low clip_high", spec.reads_clip_range, name),
        ("dual_clip", spec.objective == "clip" or own_objective, name),
        ("gae_lambda value_clip critic_warmup_steps critic_model critic_lr", spec.needs_critic, name),
        ("gamma", spec.reads_token_rewards or spec.needs_critic, name),
        ("teachers teacher_key default_teacher", spec.needs_teacher, name),
        ("kl_in_reward", spec.allows_reward_kl, name),
        ("options", spec.has_functions, name),
        ("credit overlong_buffer dynamic_sampling", spec.reads_rewards, name),
        ("overlong_penalty", algorithm.overlong_buffer != 0, f"{name} and algorithm.overlong_buffer=0"),
        ("dynamic_sampling_max_rounds", algorithm.dynamic_sampling, f"{name} and algorithm.dynamic_sampling=false"),
        ("token_budget", algorithm.reduction == "token_budget", _shown(recipe, "algorithm.reduction")),
        ("kl_estimator", not algorithm.kl_in_reward, "algorithm.kl_in_reward=true"),
        ("kl_horizon", algorithm.kl_target, "algorithm.kl_target=null"),
        ("reference_model kl_estimator", algorithm.needs_reference, reference),
        ("sampler_clip_low sampler_clip_high", is_bounded, _shown(recipe, "algorithm.sampler_correction")),
    )
    # In reverse, so that a key with two causes gets the first.
    return {f"algorithm.{key}": because for keys, used, because in reversed(uses) if not used for key in keys.split()}


def _rl_keys_have_an_effect(recipe: Recipe) -> Iterator[str]:
    for key, because in unread_keys(recipe).items():
        name = key.removeprefix("algorithm.")
        value = getattr(recipe.algorithm, name)
        switched_off = name in ("kl_in_reward", "overlong_buffer", "dynamic_sampling", "teachers") and not value
        if not recipe.algorithm.has_default(name) and not switched_off:
            yield f"{_shown(recipe, key)} has no effect with {because}. Remove the key."
    if "wandb" in recipe.log.responses_to and "wandb" not in recipe.trackers:
        yield f"{_shown(recipe, 'log.responses_to')} has no effect unless trackers has wandb. Add it there."


def _samples_and_rewards_have_a_source(recipe: Recipe) -> Iterator[str]:
    rollout = recipe.rollout
    if rollout.engine == "replay":
        if rollout.replay_path is None:
            yield "rollout.engine=replay needs rollout.replay_path, a saved rollouts.jsonl."
        return
    if rollout.replay_path is not None:
        yield f"{_shown(recipe, 'rollout.replay_path')} needs rollout.engine=replay. Set that, or remove the key."
    if rollout.urls and rollout.engine == "local":
        yield f"{_shown(recipe, 'rollout.urls')} is read only by rollout.engine=vllm. Set that, or rollout.urls=[]."
    if not recipe.rewards and not recipe.algorithm.spec.needs_teacher:
        name, keys = _shown(recipe, "algorithm.name"), [*recipe.training_keys, *recipe.data.eval_keys]
        unrewarded = [key for key in keys if not recipe.environment_gives_rewards(key)]
        if unrewarded == keys:
            yield f"rewards=[] leaves {name} nothing to learn from. Add a verifier or a function."
        elif named := ", ".join(filter(None, unrewarded)):
            yield f"rewards=[] leaves nothing to score {named}. Add a reward, or an environment that gives one."
    names = list(by_name(recipe.rewards))
    for index, entry in enumerate(recipe.rewards):
        if entry.kind is not None and not entry.url and ":" not in entry.kind and entry.kind not in known_verifiers():
            yield (
                f"rewards.{index}.verifier={entry.verifier} is unknown. Choose from {', '.join(known_verifiers())}, "
                f"write name=file.py:function, or give the rewards.{index}.url of a service that has it."
            )
        if entry.fallback_for is not None and entry.fallback_for not in names[:index]:
            yield f"rewards.{index}.fallback_for={entry.fallback_for} should name an earlier reward: {names[:index]}."
    for key, environment in recipe.environments.items():
        if len(environment.kinds) != 1:
            yield f"{key} needs one of tools, factory, agent and openenv, and only one."


def _every_step_has_a_source(recipe: AnyRecipe) -> Iterator[str]:
    sources = recipe.data.train
    # Weights are linear between the steps that schedules name, so their sum is least at one of those.
    steps = {max(step, 1) for source in sources if isinstance(source.weight, dict) for step in source.weight}
    for step in sorted({1, *steps}) if sources else ():
        if not any(source.weight_at(step) for source in sources):
            yield f"data.train: every source's weight is 0 at step {step}, which leaves no rows to draw. Raise one."
            return


def _optimizer_and_zero_settings_agree(recipe: AnyRecipe) -> Iterator[str]:
    if not all(0 <= beta < 1 for beta in recipe.optimizer.betas):
        yield f"{_shown(recipe, 'optimizer.betas')}: each must be at least 0 and below 1."
    for key in ("betas", "eps") if recipe.optimizer.name == "sgd" else ():
        if not recipe.optimizer.has_default(key):
            yield f"{_shown(recipe, f'optimizer.{key}')} has no effect with optimizer.name=sgd. Remove the key."
    least_stage = {"none": 0, "optimizer": 1, "all": 3}[recipe.train.offload]
    if recipe.train.zero_stage_on(1) < least_stage:
        yield f"{_shown(recipe, 'train.offload')} with {_shown(recipe, 'train.zero_stage')}: use stage {least_stage}."


def _vllm_servers_can_start(recipe: Recipe) -> Iterator[str]:
    rollout, config = recipe.rollout, recipe.rollout.vllm
    if rollout.engine not in ("auto", "vllm"):
        return
    for key in VllmConfig.model_fields if rollout.urls else ():
        if key != "timeout" and not config.has_default(key):
            yield f"rollout.vllm.{key} has no effect with rollout.urls, whose servers already run. Remove one of them."
    if config.gpus:
        servers = config.servers or len(config.gpus) // config.tensor_parallel
        if len(set(config.gpus)) < len(config.gpus):
            yield f"rollout.vllm.gpus={config.gpus} names a GPU twice."
        elif servers * config.tensor_parallel != len(config.gpus):
            yield (
                f"rollout.vllm.gpus={config.gpus} must name rollout.vllm.servers × rollout.vllm.tensor_parallel GPUs, "
                f"which is {max(servers, 1)} × {config.tensor_parallel}."
            )
    others = split_credentials(config.args)[1]
    if masked(others) != others:
        yield (
            f"rollout.vllm.args holds a secret, which the server's arguments and its log would show: {masked(others)}. "
            "Give it to vLLM in an environment variable."
        )
    for argument in config.args:
        if (flag := argument.partition("=")[0].replace("_", "-")) in _FIXED_FLAGS:
            yield f"rollout.vllm.args: the run sets {flag} itself. Remove it, or give your own rollout.urls."
        elif flag in ("--grpc", "--grpc-port"):
            yield f"rollout.vllm.args: {flag} would open a port that the run's key does not guard. Remove it."


def _offline_keys_have_an_effect(recipe: OfflineRecipe) -> Iterator[str]:
    algorithm = recipe.algorithm
    unread = {key for spec in METHODS.values() for key in spec.keys} - set(algorithm.spec.keys)
    for key in OfflineAlgorithmConfig.model_fields:
        if key in unread and not algorithm.has_default(key):
            value = getattr(algorithm, key)
            yield f"algorithm.{key}={value} has no effect with algorithm.name={algorithm.name}. Remove the key."
    uses = {
        "label_smoothing": algorithm.loss == "sigmoid",
        "simpo_gamma": algorithm.loss == "simpo",
        "reference_model": algorithm.needs_reference,
    }
    for key, is_used in uses.items():
        if not is_used and key not in unread and not algorithm.has_default(key):
            yield f"algorithm.{key} has no effect with algorithm.loss={algorithm.loss}. Remove the key."
    if algorithm.train_on == "all" and algorithm.spec.reads_pairs and "train_on" not in unread:
        yield "algorithm.train_on=all would put the prompt into a pair's loss. Use assistant or last."
    named = [source.answer_key for source in (*recipe.data.train, *recipe.data.eval.values())]
    if algorithm.spec.reads_pairs and (any(named) or not recipe.data.has_default("answer_key")):
        yield "data.answer_key has no effect on pairs, whose columns are chosen and rejected. Remove the key."
    for key, source in recipe.data.sources.items():
        for name in ("max_new_tokens", "environment"):
            if getattr(source, name) is not None:
                yield f"{key}.{name} has no effect with algorithm.name={algorithm.name}. Remove the key."
