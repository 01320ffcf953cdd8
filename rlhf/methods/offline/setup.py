"""Builds the method of SFT, a reward model or DPO."""

from collections.abc import Iterable
from contextlib import ExitStack, closing

import numpy as np

from rlhf.chat.template import ChatFormat
from rlhf.config.offline import OfflineRecipe
from rlhf.data.examples import Encoder, ExampleTable
from rlhf.data.sources import EVAL_SPLITS, TRAIN_SPLITS
from rlhf.data.table import check_held_out
from rlhf.evaluation.evaluator import Results
from rlhf.methods.method import Method
from rlhf.methods.offline.evaluation import HeldOut, OfflineEvaluator, held_out
from rlhf.methods.offline.learner import OfflineLearner
from rlhf.methods.offline.objective import Objectives
from rlhf.methods.offline.source import Epochs, ExampleSource
from rlhf.models.pretrained import Pretrained
from rlhf.plan import choose_micro_batch
from rlhf.runs.checkpoints import RunState
from rlhf.runtime.errors import InputError
from rlhf.runtime.supervisor import Supervisor
from rlhf.runtime.topology import Topology
from rlhf.trainer.model_set import Models, load_frozen, open_sources, shape_of
from rlhf.trainer.weights import PolicyWeights


def encoder_for(recipe: OfflineRecipe, policy: Pretrained) -> Encoder:
    chat = ChatFormat(policy.tokenizer, recipe.data, vocabulary=policy.vocabulary, stop_tokens=policy.stop_tokens)
    limit = min(recipe.data.max_tokens or policy.context, policy.context)
    return Encoder(chat, recipe.algorithm, limit)


class HeldOutRows:
    def __init__(self, recipe: OfflineRecipe, policy: Pretrained, topology: Topology) -> None:
        self._recipe, self.encoder = recipe, encoder_for(recipe, policy)
        self.tables: dict[str, ExampleTable] = {}  # on rank 0
        self._sets: HeldOut = {}
        topology.from_lead(self._open)

    def evaluator(self, models: Models, objectives: Objectives) -> OfflineEvaluator:
        return OfflineEvaluator(self._sets, models.policy, objectives)

    def _open(self) -> None:
        recipe = self._recipe
        tables = {name: ExampleTable(one, EVAL_SPLITS, recipe, self.encoder) for name, one in recipe.data.eval.items()}
        self.tables, self._sets = tables, held_out(tables)


class Offline:
    """Opens the data before any weights load. The first batch is tokenized while they do."""

    def __init__(
        self, recipe: OfflineRecipe, policy: Pretrained, state: RunState, topology: Topology, stack: ExitStack
    ) -> None:
        if not recipe.data.train:
            raise InputError("data.train is missing. Name a file of rows.")
        self._recipe, self._policy, self._state = recipe, policy, state
        self._held_out = HeldOutRows(recipe, policy, topology)
        self._tables: list[ExampleTable] = []
        self._epochs: Epochs | None = None
        topology.from_lead(self._open)
        self._source = stack.enter_context(closing(ExampleSource(recipe.train, self._epochs, topology)))
        state.data = self._source.state
        self.steps = self._source.last_step(state.step)

    def start(self, models: Models, weights: PolicyWeights, supervisor: Supervisor) -> Method:
        recipe, state, source = self._recipe, self._state, self._source
        if recipe.algorithm.needs_reference:
            state.reference = with_room_for([*self._tables, *self._held_out.tables.values()], state.reference)
        objectives = Objectives(recipe.algorithm, models, state.reference)
        learner = OfflineLearner(recipe, models.policy, objectives, state.learner, source.last_step)
        return Method(source, learner, self._held_out.evaluator(models, objectives) if recipe.data.eval else None)

    def _open(self) -> None:
        recipe, encoder = self._recipe, self._held_out.encoder
        self._tables = [ExampleTable(source, TRAIN_SPLITS, recipe, encoder) for source in recipe.data.train]
        check_held_out(self._tables, self._held_out.tables)
        has_a_log = any(table.is_log for table in (*self._tables, *self._held_out.tables.values()))
        if recipe.data.min_reward is not None and not has_a_log:
            raise InputError("data.min_reward has no effect, as no source is a run's rollouts.jsonl. Remove the key.")
        if encoder.has_met_a_chat and not recipe.algorithm.spec.scores:
            self._policy.stop_at(encoder.chat.turns.end)
        self._epochs = Epochs(recipe, self._tables, self._state.data)


def evaluate_offline(recipe: OfflineRecipe, topology: Topology) -> Results:
    if recipe.algorithm.needs_reference and not recipe.algorithm.reference_model:
        raise InputError("DPO's figures compare model.name with another model. Name it in algorithm.reference_model.")
    sources = open_sources(recipe)
    choose_micro_batch(recipe, shape_of(sources.policy), topology)
    rows = HeldOutRows(recipe, sources.policy, topology)
    policy = load_frozen(recipe, sources.policy, topology)
    reference = load_frozen(recipe, sources.reference, topology) if sources.reference else None
    models = Models(policy, reference, None, {})
    return rows.evaluator(
        models, Objectives(recipe.algorithm, models, with_room_for(rows.tables.values(), {}))
    ).evaluate(0)


def with_room_for(tables: Iterable[ExampleTable], known: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {table.fingerprint: known.get(table.fingerprint, np.full((len(table), 2), np.nan)) for table in tables}
