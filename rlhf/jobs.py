"""Training and evaluation from start to end, as the commands and the Python API run them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path

from rlhf.config.offline import AnyRecipe, OfflineRecipe
from rlhf.config.recipe import Recipe
from rlhf.config.rewards import by_name
from rlhf.loop import train_to_the_end
from rlhf.reporting.console import Console, silence_libraries
from rlhf.reporting.headline import MODES, choose_metric, headlines
from rlhf.rollout.eval_samples import EVAL_SAMPLES
from rlhf.rollout.evaluation import Results, as_metrics
from rlhf.run.assembly import assemble
from rlhf.run.auto import choose_engine
from rlhf.run.callbacks import Callbacks, Event
from rlhf.run.eval_output import write_figures, write_responses
from rlhf.run.folder import PASS_RATES, RunFolder
from rlhf.run.generation import open_evaluator, servers_scored
from rlhf.run.offline import evaluate_offline
from rlhf.run.pass_rates import PassRates
from rlhf.run.starts import for_scoring
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.launcher import follow_launcher
from rlhf.runtime.supervisor import Supervisor
from rlhf.runtime.topology import Topology, connect, restoring_local_rank
from rlhf.training.release import releasing_models

_has_peers = ContextVar("has_peers", default=False)  # inside a job of several ranks


def run_training(recipe: AnyRecipe, callbacks: Callbacks | None = None) -> Path:
    if isinstance(recipe, Recipe) and recipe.eval.endpoint:
        raise InputError("eval.endpoint is for `rlhf eval`: a run evaluates the model that it trains. Remove the key.")
    with _job(recipe) as (topology, supervisor, stack):
        train_to_the_end(assemble(recipe, topology, supervisor, stack), callbacks or Callbacks((), recipe))
    return RunFolder(recipe.output_dir).path


def run_evaluation(recipe: AnyRecipe, callbacks: Callbacks | None = None) -> Results:
    if not recipe.data.eval:
        raise InputError("data.eval is missing. Name a file of held-out rows.")
    recipe = recipe.model_copy(deep=True)
    recipe.model.lora = None  # model.name is scored as it is
    folder = RunFolder(recipe.output_dir)
    with _job(recipe) as (topology, supervisor, stack):
        if topology.is_lead:
            stack.enter_context(folder.claimed())
        console = Console(topology.is_lead)
        if isinstance(recipe, OfflineRecipe):
            results, metric = evaluate_offline(for_scoring(recipe, topology, stack), topology), "loss"
            console.evaluation(recipe.model.name, results)
            if topology.is_lead:
                write_figures(folder, {"model": recipe.model.name, "sets": results})
        else:
            choose_engine(recipe, topology)
            hosts = servers_scored(recipe)
            loaded = recipe if hosts else for_scoring(recipe, topology, stack)
            evaluator = open_evaluator(loaded, topology, supervisor, stack)
            pass_rates = PassRates(recipe) if topology.is_lead else None
            results = evaluator.evaluate(0)
            del evaluator  # or its models would outlast the job's clean-up
            metric = choose_metric(recipe.eval.metric, [results])
            console.evaluation(f"As served at {', '.join(hosts)}" if hosts else recipe.model.name, results, metric)
            if pass_rates:
                figures = {"model": recipe.model.name, "metric": metric, "sets": results}
                write_responses(folder, recipe, pass_rates, figures | ({"served_at": hosts} if hosts else {}))
                place = folder.place_for_eval()
                console.say(f"The responses are in {place / EVAL_SAMPLES}, and the pass rates in {place / PASS_RATES}")
        console.say(f"The figures are in {folder.path / 'eval.json'}")
    if isinstance(recipe, Recipe) and recipe.eval.endpoint and recipe.has_rewards:
        _require_a_score(results, folder)
    if callbacks and topology.is_lead:
        headline = headlines([{"step": 0, "metric": metric, "sets": results}]).get(0)
        callbacks.tell(Event("evaluation", 0, as_metrics(results), folder.path, headline))
    return results


def _require_a_score(results: Results, folder: RunFolder) -> None:
    """An API may answer the trial prompt and refuse every real one."""
    figures = [one[mode] for one in results.values() for mode in MODES if mode in one]
    if all(one["unscored"] == one["samples"] for one in figures):
        path = folder.place_for_eval() / EVAL_SAMPLES
        raise RunError(f"No response from eval.endpoint was scored. The causes are under `details` in {path}.")


@contextmanager
def _job(recipe: AnyRecipe) -> Iterator[tuple[Topology, Supervisor, ExitStack]]:
    if _has_peers.get():
        raise InputError(
            "rlhf.train or rlhf.evaluate was called inside a run, on rank 0 alone, and would wait for the other ranks "
            "for ever. Call it once the run has returned."
        )
    if isinstance(recipe, Recipe):
        recipe.eval.require_known_metric(by_name(recipe.rewards), recipe.has_rewards)
    follow_launcher()
    silence_libraries()
    with restoring_local_rank(), releasing_models():
        topology = connect(recipe.train.sequence_parallel)
        with Supervisor(topology) as supervisor, ExitStack() as stack:
            stack.callback(_has_peers.reset, _has_peers.set(topology.world_size > 1))
            yield topology, supervisor, stack
