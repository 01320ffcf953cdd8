"""Spreads a round of tasks over the engine and the scorer, which rank 0 alone has, as it alone gets the samples."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rlhf.episodes.dialogue import Task
from rlhf.episodes.runner import EpisodeRunner
from rlhf.rewards.scorer import Scorer
from rlhf.runs.rollout_log import encode_early
from rlhf.runtime.errors import RunError
from rlhf.runtime.supervisor import Supervisor
from rlhf.runtime.topology import Topology
from rlhf.samplers.interface import Engine
from rlhf.types import Sample

Scored = tuple[list[Sample], dict[str, float]]  # with the rewards' metrics


@dataclass(frozen=True)
class Round:
    """Every rank calls both, in this order."""

    generate: Callable[[], None]  # waits until every episode has ended
    score: Callable[[], Scored]  # waits for the rewards


@dataclass
class RolloutWorker:
    """Each rank generates a share of the round when it is waited for. Rank 0 alone has a scorer."""

    engine: Engine
    runner: EpisodeRunner
    scorer: Scorer | None
    topology: Topology
    supervisor: Supervisor
    encodes_early: bool = False  # for `rollouts.jsonl`

    def begin(self, tasks: Sequence[Task], step: int) -> Round:
        samples: list[Sample] = []
        return Round(
            lambda: samples.extend(self._generate(tasks)), lambda: self._from_lead(lambda: self._score(samples, step))
        )

    def load(self, version: int) -> None:
        try:
            self.engine.load(version)
        except RunError:  # every rank has it. The launcher's SIGTERM also ends the run's own servers.
            self.supervisor.stop_if_asked()
            raise

    def _generate(self, tasks: Sequence[Task]) -> list[Sample]:
        cuts = [len(tasks) * rank // self.topology.world_size for rank in range(self.topology.world_size + 1)]
        share = self.topology.scatter([tasks[start:end] for start, end in itertools.pairwise(cuts)])
        own = self.supervisor.interruptibly(lambda: self._play(share)())
        return [sample for part in self.topology.gather_on_lead(own) for sample in part]

    def _play(self, tasks: Sequence[Task]) -> Callable[[], list[Sample]]:
        return self.runner.play(self.engine, tasks, self._on_finished)

    def _on_finished(self, sample: Sample) -> None:
        if self.scorer:
            self.scorer.start(sample)
        if self.encodes_early:
            encode_early(sample)

    def _score(self, samples: list[Sample], step: int) -> Scored:
        assert self.scorer
        return samples, self.scorer.finish(samples, step)

    def _from_lead(self, work: Callable[[], Scored]) -> Scored:
        return self.supervisor.interruptibly(work if self.topology.is_lead else lambda: ([], {}))


class BackgroundWorker(RolloutWorker):
    """For servers: rank 0 plays a round from the moment that it begins, and verifiers score each sample as it ends.

    Reward functions wait for `score`, so that they run on the main thread, as they do with the local engine.
    """

    def begin(self, tasks: Sequence[Task], step: int) -> Round:
        samples: list[Sample] = []
        wait = self._play(tasks) if self.topology.is_lead else list
        return Round(
            lambda: samples.extend(self.supervisor.interruptibly(wait)),
            lambda: self._from_lead(lambda: self._score(samples, step)),
        )
