"""The parts, in the order in which they run."""

from dataclasses import dataclass

_OTHER_BUILD = "Install the versions in requirements/pinned.txt. If it still fails, report this output."
_EAGER = "Run `rlhf doctor quickstart train.compile=false`, and keep that key if it passes. " + _OTHER_BUILD


@dataclass(frozen=True)
class Part:
    name: str
    check: str  # `module:function` of this package. A name, so that a failed import is this part's failure alone.
    way_out: str
    needs_recipe: bool = False
    needs_devices: bool = True
    seconds: float = 600  # after which it counts as hung


PARTS = [
    Part("versions", "versions:check_versions", "Install rlhf again, in a fresh environment.", needs_devices=False),
    Part(
        "devices",
        "devices:check_devices",
        "Check that `nvidia-smi` shows every GPU, that PyTorch's CUDA is no newer than the driver's, and that "
        "machines reach each other. NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME choose the network.",
        seconds=300,
    ),
    Part(
        "collectives",
        "devices:check_collectives",
        "NCCL_DEBUG=INFO shows the links in use. Try NCCL_P2P_DISABLE=1, or NCCL_IB_DISABLE=1 between machines. "
        "A container needs --ipc=host or a larger --shm-size.",
        seconds=180,
    ),
    Part("attention", "attention:check_attention", f"On a GPU, kernels need a C compiler to build. {_OTHER_BUILD}"),
    Part("head", "head:check_head", _EAGER),
    Part("update-dp", "update:check_data_parallel", _EAGER),
    Part("update-sp", "update:check_sequence_parallel", f"Keep train.sequence_parallel=1. {_OTHER_BUILD}"),
    Part("checkpoint", "checkpoint:check_round_trip", f"Point TMPDIR at a sound disk with room. {_OTHER_BUILD}"),
    Part(
        "sandbox",
        "sandbox:check_sandbox",
        "It needs Linux 6.2 or later with Landlock enabled, and libseccomp. Or serve the code verifier on another "
        "machine, and give its url.",
        needs_devices=False,
    ),
    Part("family", "update:check_family", _EAGER, needs_recipe=True),
    Part(
        "weight-sync",
        "weight_sync:check_weight_sync",
        "With vLLM, try rollout.weight_sync=folder, and check that its version is the one that the `vllm` extra pins.",
        needs_recipe=True,
        seconds=1800,
    ),
    Part("disk", "resources:check_disk", "Choose another output_dir.", needs_recipe=True, needs_devices=False),
    Part(
        "descriptors",
        "resources:check_descriptors",
        "Raise `ulimit -n`, or lower rollout.prompts_per_step.",
        needs_recipe=True,
        needs_devices=False,
    ),
]
