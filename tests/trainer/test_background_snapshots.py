"""Whether the copies of all the ranks on a machine fit in its memory."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from rlhf.runtime.topology import connect
from rlhf.trainer import background_snapshots

GIB = 2**30


def model_of(gib, topology):
    """Stands for a model whose float32 weights and two moments take `gib`, in tensors of a quarter each."""
    network = torch.nn.ParameterList(torch.empty(GIB // 16, device="meta") for _ in range(gib * 4 // 3))
    return SimpleNamespace(network=network, topology=topology, optimizer=SimpleNamespace(state={0: {"exp_avg": None}}))


@pytest.mark.parametrize(
    ("sizes", "world_size", "local_size", "device", "least_free"),
    [
        ([96], 8, 8, "cuda", 2 * 96),
        ([96], 32, 8, "cuda", 2 * 24),
        ([96, 48], 8, 8, "cuda", 2 * (96 + 48)),
        ([96], 8, None, "cuda", 2 * 96),
        ([3], 2, 2, "cpu", 2 * 3 + 2 * 5),  # each rank's step takes 5 GiB more than it holds now
    ],
    ids=["one-node", "four-nodes", "with-a-critic", "launcher-does-not-say", "cpu"],
)
def test_a_machines_copies_take_at_most_half_its_free_memory(
    monkeypatch, sizes, world_size, local_size, device, least_free
):
    topology = replace(connect(1), world_size=world_size, local_size=local_size or 1, device=torch.device(device))
    snapshots = background_snapshots.BackgroundSnapshots(topology, {gib: model_of(gib, topology) for gib in sizes})
    monkeypatch.setattr(background_snapshots, "local_ranks", lambda: local_size)
    monkeypatch.setattr(background_snapshots, "bytes_below_peak", lambda: 5 * GIB)
    for free, fits in ((least_free, True), (least_free - 1, False)):
        monkeypatch.setattr(background_snapshots, "free_host_bytes", lambda free=free: free * GIB)
        assert snapshots.fits_in_memory() == fits
