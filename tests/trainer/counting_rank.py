"""Run by the launcher: trains a recipe, and writes down the bytes that this rank was sent and the tokens it trained."""

import functools
import json
import os
import sys
from pathlib import Path

from torch.distributed import distributed_c10d

import rlhf
from rlhf.runtime.command_loop import Link
from rlhf.trainer.engine import ShardedModel

seen = {"bytes": 0, "tokens": 0}
unpickle, receive, forward_backward = distributed_c10d._tensor_to_object, Link.receive, ShardedModel.forward_backward


def counting_unpickle(tensor, size, *rest):
    seen["bytes"] += int(size)
    return unpickle(tensor, size, *rest)


def counting_receive(link):
    kind, payload = receive(link)
    seen["bytes"] += len(payload)
    return kind, payload


@functools.wraps(forward_backward)  # so that a command names it, and each rank counts in its own `seen`
def counting_forward_backward(model, share, *rest):
    seen["tokens"] += sum(len(sequence.response) for work in share for sequence in work.sequences)
    return forward_backward(model, share, *rest)


distributed_c10d._tensor_to_object, Link.receive = counting_unpickle, counting_receive
ShardedModel.forward_backward = counting_forward_backward
run = rlhf.train(rlhf.load_recipe(json.loads(Path(sys.argv[-1]).read_text())))
(run / f"rank-{os.environ['RANK']}.json").write_text(json.dumps(seen))
