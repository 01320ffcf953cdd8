"""The buffer that servers on the trainer's GPUs open, under the allocator settings that users give. Needs no vLLM."""

import json
import os
import subprocess
import sys

import pytest
import torch

from rlhf.samplers.vllm import transports

EXPANDABLE = "max_split_size_mb:512,expandable_segments:True"

TRAINER = """
import json, os, subprocess, sys, torch
from rlhf.samplers.vllm import transports

def is_expandable(tensor):
    segments = torch.cuda.memory_snapshot()
    [home] = [each for each in segments if 0 <= tensor.data_ptr() - each["address"] < each["total_size"]]
    return home["is_expandable"]

device = torch.device("cuda", 0)
tensors = [torch.arange(7, dtype=torch.bfloat16, device=device), torch.arange(2.0**20, device=device)]
torch.empty(2**26, dtype=torch.uint8, device=device)  # leaves a free expandable block that would hold the buffer
buffer = transports.pack_for_ipc(tensors, device)
handles = transports.ipc_update_fields(tensors, [transports.ipc_handle(buffer)])["ipc_handles_pickled"]
as_a_server = {name: value for name, value in os.environ.items() if name not in transports.ALLOCATOR_VARIABLES}
subprocess.run([sys.executable, "-c", sys.argv[1], handles], env=as_a_server, check=True)
later = torch.empty(2**27, dtype=torch.uint8, device=device)
split_size = torch.cuda.memory._snapshot()["allocator_settings"]["max_split_size"]
print(json.dumps([is_expandable(tensors[1]), is_expandable(buffer), is_expandable(later), split_size]))
"""

WORKER = """
import base64, pickle, sys, torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor

arguments = pickle.loads(base64.b64decode(sys.argv[1]))[str(torch.cuda.get_device_properties(0).uuid)]
received = rebuild_cuda_tensor(*arguments).cpu()
assert torch.equal(received[:14].view(torch.bfloat16), torch.arange(7, dtype=torch.bfloat16))
assert torch.equal(received[16:].view(torch.float32), torch.arange(2.0**20))
"""


@pytest.mark.gpu
@pytest.mark.parametrize("variable", transports.ALLOCATOR_VARIABLES)
def test_another_process_reads_the_buffer_under_expandable_segments(variable):
    plain = {name: value for name, value in os.environ.items() if name not in transports.ALLOCATOR_VARIABLES}
    result = subprocess.run(
        [sys.executable, "-c", TRAINER, WORKER],
        env=plain | {variable: EXPANDABLE},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == [True, False, True, 512 * 2**20]


@pytest.mark.parametrize(
    ("settings", "during"),
    [
        (EXPANDABLE, "max_split_size_mb:512,expandable_segments:False"),
        ("expandable_segments: True, max_split_size_mb:512", "expandable_segments:False, max_split_size_mb:512"),
        ("max_split_size_mb:512", "max_split_size_mb:512"),
    ],
)
def test_only_the_buffer_is_allocated_without_expandable_segments(monkeypatch, settings, during):
    current, seen, allocate = [settings], [], torch.empty
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", current.append)
    monkeypatch.delattr(torch._C, "_accelerator_getAllocatorSettings", raising=False)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", settings)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "garbage_collection_threshold:0.5")

    def out_of_memory_the_second_time(*arguments, **options):
        seen.append(current[-1])
        if len(seen) == 2:
            raise torch.OutOfMemoryError
        return allocate(*arguments, **options)

    monkeypatch.setattr(torch, "empty", out_of_memory_the_second_time)
    transports.pack_for_ipc([torch.ones(3)], torch.device("cpu"))
    assert current[-1] == settings
    with pytest.raises(torch.OutOfMemoryError):
        transports.pack_for_ipc([torch.ones(3)], torch.device("cpu"))
    assert (seen, current[-1]) == ([during, during], settings)
