"""SFT, reward models and DPO: batches of a data set's rows, their losses, and one update a step."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from rlhf.algorithms.offline_losses import PairInputs, dpo_loss, reward_model_loss, sft_loss
from rlhf.chat.template import ChatFormat
from rlhf.config.algorithm import OfflineAlgorithmConfig
from rlhf.config.data import SourceConfig, naming_own_keys
from rlhf.config.recipe import OfflineRecipe, OfflineTrainConfig
from rlhf.data.examples import FAILED, OVERLONG, Encoder, ExampleTable
from rlhf.data.mix import Place
from rlhf.data.order import Order
from rlhf.data.sources import EVAL_SPLITS, TRAIN_SPLITS
from rlhf.data.table import check_held_out
from rlhf.methods import Metrics
from rlhf.models.heads import HeadOptions
from rlhf.models.pretrained import Pretrained
from rlhf.runs.state import DataState, LearnerState, ReferenceLogprobs
from rlhf.runtime.clock import Clock
from rlhf.runtime.errors import InputError
from rlhf.trainer.client import Batch, PassResult
from rlhf.trainer.packing_check import check_packing
from rlhf.trainer.recipe_models import Models
from rlhf.trainer.schedule import share_of_peak
from rlhf.types import Example, TokenSequence

# SFT logs whether each token was the likeliest. The other methods read neither that nor the entropy, which costs more.
_HEAD = HeadOptions(marks_likeliest=True)


def open_table(source: SourceConfig, splits: Sequence[str], recipe: OfflineRecipe, policy: Pretrained) -> ExampleTable:
    """Open one source, whose rows become tokens for this model under the source's own chat settings."""
    data = recipe.data.for_source(source)
    with naming_own_keys(recipe.data.key_of(source), source):
        chat = ChatFormat(policy.tokenizer, data, vocabulary=policy.vocabulary, stop_tokens=policy.stop_tokens)
    limit = min(data.max_tokens or policy.context, policy.context)
    return ExampleTable(source, splits, recipe, Encoder(chat, recipe.algorithm, limit))


def open_held_out_tables(recipe: OfflineRecipe, policy: Pretrained) -> dict[str, ExampleTable]:
    """Open the sets in `data.eval`, by name."""
    return {name: open_table(source, EVAL_SPLITS, recipe, policy) for name, source in recipe.data.eval.items()}


def open_training_tables(
    recipe: OfflineRecipe, policy: Pretrained, held_out: dict[str, ExampleTable]
) -> list[ExampleTable]:
    """Open the sources in `data.train`, and check them against the `held_out` sets.

    If they hold chats, the template's end-of-turn token is added to the end-of-sequence tokens of a language model.
    """
    tables = [open_table(source, TRAIN_SPLITS, recipe, policy) for source in recipe.data.train]
    check_held_out(tables, held_out)
    everything = *tables, *held_out.values()
    if recipe.data.min_reward is not None and not any(table.is_log for table in everything):
        raise InputError("data.min_reward has no effect, as no source is a run's rollouts.jsonl. Remove the key.")
    chats = [table.encoder.chat for table in everything if table.encoder.has_met_a_chat]
    if chats and not recipe.algorithm.spec.scores:
        policy.stop_at(chats[0].turns.end)
    return tables


@dataclass(frozen=True)
class _Rows:
    """The rows of one step."""

    examples: list[Example]
    dropped: dict[str, int]  # by cause
    state: DataState  # once they are trained


class ExampleSource:
    """Supplies batches of rows, and tokenizes the next while this one trains.

    A dropped row gives its place to the next, and an epoch's last batch may be short.
    """

    def __init__(
        self, recipe: OfflineRecipe, tables: Sequence[ExampleTable], saved: DataState, steps_done: int
    ) -> None:
        self._config, self._tables = recipe.train, tables
        self._order = order = Order(tables, recipe.seed, recipe.data.shuffle)
        state = saved.for_order(
            order, recipe.output_dir, legacy_fingerprints=lambda: [table.legacy_fingerprint() for table in tables]
        )
        place = order.seek(state.sources, state.position)
        self._size = order.epoch_size
        groups = state.groups if state.position == saved.position else state.position  # a fork left some rows behind
        self.state = replace(state, groups=groups, epoch=state.position / self._size)
        self._batches = self._read(self.state, place, steps_done + 1)
        self._reader = ThreadPoolExecutor(1, "tokenizer")
        self._ahead = self._reader.submit(next, self._batches)  # not in `state`, so a resumed run reads it again

    def next_batch(self, step: int, clock: Clock) -> tuple[list[Example], Metrics]:
        rows = self._ahead.result()
        self.state, self._ahead = rows.state, self._reader.submit(next, self._batches)
        return rows.examples, {"epoch": rows.state.epoch, **rows.dropped}

    def last_step(self, steps_done: int) -> int:
        return last_step(self._config, self._size, self.state, steps_done)

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def _read(self, state: DataState, place: Place, step: int) -> Iterator[_Rows]:
        """Tokenize the rows after `state` and its `place`, and yield them a batch at a time, from that of `step` on."""
        order, size, end = self._order, self._size, last_position(self._config, self._size)
        examples, dropped, epoch = list[Example](), Counter[str](), 0
        # A batch closes only at the next usable row, so that no last step is left with nothing to train.
        for position in itertools.count(state.position):
            is_full = bool(examples) and (len(examples) == self._config.batch_size or position // size > epoch)
            before, drawn = place, None
            if end is None or position < end:
                table, index, place = next(order.after(place, step + 1 if is_full else step))
                drawn = self._tables[table].draw(index)
            if isinstance(drawn, str):
                dropped[drawn] += 1
                continue
            if examples and (is_full or not drawn):
                state = replace(state, position=position, groups=state.groups + len(examples), epoch=position / size)
                state = replace(state, sources=order.to_save(before))
                yield _Rows(examples, {cause: dropped[cause] for cause in (OVERLONG, FAILED)}, state)
                examples, dropped, step = [], Counter(), step + 1
            if not drawn:
                break
            examples.append(drawn)
            epoch = position // size
        raise InputError(f"train.epochs={self._config.epochs} leaves only rows that are dropped. Raise it.")


def last_position(config: OfflineTrainConfig, rows: int) -> int | None:
    """Return how many rows the run reads over all its epochs, or None if only `train.steps` ends it."""
    return None if config.epoch_limit is None else math.ceil(Fraction(str(config.epoch_limit)) * rows)


def last_step(config: OfflineTrainConfig, rows: int, state: DataState, steps_done: int) -> int:
    """Estimate the step at which the run ends, assuming that rows go on being dropped at the rate so far."""
    if (end := last_position(config, rows)) is None:
        return config.steps or 0
    per_row = (Fraction(state.groups, state.position) if state.position else Fraction(1)) / config.batch_size
    left = max(end - state.position, 0)
    first = min(left, -state.position % rows)
    whole, rest = divmod(left - first, rows)
    steps = steps_done + math.ceil(first * per_row) + whole * math.ceil(rows * per_row) + math.ceil(rest * per_row)
    return min(steps, config.steps or steps)


class OfflineLoss:
    """Turns examples into a batch for the trainer: their sequences, and the method's loss over them."""

    def __init__(
        self, config: OfflineAlgorithmConfig, models: Models, tables: Iterable[ExampleTable], known: ReferenceLogprobs
    ) -> None:
        """`known` has DPO's reference logprobs from a checkpoint, so that no row's are computed twice."""
        self._config, self._models = config, models
        self.reference: ReferenceLogprobs = {}
        for table in tables if config.needs_reference else ():
            self.reference[table.tokens_key] = known.get(table.tokens_key, np.full((len(table), 2), np.nan))

    def batch_of(self, examples: Sequence[Example]) -> Batch:
        """Return a `Batch` of the examples' sequences, with a loss function that averages over all of these examples.

        For DPO it first runs the reference model on the examples whose reference logprobs are not cached.
        """
        sequences, completions = _flatten(examples)
        tokens = np.array([[sum(one.length for one in own) for own in example.completions] for example in examples])
        if not self._config.spec.reads_pairs:
            all_tokens = int(tokens.sum())
            return Batch(sequences, sft_loss, lambda _: all_tokens, head=_HEAD)
        reference = self._reference_of(examples) if self._config.needs_reference else np.zeros(tokens.shape)
        margins = np.array([example.margin for example in examples])

        def loss_inputs(indices: list[int]) -> PairInputs:
            pairs, places = np.unique(completions[indices] // 2, return_inverse=True)
            return PairInputs(
                lengths=[sequences[index].length for index in indices],
                completions=(2 * places + completions[indices] % 2).tolist(),
                tokens=tokens[pairs],
                reference=reference[pairs],
                margins=margins[pairs],
                all_pairs=len(examples),
                all_chosen_tokens=int(tokens[:, 0].sum()),
            )

        loss = functools.partial(reward_model_loss if self._config.spec.scores else dpo_loss, config=self._config)
        return Batch(sequences, loss, loss_inputs, (completions // 2).tolist(), head=_HEAD)

    def _reference_of(self, examples: Sequence[Example]) -> NDArray[np.float64]:
        """Return the reference model's total logprob of each chosen and rejected completion, as [examples, 2]."""
        missing = {example.key: example for example in examples if np.isnan(self._known(example)).any()}
        sequences, completions = _flatten(list(missing.values()))
        reference = self._models.reference  # with none, it is the policy without its adapters
        units = (completions // 2).tolist()  # these and the head are as in the policy's pass, so that both round alike
        outputs = (reference or self._models.policy).predict(
            sequences, adapters=bool(reference), units=units, head=_HEAD
        )
        sums = np.bincount(completions, [output.sum().item() for output in outputs])
        for example, pair in zip(missing.values(), sums.reshape(-1, 2), strict=True):
            self._known(example)[:] = pair
        return np.array([self._known(example) for example in examples])

    def _known(self, example: Example) -> NDArray[np.float64]:
        """Return a view of the example's two cached reference logprobs, which are NaN until they are computed."""
        table, row = example.key
        return self.reference[table][row]


class OfflineLearner:
    """Makes one optimizer step on each batch of examples."""

    def __init__(
        self,
        recipe: OfflineRecipe,
        models: Models,
        loss: OfflineLoss,
        state: LearnerState,
        last_step: Callable[[int], int],
    ) -> None:
        self._optimizer, self._balance_coef = recipe.optimizer, recipe.algorithm.router_balance_coef
        self._policy, self._loss, self._state, self._last_step = models.policy, loss, state, last_step

    def learn(self, step: int, examples: Sequence[Example]) -> Metrics:
        """Take one optimizer step on `examples`, and return the metrics."""
        optimizer, done = self._optimizer, self._state.updates.get("policy", 0)
        batch = self._loss.batch_of(examples)
        if not done:  # the weights are still those on disk
            check_packing(self._policy, batch.sequences)
        updates = done + 1 + max(self._last_step(step) - step, 0)  # a skipped one is not made up for
        lr = optimizer.lr * share_of_peak(optimizer.schedule, done, optimizer.warmup_steps, updates)
        result = self._policy.forward_backward(batch, balance_coef=self._balance_coef)
        grad_norm = self._policy.optim_step(lr)
        metrics = self._policy.work_metrics(batch, result)
        metrics |= {"num_rows": len(examples), "tokens/response": metrics["tokens/predicted"]}
        if not self._state.count_update("policy", grad_norm):
            return metrics | {"nonfinite_updates": 1}
        return loss_metrics(result) | {"grad_norm": grad_norm, "lr": lr, "nonfinite_updates": 0} | metrics


def loss_metrics(result: PassResult) -> Metrics:
    """Return a pass's total loss, its terms, and the figures that the loss logs, such as accuracy."""
    return {"loss": sum(result.terms.values()), **result.terms, **result.sums}


def _flatten(examples: Sequence[Example]) -> tuple[list[TokenSequence], NDArray[np.int64]]:
    """Return all the examples' sequences, and for each the index of its completion, counted across all examples."""
    completions = [completion for example in examples for completion in example.completions]
    sizes = np.array([len(completion) for completion in completions], int)
    return [one for completion in completions for one in completion], np.repeat(np.arange(len(completions)), sizes)
