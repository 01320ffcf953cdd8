"""Builds a training run from its recipe. Whatever a user can get wrong is checked before any weights load."""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass

from rlhf.config import with_values
from rlhf.config.recipe import AnyRecipe, OfflineRecipe, Recipe
from rlhf.config.stored import with_stored_defaults
from rlhf.episodes.rollouts import Rollouts
from rlhf.evaluation.best import require_held_out_rows
from rlhf.evaluation.evaluator import Evaluator, OfflineEvaluator
from rlhf.evaluation.held_out import HeldOutExamples, open_held_out_prompts
from rlhf.memory.vllm_budget import BOTH_MOVE, Sharing
from rlhf.methods import BatchSource, Learner
from rlhf.methods.offline import (
    ExampleSource,
    OfflineLearner,
    OfflineLoss,
    open_held_out_tables,
    open_training_tables,
)
from rlhf.methods.rl.learner import RLLearner
from rlhf.methods.rl.replay import ReplaySource
from rlhf.methods.rl.source import RolloutSource, open_stream, require_rewards_for_informative_sampling
from rlhf.models.pretrained import Pretrained
from rlhf.plan import Plan, make_plan
from rlhf.reporting.console import Console
from rlhf.reporting.logger import RunLogger
from rlhf.reporting.metrics import Throughput
from rlhf.reporting.trackers import open_trackers, require_trackers
from rlhf.rewards.scorer import Scorer, require_known_constraints
from rlhf.runs.background_checkpoints import BackgroundCheckpoints
from rlhf.runs.checkpoints import checkpoint_path, load_records, load_weights, verify_checkpoint
from rlhf.runs.disk_space import require_disk_space
from rlhf.runs.folder import RunFolder
from rlhf.runs.forks import Fork, open_fork, release_parent, require_other_folder
from rlhf.runs.inputs import confirm_bases, fingerprint, input_fingerprints, weights_checksum
from rlhf.runs.resume import (
    Change,
    SavedRun,
    changed_inputs,
    read_saved_run,
    record_changes,
    state_to_resume,
    update_engine,
)
from rlhf.runs.starts import saved_lora
from rlhf.runs.state import RunState
from rlhf.runtime.errors import InputError
from rlhf.runtime.ranks import Ranks
from rlhf.trainer.recipe_models import Models, load_models, shape_of, teacher_of
from rlhf.trainer.weights import PolicyWeights
from rlhf.types import Prompt


@dataclass
class Run:
    """A training run that is ready for its next step."""

    recipe: AnyRecipe
    ranks: Ranks
    folder: RunFolder
    logger: RunLogger
    state: RunState
    models: Models
    weights: PolicyWeights
    source: BatchSource
    learner: Learner
    evaluator: Evaluator | OfflineEvaluator | None
    rollouts: Rollouts | None  # None if the method samples nothing
    checkpoints: BackgroundCheckpoints

    @property
    def last_step(self) -> int:
        return self.source.last_step(self.state.step)


@dataclass(frozen=True)
class _Method:
    """A method whose data is open. `start` gives its learner and evaluator once the weights are loaded."""

    source: BatchSource
    description: str
    start: Callable[[Models, PolicyWeights], tuple[Learner, Evaluator | OfflineEvaluator | None]]
    rollouts: Rollouts | None = None


def assemble(ranks: Ranks, recipe: AnyRecipe) -> Run:
    """Open the run folder, the data, the rewards and the models, and resume from the newest checkpoint if any.

    A run that has none starts from `train.fork_from`, or else from `model.name`.
    """
    console, folder = Console(), RunFolder(recipe.output_dir)
    require_trackers(recipe)
    require_held_out_rows(recipe)
    require_other_folder(recipe, folder)
    ranks.cleanup.enter_context(folder.claimed())
    _require_shared_folder(ranks, folder)

    saved = read_saved_run(folder)
    if fork := open_fork(recipe, folder, saved):
        ranks.cleanup.callback(fork.release_unless_begun, folder)
    recipe, state, changes = _starting_point(folder, recipe, saved, fork)
    checkpoint = checkpoint_path(folder, state.step)
    plan = make_plan(ranks, recipe, folder.base, state if state.step else None)
    recipe = plan.recipe
    state.micro_batch_tokens, state.local_batch_size = plan.chosen_micro_batch, plan.chosen_local_batch
    changes += update_engine(state, saved, plan.resolved)

    method = _open_method(ranks, plan, state)
    last_step = method.source.last_step(state.step)
    if fork and last_step <= state.step:
        raise fork.nothing_to_train(f"train.epochs={recipe.train.epochs or 1:g}")
    changes += _update_inputs(folder, recipe, state, is_finished=state.step >= last_step)
    require_disk_space(recipe, plan.sources, plan.dtype.itemsize, last_step, state.first_step)
    if fork:
        fork.verify(ranks, plan.resolved)
    elif state.step:
        verify_checkpoint(ranks, checkpoint)
    _announce(console, ranks, plan, method, folder)

    models = load_models(ranks, plan.resolved, plan.sources)
    identify_bases(plan.resolved, state, models)
    if fork:
        notes = fork.load_weights(recipe, state, models)
        console.say("\n  ".join([*(change.description for change in changes), *notes]))
    elif state.step:
        console.say("\n  ".join([f"Resuming after step {state.step}", *(change.description for change in changes)]))
        load_weights(checkpoint, state, models)

    shape, device = shape_of(plan.sources.policy), ranks.topology.device
    throughput = Throughput(shape, bool(recipe.model.lora), plan.dtype, device, len(ranks))
    logger = ranks.cleanup.enter_context(closing(RunLogger(recipe, folder, console, throughput)))
    logged = state.step if state.has_trained else 0
    if earlier := folder.rewind(logged):
        console.say(f"What was logged {f'after step {logged}' if logged else 'before'} is now in {earlier}")
    folder.write_recipe(recipe)
    if fork:
        fork.mark_begun()
    else:
        release_parent(folder)
    if changes and 0 < state.step < last_step:
        record_changes(folder, state.step + 1, changes)
    logger.trackers = open_trackers(recipe, folder.path, state.step, ranks.cleanup)

    weights = models.policy_weights(recipe.model.lora)
    learner, evaluator = method.start(models, weights)
    logger.row_fingerprints = evaluator.fingerprints if evaluator else {}
    logger.first_step = state.first_step
    source, checkpoints = method.source, BackgroundCheckpoints(ranks, folder, recipe, models)
    return Run(
        recipe, ranks, folder, logger, state, models, weights, source, learner, evaluator, method.rollouts, checkpoints
    )


def _starting_point(
    folder: RunFolder, recipe: AnyRecipe, saved: SavedRun | None, fork: Fork | None
) -> tuple[AnyRecipe, RunState, list[Change]]:
    """Return the recipe with the defaults that were chosen earlier, the state to go on from, and what has changed."""
    if saved:
        recipe = with_values(recipe, {"model.lora": saved_lora(recipe.model.lora, saved.settings)})
        recipe = with_stored_defaults(recipe, saved.settings)
    if fork:
        recipe = fork.complete(recipe)
    state, changes = state_to_resume(folder, recipe, saved)
    if fork:
        state, changes = fork.starting_state(recipe)
    elif state.step:
        load_records(checkpoint_path(folder, state.step), state)
    return recipe, state, changes


def identify_bases(recipe: AnyRecipe, state: RunState, models: Models) -> None:
    """Record hashes of the pretrained models' weights in `state`. Raise InputError if it already holds other hashes.

    It also gives each trained model the seed for rounding its weights to bfloat16, which depends on the policy's hash.
    """
    state.bases = confirm_bases(recipe, state.bases, fingerprint)
    state.base_checksums = confirm_bases(recipe, state.base_checksums, weights_checksum)
    for model in models.trained.values():
        model.set_rounding_key(state.settle_rounding_key(recipe.seed))


def _open_method(ranks: Ranks, plan: Plan[AnyRecipe], state: RunState) -> _Method:
    recipe, policy = plan.resolved, plan.sources.policy
    if isinstance(recipe, OfflineRecipe):
        method = _open_offline(ranks, recipe, policy, state)
    elif recipe.rollout.engine == "replay":
        method = _open_replay(recipe, policy, state)
    else:
        method = _open_online(ranks, recipe, policy, state, plan.sharing or BOTH_MOVE)
    state.data = method.source.state
    return method


def _open_online(ranks: Ranks, recipe: Recipe, policy: Pretrained, state: RunState, sharing: Sharing) -> _Method:
    require_rewards_for_informative_sampling(recipe)
    rollouts = Rollouts(ranks, recipe, policy)
    rollouts.check_engine()
    held_out = open_held_out_prompts(recipe, rollouts)
    scorer = ranks.cleanup.enter_context(Scorer(recipe))
    stream = open_stream(recipe, rollouts)
    stream.check_held_out({name: one.table for name, one in held_out.items()})
    source = RolloutSource(recipe, stream, rollouts, scorer, state)
    scorer.last_step = source.last_step(state.step)
    if not state.has_trained:  # a run that resumes cannot change its rows
        require_known_constraints(scorer, stream.rows(), *(one.prompts for one in held_out.values()))
    _require_teachers(recipe, stream.rows)

    def start(models: Models, weights: PolicyWeights) -> tuple[Learner, Evaluator | None]:
        rollouts.start_engine(models.policy, weights, sharing=sharing)
        evaluator = Evaluator(recipe, held_out, rollouts, scorer) if held_out else None
        return RLLearner(recipe, models, state.learner, source.last_step), evaluator

    return _Method(source, f"{recipe.rollout.engine} rollouts", start, rollouts)


def _open_replay(recipe: Recipe, policy: Pretrained, state: RunState) -> _Method:
    source = ReplaySource(recipe, policy.vocabulary, state)
    _require_teachers(recipe, source.file.rows)

    def start(models: Models, weights: PolicyWeights) -> tuple[Learner, None]:
        return RLLearner(recipe, models, state.learner, source.last_step), None

    return _Method(source, "replay rollouts", start)


def _open_offline(ranks: Ranks, recipe: OfflineRecipe, policy: Pretrained, state: RunState) -> _Method:
    if not recipe.data.train:
        raise InputError("data.train is missing. Name a file of rows.")
    held_out_tables = open_held_out_tables(recipe, policy)
    held_out = {name: HeldOutExamples.of(table) for name, table in held_out_tables.items()}
    tables = open_training_tables(recipe, policy, held_out_tables)
    source = ranks.cleanup.enter_context(closing(ExampleSource(recipe, tables, state.data, state.step)))

    def start(models: Models, weights: PolicyWeights) -> tuple[Learner, OfflineEvaluator | None]:
        loss = OfflineLoss(recipe.algorithm, models, [*tables, *held_out_tables.values()], state.reference)
        state.reference = loss.reference
        evaluator = OfflineEvaluator(held_out, models.policy, loss) if held_out else None
        return OfflineLearner(recipe, models, loss, state.learner, source.last_step), evaluator

    return _Method(source, f"{recipe.train.batch_size} rows per step", start)


def _require_teachers(recipe: Recipe, rows: Callable[[], Iterable[Prompt]]) -> None:
    """Raise InputError if a row of the data has no teacher."""
    if recipe.algorithm.teachers and recipe.algorithm.default_teacher is None:
        for prompt in rows():
            teacher_of(prompt, recipe.algorithm)


def _require_shared_folder(ranks: Ranks, folder: RunFolder) -> None:
    sees_it = ranks.run(folder.is_marked)
    if not all(sees_it):
        raise InputError(
            f"rank {sees_it.index(False)} does not see output_dir={folder.path}. Choose a shared file system."
        )


def _update_inputs(folder: RunFolder, recipe: AnyRecipe, state: RunState, is_finished: bool) -> list[Change]:
    """Hash the code and files that the recipe names into `state.inputs`, and return the edits since the last save."""
    now = input_fingerprints(recipe)
    changes = changed_inputs(folder, recipe, state.inputs, now, is_finished)
    state.inputs |= now
    return changes


def _announce(console: Console, ranks: Ranks, plan: Plan[AnyRecipe], method: _Method, folder: RunFolder) -> None:
    recipe, count = plan.recipe, len(ranks)
    console.say(
        f"{recipe.algorithm.name} on {recipe.model.name}: {count} {ranks.topology.device.type} "
        f"{'rank' if count == 1 else 'ranks'}, ZeRO-{recipe.train.zero_stage_on(count)}, {method.description}, "
        f"micro-batches of {plan.resolved.train.micro_batch_budget:,} tokens, in {folder.path}"
    )
    if isinstance(recipe, Recipe) and recipe.has_rewards and not recipe.algorithm.spec.reads_rewards:
        console.say(f"{recipe.algorithm.name} learns from its teacher alone. The rewards only measure.")
    if plan.sharing:
        console.say(plan.sharing.describe())
    if plan.note:
        console.say(plan.note)
