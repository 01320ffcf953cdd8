"""A `gloo` weight-transfer backend, so that vLLM on a CPU takes weights by the same routes as NCCL on a GPU.

This runs inside vLLM and imports nothing of rlhf. With its folder on PYTHONPATH:

    vllm serve MODEL --worker-extension-cls rlhf_gloo.Extension --weight-transfer-config '{"backend": "gloo"}'
"""

import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finish_reload, start_reload


@dataclass
class InitInfo:
    master_address: str
    master_port: int
    world_size: int
    timeout: float


@dataclass
class UpdateInfo:
    names: list[str]
    dtype_names: list[str]
    shapes: list[list[int]]


class GlooEngine(WeightTransferEngine):
    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    group: Any = None

    def init_transfer_engine(self, info: InitInfo) -> None:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout = timedelta(seconds=info.timeout)
        with socket.socket(type=socket.SOCK_DGRAM) as route:  # finds our address as the trainer reaches it
            route.connect((info.master_address, info.master_port))
            options._devices = [gloo.create_device(hostname=route.getsockname()[0])]
        parallel = self.parallel_config
        rank = 1 + parallel.data_parallel_index * parallel.world_size + parallel.rank
        store = dist.TCPStore(info.master_address, info.master_port, timeout=options._timeout)
        self.group = gloo(store, rank, info.world_size, options)

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))  # the base class would wait for an accelerator

    def receive_weights(self, info: UpdateInfo) -> None:
        weights = []
        for name, dtype, shape in zip(info.names, info.dtype_names, info.shapes, strict=True):
            weights.append((name, torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")))
            self.group.broadcast(weights[-1][1], 0).wait()
        self.model.load_weights(weights)

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        self.group = None


class Extension:
    """Naming this class makes each worker import the module."""


WeightTransferEngineFactory.register_engine("gloo", GlooEngine)
