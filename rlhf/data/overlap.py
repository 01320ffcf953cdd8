"""Checks a training run's held-out sets against its training data."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from rlhf.data.sources import TRAIN_SPLITS
from rlhf.data.store import RowStore
from rlhf.runtime.errors import InputError
from rlhf.runtime.text import printable

log = logging.getLogger(__name__)


def check_held_out(training: Sequence[RowStore], held_out: Mapping[str, RowStore]) -> None:
    """Refuse a set that fell back on a train split, and log how many rows of each set are also trained on."""
    for name, table in held_out.items():
        if table.split in TRAIN_SPLITS and not table.source.split:
            path = table.source.path
            raise InputError(
                f"data.eval: {path} has only a train split, so it holds no held-out rows. Name other rows or, to score "
                f"these anyway, write {{path: {path}, split: train}}."
            )
        shared = np.zeros(len(table), bool)
        for trained in training:
            shared |= np.isin(table.keys, trained.keys)
        if count := int(shared.sum()):
            log.warning(
                "%d of the %d held-out rows of %s are also in data.train, such as %s. They are still scored.",
                count, len(table), printable(name), printable(table.origin(int(shared.argmax()))),
            )  # fmt: skip
