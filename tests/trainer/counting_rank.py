"""Run by the launcher: trains a recipe, and writes down the bytes that this rank was sent and the tokens it trained."""

import json
import os
import sys
from pathlib import Path

from torch.distributed import distributed_c10d

import rlhf
from rlhf.trainer.engine import ShardedModel

seen = {"bytes": 0, "tokens": 0}
unpickle, update = distributed_c10d._tensor_to_object, ShardedModel.update


def counting_unpickle(tensor, size, *rest):
    seen["bytes"] += int(size)
    return unpickle(tensor, size, *rest)


def counting_update(model, share, *rest):
    seen["tokens"] += sum(len(sequence.response) for work in share for sequence in work.sequences)
    return update(model, share, *rest)


distributed_c10d._tensor_to_object, ShardedModel.update = counting_unpickle, counting_update
run = rlhf.train(rlhf.load_recipe(json.loads(Path(sys.argv[-1]).read_text())))
(run / f"rank-{os.environ['RANK']}.json").write_text(json.dumps(seen))
