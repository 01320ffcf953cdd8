"""The doctor's list of parts, what each part's check is given, and the finding that it returns."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from rlhf.config.recipe import AnyRecipe


@dataclass(frozen=True)
class Part:
    """The description of one of the doctor's checks, which becomes one line of its report.

    `check` names a function that takes a `PartContext` and returns a `Finding`. It runs on every rank, unless `is_job`.
    """

    name: str
    check: str  # `module:function` in this package. It is a name so that a failed import fails only this part.
    advice: str  # shown if it fails
    needs_recipe: bool = False
    needs_devices: bool = True
    is_job: bool = False  # the check runs on rank 0 alone, and also takes the job's `Ranks`
    timeout_seconds: float = 600


@dataclass(frozen=True)
class PartContext:
    """The argument of a doctor's check: the user's recipe, if any, and a scratch folder's path, shared by all ranks.

    The folder is not created for the check.
    """

    recipe: AnyRecipe | None
    folder: Path


class Status(IntEnum):
    """The verdict of one of the doctor's checks, ordered from best to worst."""

    SKIPPED = 0
    OK = 1
    WARNING = 2
    FAILED = 3


@dataclass(frozen=True)
class Finding:
    """The result of one of the doctor's checks on one rank: its verdict, and the text and advice to print."""

    status: Status
    text: str
    advice: str | None = None  # if None, a failure gets its part's advice
    traceback: str = ""


@dataclass(frozen=True)
class Comparison:
    """The error of one computed value against its expected value, and the largest error that passes."""

    kind: str  # such as a dtype; the report shows the largest error of each kind
    subject: str  # what was compared
    error: float
    limit: float

    @property
    def times_limit(self) -> float:
        """The error as a multiple of the limit. It is infinite for a NaN, and for any error where none is allowed."""
        if math.isnan(self.error) or (self.error and not self.limit):
            return math.inf
        return self.error / self.limit if self.error else 0.0


def summarize(title: str, comparisons: Iterable[Comparison]) -> Finding:
    """Return a failure that names the error furthest over its limit, or else OK with the largest error of each kind.

    A NaN fails. `title` starts the text of an OK, and a failure does not show it.
    """
    comparisons = list(comparisons)
    if failed := [each for each in comparisons if each.times_limit > 1]:
        worst = max(failed, key=lambda each: each.times_limit)
        return Finding(
            Status.FAILED,
            f"{worst.kind}: {worst.subject} is off by {worst.error:.1e}, and the limit is {worst.limit:.0e} "
            f"({len(failed)} of {len(comparisons)} comparisons fail)",
        )
    largest: dict[str, float] = {}
    for each in comparisons:
        largest[each.kind] = max(each.error, largest.get(each.kind, 0.0))
    return Finding(Status.OK, f"{title}: " + ", ".join(f"{kind} {error:.1e}" for kind, error in largest.items()))


_PIN_VERSIONS = "Install the versions in requirements/pinned.txt. If it still fails, report this output."
_TRY_EAGER = f"Run `rlhf doctor quickstart train.compile=false`, and keep that key if it passes. {_PIN_VERSIONS}"

PARTS = [
    Part("versions", "installation_checks:check_versions", "Install rlhf again, in a fresh environment.",
         needs_devices=False),
    Part("devices", "device_checks:check_devices",
         "Check that `nvidia-smi` shows every GPU, that PyTorch's CUDA is no newer than the driver's, and that "
         "machines reach each other. NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME choose the network.",
         timeout_seconds=300),
    Part("collectives", "device_checks:check_collectives",
         "NCCL_DEBUG=INFO shows the links in use. Try NCCL_P2P_DISABLE=1, or NCCL_IB_DISABLE=1 between machines. "
         "A container needs --ipc=host or a larger --shm-size.",
         timeout_seconds=180),
    Part("attention", "kernel_checks:check_attention",
         f"On a GPU, kernels need a C compiler to build. {_PIN_VERSIONS}"),
    Part("head", "kernel_checks:check_head", _TRY_EAGER),
    Part("decoding", "decoding_check:check_decoding", _TRY_EAGER),
    Part("update-dp", "training_checks:check_data_parallel", _TRY_EAGER, is_job=True),
    Part("update-sp", "training_checks:check_sequence_parallel", f"Keep train.sequence_parallel=1. {_PIN_VERSIONS}",
         is_job=True),
    Part("checkpoint", "training_checks:check_resume",
         f"Point TMPDIR at a working disk with free space. {_PIN_VERSIONS}",
         is_job=True),
    Part("sandbox", "installation_checks:check_sandbox",
         "It needs Linux 6.2 or later with Landlock enabled, and libseccomp. Or serve the code verifier on another "
         "machine, and give its url.",
         needs_devices=False),
    Part("family", "training_checks:check_family", _TRY_EAGER, needs_recipe=True, is_job=True),
    Part("weight-sync", "training_checks:check_weight_sync",
         "With vLLM, try rollout.weight_sync=folder, and check that its version is the one that the `vllm` extra pins.",
         needs_recipe=True, is_job=True, timeout_seconds=1800),
    Part("disk", "resource_checks:check_disk", "Choose another output_dir.", needs_recipe=True, needs_devices=False),
    Part("descriptors", "resource_checks:check_descriptors", "Raise `ulimit -n`, or lower rollout.prompts_per_step.",
         needs_recipe=True, needs_devices=False),
]  # fmt: skip
