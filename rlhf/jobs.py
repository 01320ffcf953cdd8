"""Training and evaluation from start to end, as the commands and the Python API run them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from rlhf.assembly import assemble
from rlhf.callbacks import Callbacks, Event
from rlhf.config.offline import AnyRecipe, OfflineRecipe
from rlhf.config.recipe import Recipe
from rlhf.config.rewards import by_name
from rlhf.evaluation.evaluator import Results, as_metrics
from rlhf.evaluation.figures import MODES, choose_metric, headlines
from rlhf.evaluation.output import PassRates, set_last_eval_aside, write_figures, write_responses
from rlhf.evaluation.settings import eval_settings, measure_fingerprint
from rlhf.generation import open_scored_model, servers_scored
from rlhf.loop import train_to_the_end
from rlhf.methods.offline.setup import evaluate_offline
from rlhf.plan import choose_engine
from rlhf.reporting.console import Console, silenced_libraries
from rlhf.runs.folder import RunFolder
from rlhf.runs.inputs import input_fingerprints
from rlhf.runs.logs import EVAL_FIGURES, EVAL_SAMPLES, PASS_RATES, EvaluationRow
from rlhf.runs.starts import for_scoring
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.launcher import follow_launcher
from rlhf.runtime.network import GLOO_INTERFACE, on_loopback
from rlhf.runtime.supervisor import Supervisor
from rlhf.runtime.topology import Topology, connect, restoring_local_rank
from rlhf.trainer.release import releasing_models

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
    recipe.model.lora = None  # the model is scored as it is
    folder = RunFolder(recipe.output_dir)
    with _job(recipe) as (topology, supervisor, stack):
        if topology.is_lead:
            stack.enter_context(folder.claimed())
        console = Console()
        settings = eval_settings(recipe, input_fingerprints(recipe)) if topology.is_lead else {}
        record: dict[str, Any] = {"model": recipe.model.name}
        title, metric = recipe.model.name, "loss"
        pass_rates: PassRates | None = None
        if isinstance(recipe, OfflineRecipe):
            results = evaluate_offline(for_scoring(recipe, topology, stack), topology)
        else:
            choose_engine(recipe, topology)
            scored = open_scored_model(recipe, topology, supervisor, stack)
            pass_rates = PassRates(recipe) if topology.is_lead else None
            results, title, settings = scored.evaluator.evaluate(0), scored.name, settings | scored.settings
            del scored  # or its models would outlast the job's clean-up
            metric = choose_metric(recipe.eval.metric, [results])
            record = {"model": title, "metric": metric}
            if hosts := servers_scored(recipe):
                record |= {"served_at": hosts} | ({} if recipe.eval.endpoint else {"tokenizer": recipe.model.name})
                title += f" as served at {', '.join(hosts)}"
        console.evaluation(title, results, metric)
        if topology.is_lead:
            _file_evaluation(folder, record, results, settings, pass_rates, console)
    if isinstance(recipe, Recipe) and recipe.eval.endpoint and recipe.has_rewards:
        _require_a_score(results, folder)
    if callbacks and topology.is_lead:
        headline = headlines([EvaluationRow(metric=metric, sets=results)]).get(0)
        callbacks.tell(Event("evaluation", 0, as_metrics(results), folder.path, headline))
    return results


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
    fingerprint = measure_fingerprint(settings, {name: result["fingerprint"] for name, result in results.items()})
    write_figures(folder, record | {"fingerprint": fingerprint, "sets": results})
    console.say(f"The figures are in {folder.path / EVAL_FIGURES}")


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
    with silenced_libraries(), restoring_local_rank(), on_loopback(GLOO_INTERFACE), releasing_models():
        topology = connect(recipe.train.sequence_parallel)
        with Supervisor(topology) as supervisor, ExitStack() as stack:
            stack.callback(_has_peers.reset, _has_peers.set(topology.world_size > 1))
            yield topology, supervisor, stack
