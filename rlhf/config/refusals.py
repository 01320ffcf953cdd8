"""Combinations of keys that cannot mean what the user wants. Each rule yields messages with a way out."""

from collections.abc import Iterator

import yaml

from reward_server.registry import known_verifiers
from reward_server.secrets import masked
from rlhf.config.algorithm import METHODS, AlgorithmConfig, OfflineAlgorithmConfig
from rlhf.config.data import OfflineDataConfig
from rlhf.config.recipe import AnyRecipe, OfflineRecipe, OptimizerConfig, Recipe, VllmConfig, split_credentials
from rlhf.config.rewards import by_name

BFLOAT16_NEEDS_ZERO = (
    "train.zero_stage=0 with model.dtype={}: without ZeRO, DeepSpeed adds up bfloat16 gradients in bfloat16. "
    "Set train.zero_stage=1, or model.dtype=float32."
)
# The trainer relies on the values that it gives these.
_FIXED_FLAGS = ("--host", "--port", "--uds", "--model", "--tensor-parallel-size", "-tp", "--weight-transfer-config")


def refusals(recipe: Recipe) -> list[str]:
    """`recipe` has its derived defaults filled in."""
    rules = (locked_keys, half_of_dr_grpo, sizes, on_policy, bounds, adaptive_kl, teachers, ignored_keys, sources)
    return [message for rule in (*rules, engine_refusals, vllm_refusals) for message in rule(recipe)]


def _is(recipe: AnyRecipe, key: str) -> str:
    section, name = key.split(".")
    value = recipe.model_dump(mode="json", include={section: {name}})[section][name]
    return f"{key}={yaml.safe_dump([value], default_flow_style=True, width=2**20).strip()[1:-1]}"


def locked_keys(recipe: Recipe) -> Iterator[str]:
    algorithm = recipe.algorithm
    for key in algorithm.spec.locked:
        fixed = getattr(algorithm.spec, key)
        if getattr(algorithm, key) != fixed:
            yield (
                f"{_is(recipe, f'algorithm.{key}')}: {_is(recipe, 'algorithm.name')} fixes it at {str(fixed).lower()}. "
                "Remove the key, or start from an algorithm that leaves it free, such as grpo."
            )


def half_of_dr_grpo(recipe: Recipe) -> Iterator[str]:
    algorithm = recipe.algorithm
    for key, off in (("norm_std", "none"), ("whiten_advantages", False)):
        if (
            algorithm.reduction == "token_budget"
            and getattr(algorithm, key) != off
            and key not in algorithm.spec.locked
        ):
            yield (
                f"algorithm.reduction=token_budget with {_is(recipe, f'algorithm.{key}')} is half of Dr. GRPO. "
                f"Set algorithm.{key}={str(off).lower()}, or use algorithm.name=dr_grpo."
            )


def sizes(recipe: Recipe) -> Iterator[str]:
    algorithm = recipe.algorithm
    compared_by = [key for key in ("norm_mean", "norm_std") if getattr(algorithm, key) == "group"]
    compared_by += ["dynamic_sampling"] if algorithm.dynamic_sampling else []
    if recipe.rollout.samples_per_prompt < 2 and compared_by:
        yield (
            f"rollout.samples_per_prompt=1: {_is(recipe, 'algorithm.name')} compares the samples of a group "
            f"({_is(recipe, f'algorithm.{compared_by[0]}')}), so it needs at least 2."
        )
    if recipe.train.updates_per_step > recipe.rollout.prompts_per_step:
        yield (
            f"{_is(recipe, 'train.updates_per_step')} is above {_is(recipe, 'rollout.prompts_per_step')}, "
            "and each update needs a whole group. Lower the first or raise the second."
        )


def on_policy(recipe: Recipe) -> Iterator[str]:
    algorithm = recipe.algorithm
    for key, off_policy, way_out, moves_ratio in (
        ("train.updates_per_step", recipe.train.updates_per_step > 1, "1", True),
        ("train.passes_per_step", recipe.train.passes_per_step > 1, "1", True),
        ("algorithm.sampler_correction", algorithm.sampler_correction == "in_ratio", "tis", True),
        ("rollout.max_staleness", recipe.rollout.max_staleness > 0, "0", False),
    ):
        if off_policy and algorithm.spec.on_policy_only:
            yield (
                f"{_is(recipe, key)}: {_is(recipe, 'algorithm.name')} has no importance ratio, so it must stay "
                f"on policy. Set {key}={way_out}, or use an algorithm with a ratio, such as grpo."
            )
        elif off_policy and moves_ratio and algorithm.force_on_policy_ratio:
            yield (
                f"algorithm.force_on_policy_ratio=true with {_is(recipe, key)} would hide a ratio that is not 1. "
                f"Set algorithm.force_on_policy_ratio=null, or {key}={way_out}."
            )


def bounds(recipe: Recipe) -> Iterator[str]:
    algorithm = recipe.algorithm
    low, high = algorithm.advantage_clip_low, algorithm.advantage_clip_high
    if low is not None and high is not None and low > high:
        yield (
            f"{_is(recipe, 'algorithm.advantage_clip_low')} is above {_is(recipe, 'algorithm.advantage_clip_high')}. "
            "Both are signed values: for ±2, write -2 and 2."
        )
    if (algorithm.overlong_buffer or 0) > recipe.rollout.max_new_tokens:
        yield (
            f"{_is(recipe, 'algorithm.overlong_buffer')} is above {_is(recipe, 'rollout.max_new_tokens')}. "
            "The buffer is the last part of that budget, so lower it."
        )


def adaptive_kl(recipe: Recipe) -> Iterator[str]:
    if recipe.algorithm.kl_target and not recipe.algorithm.kl_coef:
        yield (
            f"{_is(recipe, 'algorithm.kl_target')} has no effect with algorithm.kl_coef=0, as it only scales that "
            "coefficient. Give algorithm.kl_coef a first value, such as 0.05."
        )


def teachers(recipe: Recipe) -> Iterator[str]:
    algorithm = recipe.algorithm
    if algorithm.spec.needs_teacher and not algorithm.teachers:
        yield f"{_is(recipe, 'algorithm.name')} needs a teacher. Set algorithm.teachers={{alias: model}}."
    if algorithm.teachers and algorithm.default_teacher not in (None, *algorithm.teachers):
        yield (
            f"{_is(recipe, 'algorithm.default_teacher')} is not among algorithm.teachers. "
            f"Choose from {', '.join(algorithm.teachers)}."
        )


def unread_keys(recipe: Recipe) -> dict[str, str]:
    """Return the keys of `algorithm` that this recipe would not read, each with the setting that is the cause."""
    algorithm, spec = recipe.algorithm, recipe.algorithm.spec
    name, reference = _is(recipe, "algorithm.name"), "algorithm.kl_coef=0 and algorithm.log_kl=false"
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
        ("overlong_buffer dynamic_sampling", spec.reads_rewards, name),
        ("overlong_penalty", algorithm.overlong_buffer, f"{name} and algorithm.overlong_buffer=0"),
        ("dynamic_sampling_max_rounds", algorithm.dynamic_sampling, f"{name} and algorithm.dynamic_sampling=false"),
        ("token_budget", algorithm.reduction == "token_budget", _is(recipe, "algorithm.reduction")),
        ("kl_estimator", not algorithm.kl_in_reward, "algorithm.kl_in_reward=true"),
        ("kl_horizon", algorithm.kl_target, "algorithm.kl_target=null"),
        ("reference_model kl_estimator", algorithm.needs_reference, reference),
        ("sampler_clip_low sampler_clip_high", is_bounded, _is(recipe, "algorithm.sampler_correction")),
    )
    return {f"algorithm.{key}": because for keys, used, because in reversed(uses) if not used for key in keys.split()}


def ignored_keys(recipe: Recipe) -> Iterator[str]:
    for key, because in unread_keys(recipe).items():
        name = key.removeprefix("algorithm.")
        value, field = getattr(recipe.algorithm, name), AlgorithmConfig.model_fields[name]
        switched_off = name in ("kl_in_reward", "overlong_buffer", "dynamic_sampling", "teachers") and not value
        if value != field.default and not switched_off:
            yield f"{_is(recipe, key)} has no effect with {because}. Remove the key."
    if "wandb" in recipe.log.responses_to and "wandb" not in recipe.trackers:
        yield f"{_is(recipe, 'log.responses_to')} has no effect unless trackers has wandb. Add it there."


def sources(recipe: Recipe) -> Iterator[str]:
    rollout, environment = recipe.rollout, recipe.rollout.environment
    if rollout.engine == "replay":
        if rollout.replay_path is None:
            yield "rollout.engine=replay needs rollout.replay_path, a saved rollouts.jsonl."
        return
    if rollout.replay_path is not None:
        yield f"{_is(recipe, 'rollout.replay_path')} needs rollout.engine=replay. Set that, or remove the key."
    if rollout.urls and rollout.engine == "local":
        yield f"{_is(recipe, 'rollout.urls')} is read only by rollout.engine=vllm. Set that, or rollout.urls=[]."
    if not recipe.rewards and not recipe.algorithm.spec.needs_teacher and not rollout.environment_gives_rewards:
        yield f"rewards=[] leaves {_is(recipe, 'algorithm.name')} nothing to learn from. Add a verifier or a function."
    names = list(by_name(recipe.rewards))
    for index, entry in enumerate(recipe.rewards):
        if entry.kind is not None and not entry.url and ":" not in entry.kind and entry.kind not in known_verifiers():
            yield (
                f"rewards.{index}.verifier={entry.verifier} is unknown. Choose from {', '.join(known_verifiers())}, "
                f"write name=file.py:function, or give the rewards.{index}.url of a service that has it."
            )
        if entry.fallback_for is not None and entry.fallback_for not in names[:index]:
            yield f"rewards.{index}.fallback_for={entry.fallback_for} should name an earlier reward: {names[:index]}."
    if environment and len(environment.kinds) != 1:
        yield "rollout.environment needs one of tools, factory, agent and openenv, and only one."


def engine_refusals(recipe: AnyRecipe) -> Iterator[str]:
    """Those of every method."""
    if not all(0 <= beta < 1 for beta in recipe.optimizer.betas):
        yield f"{_is(recipe, 'optimizer.betas')}: each must be at least 0 and below 1."
    for key in ("betas", "eps") if recipe.optimizer.name == "sgd" else ():
        if getattr(recipe.optimizer, key) != OptimizerConfig.model_fields[key].default:
            yield f"{_is(recipe, f'optimizer.{key}')} has no effect with optimizer.name=sgd. Remove the key."
    least_stage = {"none": 0, "optimizer": 1, "all": 3}[recipe.train.offload]
    if recipe.train.zero_stage < least_stage:
        yield f"{_is(recipe, 'train.offload')} with {_is(recipe, 'train.zero_stage')}: use stage {least_stage}."
    if recipe.train.zero_stage == 0 and recipe.model.dtype == "bfloat16":
        yield BFLOAT16_NEEDS_ZERO.format("bfloat16")


def vllm_refusals(recipe: Recipe) -> Iterator[str]:
    rollout, config = recipe.rollout, recipe.rollout.vllm
    if rollout.engine not in ("auto", "vllm"):
        return
    for key, field in VllmConfig.model_fields.items() if rollout.urls else ():
        if key != "timeout" and getattr(config, key) != field.get_default(call_default_factory=True):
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


def offline_refusals(recipe: OfflineRecipe) -> Iterator[str]:
    algorithm = recipe.algorithm
    unread = {key for spec in METHODS.values() for key in spec.keys} - set(algorithm.spec.keys)
    for key, field in OfflineAlgorithmConfig.model_fields.items():
        if key in unread and (value := getattr(algorithm, key)) != field.default:
            yield f"algorithm.{key}={value} has no effect with algorithm.name={algorithm.name}. Remove the key."
    if algorithm.label_smoothing and algorithm.loss != "sigmoid":
        yield f"algorithm.label_smoothing has no effect with algorithm.loss={algorithm.loss}. Remove the key."
    if algorithm.train_on == "all" and algorithm.needs_reference:
        yield "algorithm.train_on=all would put the prompt into a pair's loss. Use assistant or last."
    named = [source.answer_key for source in (*recipe.data.train, *recipe.data.eval.values())]
    if algorithm.spec.reads_pairs and (any(named) or recipe.data.answer_key != OfflineDataConfig().answer_key):
        yield "data.answer_key has no effect on pairs, whose columns are chosen and rejected. Remove the key."
