"""Training and evaluation from start to end, as the commands and the Python API run them."""

import functools
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from rlhf.assembly import assemble
from rlhf.callbacks import Callbacks, Event
from rlhf.config import with_values
from rlhf.config.recipe import AnyRecipe, OfflineRecipe, Recipe
from rlhf.config.rewards import by_name
from rlhf.episodes.rollouts import Rollouts
from rlhf.evaluation.comparability import eval_settings, evaluation_fingerprint
from rlhf.evaluation.evaluator import Evaluator, OfflineEvaluator
from rlhf.evaluation.figures import MODES, Results, as_metrics, choose_metric, headlines
from rlhf.evaluation.held_out import HeldOutExamples, open_endpoint_sets, open_held_out_prompts, response_budget
from rlhf.evaluation.output import PassRates, set_last_eval_aside, write_figures, write_responses
from rlhf.loop import train_to_the_end
from rlhf.methods.offline import OfflineLoss, open_held_out_tables
from rlhf.plan import Plan, make_plan, with_engine
from rlhf.reporting.console import Console, silenced_libraries
from rlhf.rewards.scorer import Scorer
from rlhf.runs.folder import RunFolder
from rlhf.runs.inputs import input_fingerprints
from rlhf.runs.logs import EVAL_FIGURES, EVAL_SAMPLES, PASS_RATES, EvaluationRow
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.network import is_http
from rlhf.runtime.ranks import Ranks, run_job
from rlhf.samplers.openai import EndpointEngine
from rlhf.trainer.process_memory import free_memory_at_exit
from rlhf.trainer.recipe_models import Models, load_frozen, open_policy

Kind = TypeVar("Kind", bound=AnyRecipe)


def run_training(recipe: AnyRecipe, callbacks: Callbacks | None = None) -> Path:
    """Train or resume, on all the launcher's ranks, and return the run folder."""
    if isinstance(recipe, Recipe) and recipe.eval.endpoint:
        raise InputError("eval.endpoint is for `rlhf eval`: a run evaluates the model that it trains. Remove the key.")
    _require_known_metric(recipe)
    return run_job(functools.partial(_train, recipe, callbacks), recipe.train.sequence_parallel)


def run_evaluation(recipe: AnyRecipe, callbacks: Callbacks | None = None) -> Results:
    """Evaluate a model on `data.eval`, on all the launcher's ranks, and return the figures of each set."""
    if not recipe.data.eval:
        raise InputError("data.eval is missing. Name a file of held-out rows.")
    _require_known_metric(recipe)
    recipe = with_values(recipe, {"model.lora": None})  # the model is scored as it is
    return run_job(functools.partial(_evaluate, recipe, callbacks), recipe.train.sequence_parallel)


def prepare_ranks(ranks: Ranks) -> None:
    """Silence library logs on every rank until the job ends, and register a clean-up that then frees its memory."""
    ranks.enter(silenced_libraries)
    free_memory_at_exit(ranks)


def _require_known_metric(recipe: AnyRecipe) -> None:
    if isinstance(recipe, Recipe):
        recipe.eval.require_known_metric(by_name(recipe.rewards), recipe.has_rewards)


def _train(recipe: AnyRecipe, callbacks: Callbacks | None, ranks: Ranks) -> Path:
    prepare_ranks(ranks)
    run = assemble(ranks, recipe)
    train_to_the_end(run, callbacks or Callbacks((), recipe))
    return run.folder.path


@dataclass(frozen=True)
class _ScoredModel:
    """The model that `rlhf eval` scores."""

    name: str  # of the weights that answer, which on a server need not be `model.name`
    evaluator: Evaluator | OfflineEvaluator
    settings: dict[str, Any] = field(default_factory=dict)  # those that are not as the recipe has them


def _evaluate(recipe: AnyRecipe, callbacks: Callbacks | None, ranks: Ranks) -> Results:
    prepare_ranks(ranks)
    console, folder = Console(), RunFolder(recipe.output_dir)
    ranks.cleanup.enter_context(folder.claimed())
    settings = eval_settings(recipe, input_fingerprints(recipe))
    recipe = with_engine(recipe, ranks.topology.device)
    model = _open_offline_model(ranks, recipe) if isinstance(recipe, OfflineRecipe) else _open_model(ranks, recipe)
    pass_rates = PassRates(recipe) if isinstance(recipe, Recipe) else None
    results = model.evaluator.evaluate(0)

    title, metric = model.name, "loss"
    record: dict[str, Any] = {"model": model.name}
    if isinstance(recipe, Recipe):
        record["metric"] = metric = choose_metric(recipe.eval.metric, [results])
        if hosts := _served_hosts(recipe):
            record |= {"served_at": hosts} | ({} if recipe.eval.endpoint else {"tokenizer": recipe.model.name})
            title += f" as served at {', '.join(hosts)}"
    console.evaluation(title, results, metric)
    _file_evaluation(folder, record, results, settings | model.settings, pass_rates, console)
    if isinstance(recipe, Recipe) and recipe.eval.endpoint and recipe.has_rewards:
        _require_a_score(results, folder)
    if callbacks:
        headline = headlines([EvaluationRow(metric=metric, sets=results)]).get(0)
        callbacks.notify(Event("evaluation", 0, as_metrics(results), folder.path, headline))
    return results


def _open_model(ranks: Ranks, recipe: Recipe) -> _ScoredModel:
    """Prepare the model to evaluate: that of `eval.endpoint`, that which `rollout.urls` serve, or `model.name`."""
    if recipe.eval.endpoint is not None:
        return _open_endpoint(ranks, recipe)
    name, is_served = recipe.model.name, bool(_served_hosts(recipe))
    if is_served:
        policy = open_policy(recipe)
    else:
        plan = _plan_for_scoring(ranks, recipe)
        recipe, policy = plan.resolved, plan.sources.policy
    rollouts = Rollouts(ranks, recipe, policy)
    if is_served:
        servers = rollouts.use_served_weights(*response_budget(recipe))
    else:
        rollouts.check_engine()
    held_out = open_held_out_prompts(recipe, rollouts)
    scorer = ranks.cleanup.enter_context(Scorer(recipe))
    if is_served:
        name = servers.model()
        Console().say(servers.describe())
    else:
        models = Models(load_frozen(ranks, recipe, policy))
        rollouts.start_engine(models.policy, models.policy_weights(None), trains=False)
    return _ScoredModel(name, Evaluator(recipe, held_out, rollouts, scorer))


def _open_endpoint(ranks: Ranks, recipe: Recipe) -> _ScoredModel:
    held_out = open_endpoint_sets(recipe)
    scorer = ranks.cleanup.enter_context(Scorer(recipe))
    engine = EndpointEngine(recipe)
    engine.connect(ranks.cleanup)
    Console().say(engine.describe())
    refused = engine.modes_without_temperature()
    evaluator = Evaluator(recipe, held_out, engine, scorer, can_be_greedy="greedy" not in refused)
    return _ScoredModel(recipe.model.name, evaluator, {"eval.temperature": None} if "sampled" in refused else {})


def _open_offline_model(ranks: Ranks, recipe: OfflineRecipe) -> _ScoredModel:
    if recipe.algorithm.needs_reference and not recipe.algorithm.reference_model:
        raise InputError("DPO's figures compare model.name with another model. Name it in algorithm.reference_model.")
    plan = _plan_for_scoring(ranks, recipe)
    resolved, sources = plan.resolved, plan.sources
    tables = open_held_out_tables(resolved, sources.policy)
    held_out = {name: HeldOutExamples.of(table) for name, table in tables.items()}
    policy = load_frozen(ranks, resolved, sources.policy)
    reference = load_frozen(ranks, resolved, sources.reference) if sources.reference else None
    loss = OfflineLoss(resolved.algorithm, Models(policy, reference), tables.values(), {})
    return _ScoredModel(recipe.model.name, OfflineEvaluator(held_out, policy, loss))


def _plan_for_scoring(ranks: Ranks, recipe: Kind) -> Plan[Kind]:
    """Resolve the recipe for an evaluation, and return the plan.

    A checkpoint that it names is exported to `output_dir/.scored`, which is deleted when the job ends.
    """
    scratch = RunFolder(recipe.output_dir).path / ".scored"
    ranks.cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
    return make_plan(ranks, recipe, scratch, policy_only=isinstance(recipe, Recipe))


def _served_hosts(recipe: Recipe) -> list[str]:
    """Return the hosts whose served weights `rlhf eval` scores, or an empty list if it loads `model.name` itself."""
    urls = []
    if recipe.eval.endpoint:
        urls = [recipe.eval.endpoint]
    elif recipe.rollout.engine == "vllm" and not recipe.eval.load_weights:
        urls = recipe.rollout.urls
    # Without any password. A malformed URL is refused when it is connected.
    return [urlsplit(url).netloc.rpartition("@")[2] if is_http(url) else "" for url in urls]


def _file_evaluation(
    folder: RunFolder,
    record: dict[str, Any],
    results: Results,
    settings: dict[str, Any],
    pass_rates: PassRates | None,
    console: Console,
) -> None:
    """Write the files of `rlhf eval`, and say where they are. An offline method has no `pass_rates`."""
    if earlier := set_last_eval_aside(folder):
        console.say(f"The evaluation that was in this folder has moved to {earlier}")
    if pass_rates:
        write_responses(folder, settings, pass_rates)
        place = folder.place_for_eval()
        console.say(f"The responses are in {place / EVAL_SAMPLES}, and the pass rates in {place / PASS_RATES}")
    fingerprint = evaluation_fingerprint(settings, {name: result["fingerprint"] for name, result in results.items()})
    write_figures(folder, record | {"fingerprint": fingerprint, "sets": results})
    console.say(f"The figures are in {folder.path / EVAL_FIGURES}")


def _require_a_score(results: Results, folder: RunFolder) -> None:
    """Raise RunError if no response was scored. An API may answer the trial prompt and refuse every real one."""
    figures = [one[mode] for one in results.values() for mode in MODES if mode in one]
    if all(one["unscored"] == one["samples"] for one in figures):
        path = folder.place_for_eval() / EVAL_SAMPLES
        raise RunError(f"No response from eval.endpoint was scored. The causes are under `details` in {path}.")
