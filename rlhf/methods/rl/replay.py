"""Trains on a saved `rollouts.jsonl`: step k reads the rows of step k, and nothing is scored again."""

import functools
import hashlib
import json
import logging
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from rlhf.algorithms.filters import label_untrained_for_log
from rlhf.config.recipe import Recipe
from rlhf.data.rows import MAX_ROW_BYTES, ROW_TOO_LARGE
from rlhf.methods import Metrics
from rlhf.rewards.process import (
    clear_process_rewards,
    has_process_rewards,
    last_token,
    placed_rewards,
    set_token_rewards,
)
from rlhf.runs.rollout_log import RolloutRow
from rlhf.runs.state import RunState
from rlhf.runtime.clock import Clock
from rlhf.runtime.errors import InputError
from rlhf.runtime.text import WarnOnce
from rlhf.types import Prompt, Sample, by_group

log = logging.getLogger(__name__)


class RolloutFile:
    """A `rollouts.jsonl` to replay. Every row is checked at the start, and only its offset is kept in memory."""

    def __init__(self, recipe: Recipe, vocabulary: int, first_step: int) -> None:
        self._recipe, self._warn_once = recipe, WarnOnce(log)
        self._path = Path(recipe.rollout.replay_path or "").expanduser()
        self._lines: dict[int, list[tuple[int, int]]] = defaultdict(list)  # line number, offset
        self._digests: dict[int, bytes] = defaultdict(bytes)
        self._episodes: dict[Hashable, tuple[int, float | None]] = {}  # each one's first row, and its reward
        try:
            with self._path.open("rb") as file:
                offset = 0
                for number, line in enumerate(iter(functools.partial(file.readline, MAX_ROW_BYTES + 1), b""), 1):
                    if len(line) > MAX_ROW_BYTES:
                        raise InputError(f"{self._path}, row {number}: {ROW_TOO_LARGE}")
                    if line.decode("utf-8-sig", errors="replace").strip():
                        self._index(self._parse(line, number), number, offset, vocabulary)
                    offset += len(line)
        except OSError as error:
            raise InputError(f"rollout.replay_path={self._path} cannot be read: {error.strerror}") from None
        train = recipe.train
        self.last_step = train.steps or max(self._lines, default=1)
        if train.epochs:  # the file has no epochs of its own: it ends where the run that wrote it did
            self.last_step = min(self.last_step, max(self._lines, default=1))
        if missing := next((step for step in range(first_step, self.last_step + 1) if step not in self._lines), None):
            raise InputError(
                f"{self._path} has no rows of step {missing}, and train.steps={train.steps or 'null'}. "
                + (f"Set train.steps={missing - 1}." if missing > 1 else "Steps count from 1.")
            )

    def samples(self, step: int) -> list[Sample]:
        """Read the rows of `step` as samples. Rows with the same group and non-null `episode` make one sample."""
        with self._path.open("rb") as file:
            episodes: dict[Hashable, Sample] = {}
            for number, offset in self._lines[step]:
                file.seek(offset)
                row = self._parse(file.readline(), number)
                sample = row.to_sample(f"{self._path}, row {number}")
                first = episodes.setdefault(number if row.episode is None else (row.group, row.episode), sample)
                if first is not sample:
                    first.sequences += sample.sequences
                    first.mask_sample |= sample.mask_sample
                    first.finish_reason = "length" if sample.truncated else first.finish_reason
        samples = list(episodes.values())
        for sample in filter(has_process_rewards, samples):
            self._complete_token_rewards(sample)
        label_untrained_for_log(samples, self._recipe)
        return samples

    def rows(self) -> Iterator[Prompt]:
        """Yield the prompt of every sample in the file."""
        return (sample.prompt for step in list(self._lines) for sample in self.samples(step))

    def fingerprint(self, steps: int) -> str:
        """Hash the rows of the first `steps` steps only, so that the file may grow between a stop and a resume."""
        return hashlib.sha256(b"".join(self._digests[step] for step in range(1, steps + 1))).hexdigest()

    def _complete_token_rewards(self, sample: Sample) -> None:
        """Give all of an episode's rows `token_rewards` that add up to its reward, or none if it is unscored."""
        if sample.reward is None or not sample.length:
            clear_process_rewards(sample)
            return
        rewards, last = placed_rewards(sample), last_token(sample)
        total = np.nansum(rewards)
        if np.nan_to_num(rewards[last]) and not math.isclose(total, sample.reward, rel_tol=1e-4, abs_tol=1e-4):
            self._warn_once(
                "%s: its token_rewards add up to %g, and its reward is %g. Here and in other such rows, the last "
                "token gets what the others leave of the reward.", sample.prompt.origin, total, sample.reward,
            )  # fmt: skip
        set_token_rewards(sample, rewards)

    def _index(self, row: RolloutRow, number: int, offset: int, vocabulary: int) -> None:
        """Check a row's tokens and reward, and record where in the file it is."""
        if (token := max(row.prompt_tokens + row.response_tokens)) >= vocabulary:
            raise InputError(f"{self._path}, row {number}: token {token} is outside the model's {vocabulary} token ids")
        if row.episode is not None:
            first, reward = self._episodes.setdefault((row.step, row.group, row.episode), (number, row.reward))
            if reward != row.reward:
                raise InputError(
                    f"{self._path}, row {number}: its reward is {row.reward}, and that of row {first} is {reward}. "
                    "Rows with the same group and episode are one episode, and share its reward."
                )
        if (
            self._recipe.algorithm.credit == "process"
            and (row.step_rewards or row.turn_rewards)
            and row.token_rewards is None
        ):
            raise InputError(
                f"{self._path}, row {number}: algorithm.credit=process trains on token_rewards, and the row has only "
                "step_rewards or turn_rewards. Add token_rewards, with a number or null for each of response_tokens."
            )
        self._lines[row.step].append((number, offset))
        content = repr((row.group, row.prompt_tokens, row.response_tokens, row.reward)).encode()
        if row.token_rewards is not None:
            content += np.array(row.token_rewards, np.float64).tobytes()
        self._digests[row.step] = hashlib.sha256(self._digests[row.step] + content).digest()

    def _parse(self, line: bytes, number: int) -> RolloutRow:
        try:
            return RolloutRow.model_validate(json.loads(line.decode("utf-8-sig")))
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc'])) or 'the row'}: {first['msg'].removeprefix('Value error, ')}"
            if first["type"] == "missing" and str(first["loc"][0]).endswith("_tokens"):
                cause += ". A run logs its tokens only with log.rollouts=all."
        except (ValueError, RecursionError) as error:
            cause = f"it is not one JSON object in UTF-8 ({error})"
        raise InputError(f"{self._path}, row {number}: {cause}")


class ReplaySource:
    """Supplies each step with its rows of a saved `rollouts.jsonl`."""

    def __init__(self, recipe: Recipe, vocabulary: int, run: RunState) -> None:
        self.state, self.file = run.data, RolloutFile(recipe, vocabulary, run.step + 1)
        if self.state.replayed not in (None, self.file.fingerprint(run.step)):
            raise InputError(
                f"output_dir={recipe.output_dir} holds a run whose first {run.step} steps replayed other rows than "
                f"rollout.replay_path={recipe.rollout.replay_path} has. Choose another output_dir for a new run."
            )

    def next_batch(self, step: int, clock: Clock) -> tuple[list[Sample], Metrics]:
        with clock("generate"):
            samples, state = self.file.samples(step), self.state
        groups, replayed = len(by_group(samples)), self.file.fingerprint(step)
        self.state = replace(
            state, position=state.position + groups, groups=state.groups + groups, replayed=replayed, decided=()
        )
        return samples, {}

    def last_step(self, steps_done: int) -> int:
        return self.file.last_step
