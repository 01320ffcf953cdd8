"""A batch of examples as the engine takes it: sequences, and a loss over them."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rlhf.algorithms.offline import PairInputs, dpo_loss, reward_model_loss, sft_loss
from rlhf.config.offline import OfflineAlgorithmConfig
from rlhf.trainer.dispatch import Dispatcher, Objective, Update
from rlhf.trainer.model_set import Models
from rlhf.types import Example, TokenSequence

Sums = dict[str, NDArray[np.float64]]  # [rows, 2] by the table's fingerprint; NaN until a row is computed


class Objectives:
    """On rank 0. `reference` holds DPO's reference logprobs, so that no row's are computed twice."""

    def __init__(self, config: OfflineAlgorithmConfig, models: Models, reference: Sums) -> None:
        self.ranks = Dispatcher([models.policy, *models.others])
        self._config, self._models, self._reference = config, models, reference

    def of(self, examples: Sequence[Example]) -> Objective:
        sequences, completions = _laid_out(examples)
        tokens = np.array([[sum(one.length for one in side) for side in example.sides] for example in examples])
        if not self._config.spec.reads_pairs:
            all_tokens = int(tokens.sum())
            return Objective(sequences, lambda _: all_tokens, sft_loss)
        reference = self._reference_of(examples) if self._config.needs_reference else np.zeros(tokens.shape)
        margins = np.array([example.margin for example in examples])

        def inputs_of(members: list[int]) -> PairInputs:
            pairs, places = np.unique(completions[members] // 2, return_inverse=True)
            return PairInputs(
                lengths=[sequences[index].length for index in members],
                completions=(2 * places + completions[members] % 2).tolist(),
                tokens=tokens[pairs],
                reference=reference[pairs],
                margins=margins[pairs],
                all_pairs=len(examples),
                all_chosen_tokens=int(tokens[:, 0].sum()),
            )

        loss = functools.partial(reward_model_loss if self._config.spec.scores else dpo_loss, config=self._config)
        return Objective(sequences, inputs_of, loss, units=(completions // 2).tolist())

    def _reference_of(self, examples: Sequence[Example]) -> NDArray[np.float64]:
        missing = {example.key: example for example in examples if np.isnan(self._known(example)).any()}
        sequences, completions = _laid_out(list(missing.values()))
        reference = self._models.reference  # with none, it is the policy without its adapters
        units = (completions // 2).tolist()  # as in the policy's pass, so that the two round alike
        outputs = self.ranks.predict(reference or self._models.policy, sequences, bool(reference), units)
        sums = np.bincount(completions, [output.sum().item() for output in outputs])
        for example, pair in zip(missing.values(), sums.reshape(-1, 2), strict=True):
            self._known(example)[:] = pair
        return np.array([self._known(example) for example in examples])

    def _known(self, example: Example) -> NDArray[np.float64]:
        table, row = example.key
        return self._reference[table][row]


def figures(update: Update) -> dict[str, float]:
    return {"loss": sum(update.terms.values()), **update.terms, **update.sums}


def _laid_out(examples: Sequence[Example]) -> tuple[list[TokenSequence], NDArray[np.int64]]:
    """Every sequence, and the number of the completion that each is of."""
    sides = [side for example in examples for side in example.sides]
    return [one for side in sides for one in side], np.repeat(
        np.arange(len(sides)), np.array(list(map(len, sides)), int)
    )
