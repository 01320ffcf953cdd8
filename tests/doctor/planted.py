"""`python -m tests.doctor.planted FAULTS PARTS [RECIPE ...]`: some of the doctor's parts, on a product with faults.

The doctor's child processes import this module again, as `__mp_main__`, and that is where the faults are planted.
"""

import dataclasses
import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

FAULTS, PARTS, *ARGUMENTS = (word for word in sys.argv[1:] if not word.startswith("--local_rank="))
IS_SECOND_RANK = os.environ.get("RANK") == "1"


def wrap(owner, name, replacement):
    """`replacement` takes the original first."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **keywords: replacement(original, *arguments, **keywords))


def alter_attention(change):
    """`change(scale, window, sequence group)` gives the scale and the window that are used."""
    from rlhf.models.kernels import attention

    def packed_attention(original, tree, device, group=None, *more, **keywords):
        attend = original(tree, device, group, *more, **keywords)
        return lambda query, key, value, layer, scale, window, *rest: attend(
            query, key, value, layer, *change(scale, window, group), *rest
        )

    wrap(attention, "packed_attention", packed_attention)


def install(name, version):
    folder = Path(tempfile.mkdtemp(), f"{name}-{version}.dist-info")
    folder.mkdir()
    (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    sys.path.insert(0, str(folder.parent))


def old_transformers():
    install("transformers", "5.9.0")


def other_library_on_one_rank():
    if IS_SECOND_RANK:
        install("peft", "99.0")


def no_process_group():
    sys.modules["deepspeed"] = None


def corrupt_all_to_all():
    import torch.distributed as dist

    def all_to_all(original, result, message):
        original(result, message)
        result[-1] += IS_SECOND_RANK

    wrap(dist, "all_to_all_single", all_to_all)


def wide_window():
    alter_attention(lambda scale, window, group: (scale, window and window + 1))


def wrong_scale_across_ranks():
    alter_attention(lambda scale, window, group: (scale if group is None else scale * 1.01, window))


def no_entropy_gradient():
    from rlhf.models.heads import LogprobHead

    wrap(LogprobHead, "forward", lambda original, head, hidden, targets, options: original(head, hidden, targets))


def one_wrong_gradient():
    from rlhf.models.networks import Network

    def build(original, network, *arguments, **keywords):
        original(network, *arguments, **keywords)
        network.model.layers[1].self_attn.k_norm.weight.register_hook(lambda gradient: gradient * 1.01)

    wrap(Network, "__init__", build)


def forgotten_moment():
    from rlhf.trainer import snapshot

    snapshot.MOMENTS = snapshot.MOMENTS[:1]


def no_confinement():
    from reward_server.sandbox import launcher
    from tests.doctor import unconfined

    launcher.setup = unconfined.setup


def no_landlock():
    sys.modules["landlock"] = None


def no_compiler():
    os.environ.update(DS_ACCELERATOR="cpu", CXX="no-such-compiler", TORCHINDUCTOR_CACHE_DIR=tempfile.mkdtemp())


def stale_weights():
    from rlhf.trainer.weights import PolicyWeights

    first = {}

    def stale(original, *arguments, **keywords):
        return ((name, first.setdefault(name, weight.clone())) for name, weight in original(*arguments, **keywords))

    for method in ("named_weights", "module_weights"):
        wrap(PolicyWeights, method, stale)


def accidents():
    """The second rank raises, is killed, and raises inside the trainer, each while the first is at work."""
    import torch.distributed as dist

    from rlhf.trainer.engine import ShardedModel

    def fail(*_, **__):
        raise ZeroDivisionError("planted \x1b[2J")

    if IS_SECOND_RANK:
        dist.all_to_all_single = ShardedModel.forward_backward = fail
        alter_attention(lambda *_: os.kill(os.getpid(), signal.SIGKILL))


def failure_beside_a_stuck_rank():
    """The second rank raises while the first is in a collective that never returns, as NCCL's may not."""
    from rlhf.trainer.engine import ShardedModel

    def fail_or_block(*_):
        if os.environ["RANK"] == "1":  # rank 0 sends this function by value, with its own IS_SECOND_RANK
            raise ZeroDivisionError("planted")
        threading.Event().wait()

    ShardedModel.forward_backward = fail_or_block


def killed_in_a_job():
    from rlhf.trainer.engine import ShardedModel

    if IS_SECOND_RANK:
        ShardedModel.forward_backward = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def no_memory():
    """As when another process holds the GPU: the first large allocation of each part fails."""
    import torch

    from rlhf.models.heads import LogprobHead

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB.")

    LogprobHead.forward = fail


def hang():
    from reward_server.sandbox.runner import Sandbox

    Sandbox.run = lambda *_: time.sleep(3600)


if __name__ == "__mp_main__":
    for fault in filter(None, FAULTS.split(",")):
        globals()[fault]()
elif __name__ == "__main__":
    from rlhf import cli
    from rlhf.doctor import parts

    # `NAME:SECONDS` shortens a part's time limit.
    limits = dict(word.partition(":")[::2] for word in PARTS.split(","))
    parts.PARTS[:] = [
        dataclasses.replace(part, timeout_seconds=float(limits[part.name] or part.timeout_seconds))
        for part in parts.PARTS
        if part.name in limits
    ]
    sys.exit(cli.main(["doctor", *ARGUMENTS]))
