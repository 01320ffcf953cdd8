"""Advice for a part that ran out of memory, which its usual advice and the trainer's would both miss."""

import re
from dataclasses import replace

from rlhf.doctor.findings import Finding, Status
from rlhf.runtime.errors import OUT_OF_MEMORY_ADVICE

# The words of PyTorch, CUDA, NCCL, cuBLAS, cuDNN, Python and vLLM.
_SYMPTOMS = re.compile(
    r"out of memory|can't allocate memory|_STATUS_ALLOC_FAILED|MemoryError|Free memory on device|No available memory"
)
_ADVICE = (
    "The doctor's models are tiny, so another process probably holds the memory. `nvidia-smi` lists those on a GPU, "
    "and `top` those on the host. End it, or choose free GPUs with CUDA_VISIBLE_DEVICES."
)


def explain_out_of_memory(finding: Finding) -> Finding:
    """Replace a failure's advice if its cause is a lack of memory."""
    if finding.status != Status.FAILED or not _SYMPTOMS.search(f"{finding.text}\n{finding.traceback}"):
        return finding
    return replace(finding, text=finding.text.replace(f" {OUT_OF_MEMORY_ADVICE}", ""), way_out=_ADVICE, traceback="")
