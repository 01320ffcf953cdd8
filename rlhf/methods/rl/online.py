"""Builds the method of online RL."""

import logging
from contextlib import ExitStack

from rlhf.config.recipe import Recipe
from rlhf.data import PromptStream
from rlhf.evaluation.evaluator import Evaluator
from rlhf.generation import Generation
from rlhf.methods.method import BatchSource, Method
from rlhf.methods.rl.learner import Learner
from rlhf.methods.rl.replay import ReplaySource, open_rollouts
from rlhf.methods.rl.source import LiveSource, last_step, seek
from rlhf.models.pretrained import Pretrained
from rlhf.runs.checkpoints import RunState
from rlhf.runs.resume import too_few_epochs
from rlhf.runtime.errors import InputError
from rlhf.runtime.supervisor import Supervisor
from rlhf.runtime.topology import Topology
from rlhf.trainer.model_set import Models, teacher_of
from rlhf.trainer.weights import PolicyWeights

log = logging.getLogger(__name__)


class Online:
    """Opens the data, the rewards and the engine's settings before any weights load."""

    def __init__(
        self, recipe: Recipe, policy: Pretrained, state: RunState, topology: Topology, stack: ExitStack
    ) -> None:
        self._recipe, self._state, self._topology = recipe, state, topology
        self.steps = 0  # on rank 0: the last one, as far as is known
        self._generation = self._stream = self._rollouts = None
        if recipe.rollout.engine != "replay":
            _require_flatness_to_matter(recipe)
            self._generation = Generation(recipe, policy, topology, stack)
            if topology.is_lead:
                self._stream = self._generation.open_stream()
                self._seek(self._stream)
                self._generation.expect_steps(self.steps)
                if not state.step:  # a run that resumes cannot change its rows
                    self._generation.check_constraints(self._stream)
        elif topology.is_lead:
            self._rollouts = open_rollouts(recipe, policy.vocabulary, state.step, state.data)
            self.steps = self._rollouts.last_step
        data, algorithm = self._stream or self._rollouts, recipe.algorithm
        if data and algorithm.teachers and algorithm.default_teacher is None:
            for prompt in data.rows():
                teacher_of(prompt, algorithm)

    def start(self, models: Models, weights: PolicyWeights, supervisor: Supervisor) -> Method:
        recipe, state, generation = self._recipe, self._state, self._generation
        source: BatchSource
        evaluator = None
        if generation:
            worker = generation.start(weights, supervisor)
            source = LiveSource(recipe, worker, self._stream, state.data, state.prompts)
            evaluator = Evaluator(recipe, generation.eval_sets, worker) if recipe.data.eval else None
        else:
            source = ReplaySource(
                self._rollouts, self._topology, state.data, self._topology.from_lead(lambda: self.steps)
            )
        return Method(source, Learner(recipe, models, state.learner, source.last_step), evaluator)

    def _seek(self, stream: PromptStream) -> None:
        recipe, state, train = self._recipe, self._state, self._recipe.train
        saved_epoch, state.data = state.data.epoch, seek(stream, state.data, recipe.output_dir)
        # An older release, or a replay, saved no epoch for `state_to_resume` to check.
        if train.epochs and saved_epoch < train.epochs < state.data.epoch:
            raise too_few_epochs(train.epochs, recipe.output_dir, state.data.epoch)
        self.steps = last_step(recipe, sum(stream.sizes), state.data, state.step)
        uncapped = recipe.model_copy(update={"train": train.model_copy(update={"steps": None})})
        if train.epochs and (needed := last_step(uncapped, sum(stream.sizes), state.data, state.step)) > self.steps:
            log.warning(
                "train.steps=%d may end the run before train.epochs=%g, which takes about %d steps. "
                "Set train.steps=null to train them all.", train.steps, train.epochs, needed,
            )  # fmt: skip


def _require_flatness_to_matter(recipe: Recipe) -> None:
    if recipe.data.sampling != "informative":
        return
    if not recipe.algorithm.spec.reads_rewards:
        raise InputError(
            f"data.sampling=informative goes by rewards, and algorithm.name={recipe.algorithm.name} does not learn "
            "from them. Remove the key."
        )
    if recipe.rollout.samples_per_prompt < 2:
        raise InputError(
            "data.sampling=informative compares the rewards of a group, so rollout.samples_per_prompt=1 is too few. "
            "Raise it, or remove the key."
        )
