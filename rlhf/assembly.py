"""Builds the parts of a run. Whatever a user can get wrong is checked before any weights load."""

from contextlib import ExitStack, closing
from dataclasses import dataclass

from rlhf.config.offline import AnyRecipe, OfflineRecipe
from rlhf.config.stored import keep_derived
from rlhf.evaluation.best import require_held_out_rows
from rlhf.methods.method import Method
from rlhf.methods.offline.setup import Offline
from rlhf.methods.rl.online import Online
from rlhf.models.precision import compute_dtype
from rlhf.models.pretrained import Pretrained
from rlhf.plan import choose_engine, choose_micro_batch
from rlhf.reporting.console import Console
from rlhf.reporting.logger import RunLogger
from rlhf.reporting.metrics import Throughput
from rlhf.reporting.trackers import open_trackers, require_trackers
from rlhf.runs.checkpoints import RunState, checkpoint_path, load_checkpoint
from rlhf.runs.disk_space import require_disk_space
from rlhf.runs.folder import RunFolder
from rlhf.runs.inputs import confirm_bases, fingerprint, input_fingerprints, weights_checksum
from rlhf.runs.integrity import verify_tensors
from rlhf.runs.resume import Change, changed_inputs, read_saved_run, record_changes, state_to_resume
from rlhf.runs.starts import export_starts, saved_lora, starting_lora, with_models
from rlhf.runtime.errors import InputError
from rlhf.runtime.supervisor import Supervisor
from rlhf.runtime.topology import Topology
from rlhf.trainer.model_set import Models, load_models, open_sources, shape_of
from rlhf.trainer.weights import PolicyWeights


@dataclass
class Run:
    recipe: AnyRecipe
    topology: Topology
    supervisor: Supervisor
    folder: RunFolder
    logger: RunLogger
    state: RunState
    policy: Pretrained
    weights: PolicyWeights
    models: Models
    method: Method

    @property
    def last_step(self) -> int:
        return self.method.source.last_step(self.state.step)


def assemble(recipe: AnyRecipe, topology: Topology, supervisor: Supervisor, stack: ExitStack) -> Run:
    console, folder, is_lead = Console(), RunFolder(recipe.output_dir), topology.is_lead
    dtype = compute_dtype(recipe, topology.device)
    require_trackers(recipe)
    require_held_out_rows(recipe)
    if is_lead:
        stack.enter_context(folder.claimed())
    recipe = recipe.model_copy(deep=True)
    if saved := topology.from_lead(lambda: read_saved_run(folder)):
        keep_derived(recipe, saved.settings)
        recipe.model.lora = saved_lora(recipe.model.lora, saved.settings)
    state, changes = topology.from_lead(lambda: state_to_resume(folder, recipe, saved))
    if not folder.is_marked():
        raise InputError(f"rank {topology.rank} does not see output_dir={folder.path}. Choose a shared file system.")
    # `recipe` stays as the user wrote it, and `loaded` names model folders in place of checkpoints.
    loaded = with_models(recipe, topology.from_lead(lambda: export_starts(recipe, folder.base, again=not state.step)))
    adapter_note = None
    if not state.step:
        recipe.model.lora, adapter_note = topology.from_lead(lambda: starting_lora(loaded))
        loaded.model.lora = recipe.model.lora
    sources = open_sources(loaded)
    choose_engine(loaded, topology)
    shape = shape_of(sources.policy)
    state.micro_batch_tokens = choose_micro_batch(loaded, shape, topology, state.micro_batch_tokens)

    setup: Online | Offline
    if isinstance(loaded, OfflineRecipe):
        setup, samples = (
            Offline(loaded, sources.policy, state, topology, stack),
            f"{loaded.train.batch_size} rows per step",
        )
    else:
        setup, samples = Online(loaded, sources.policy, state, topology, stack), f"{loaded.rollout.engine} rollouts"
    changes += topology.from_lead(lambda: _update_inputs(folder, recipe, state, state.step >= setup.steps))
    if is_lead:
        require_disk_space(recipe, sources, dtype.itemsize, setup.steps)
    if state.step:
        verify_tensors(checkpoint_path(folder, state.step), topology.rank, topology.world_size)
    topology.barrier()

    console.say(
        f"{recipe.algorithm.name} on {recipe.model.name}: {topology.world_size} {topology.device.type} "
        f"rank{'s' * (topology.world_size > 1)}, ZeRO-{recipe.train.zero_stage}, "
        f"{samples}, micro-batches of {loaded.train.micro_batch_budget:,} tokens, in {folder.path}"
    )
    if not isinstance(recipe, OfflineRecipe) and recipe.has_rewards and not recipe.algorithm.spec.reads_rewards:
        console.say(f"{recipe.algorithm.name} learns from its teacher alone. The rewards only measure.")
    if adapter_note:
        console.say(adapter_note)
    models = load_models(loaded, sources, topology)
    state.bases = topology.from_lead(lambda: confirm_bases(loaded, state.bases, fingerprint))
    state.base_checksums = topology.from_lead(lambda: confirm_bases(loaded, state.base_checksums, weights_checksum))
    for model in models.trained.values():
        model.network.rounding_key = state.settle_rounding_key(recipe.seed)
    if state.step:
        console.say("\n  ".join([f"Resuming after step {state.step}", *(change.description for change in changes)]))
        load_checkpoint(folder, state, models)
    throughput = Throughput(shape, bool(recipe.model.lora), dtype, topology.device, topology.world_size)
    logger = stack.enter_context(closing(RunLogger(recipe, folder, console, throughput, is_lead)))
    if is_lead:
        if earlier := folder.rewind(state.step):
            console.say(f"What was logged {f'after step {state.step}' if state.step else 'before'} is now in {earlier}")
        folder.write_recipe(recipe)
        if state.step and changes and state.step < setup.steps:
            record_changes(folder, state.step + 1, changes)
        logger.trackers = open_trackers(recipe, folder.path, state.step, stack)

    weights = PolicyWeights(models.policy, recipe.model.lora, models.others)
    method = setup.start(models, weights, supervisor)
    logger.row_fingerprints = method.evaluator.fingerprints if method.evaluator else {}
    return Run(recipe, topology, supervisor, folder, logger, state, sources.policy, weights, models, method)


def _update_inputs(folder: RunFolder, recipe: AnyRecipe, state: RunState, finished: bool) -> list[Change]:
    """Bring `state.inputs` up to date, once the user's code is loaded, and return what has changed."""
    now = input_fingerprints(recipe)
    changes = changed_inputs(folder, recipe, state.inputs, now, finished)
    state.inputs |= now
    return changes
