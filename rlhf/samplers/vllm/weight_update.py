"""The HTTP calls that take each vLLM server from its old weights to the new ones.

A server that fails any of them is dropped while still paused, so it never samples from half an update.
"""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from rlhf.config.recipe import Recipe
from rlhf.models.precision import compute_dtype
from rlhf.samplers.vllm.http_client import ADAPTER, Server, ServerFault
from rlhf.samplers.vllm.router import Router, on_each
from rlhf.samplers.vllm.transports import IpcHandle, ipc_update_fields

Content = Literal["merged", "base", "adapter"]
Bucket = list[tuple[str, Tensor]]


@dataclass(frozen=True)
class WeightUpdate:
    """Says which weights to send to vLLM (merged, base or adapter), and whether by stream or folder. It holds none."""

    content: Content
    streamed: bool
    as_bfloat16: bool = False  # a float32 trainer rounds without bias for a bfloat16 server

    @property
    def name(self) -> str:
        return f"{self.content}-bfloat16" if self.as_bfloat16 else self.content


def can_stream(backend: str | None, on_gpu: bool, shared_gpus: bool = False) -> bool:
    """Return whether the trainer can stream weights to a server that has this weight-transfer backend."""
    return backend == "gloo" or (backend == "nccl" and on_gpu) or (backend == "ipc" and shared_gpus)


def why_no_stream(backend: str | None) -> str:
    """Return the message for a server that cannot take the stream that the recipe demands."""
    return (
        f"rollout.weight_sync=stream, but its transfer backend is {backend or 'not set'}. Start it with "
        "--weight-transfer-config for nccl (trainer on GPUs) or gloo, or set rollout.weight_sync=auto"
    )


def describe(bucket: Bucket) -> dict[str, Any]:
    """Return the names, dtypes and shapes of a bucket's tensors, as /update_weights takes them."""
    return {
        "names": [name for name, _ in bucket],
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for _, tensor in bucket],
        "shapes": [list(tensor.shape) for _, tensor in bucket],
    }


async def _require_workers_in_step(server: Server) -> None:
    """Refuse a server of several workers that has failed a call, in this run or another, or has an update open.

    When a call fails in one worker, vLLM leaves the later workers' answers unread. From then on it takes their
    previous answer for the current one, so a call can return before they have made it, and hide their failure.
    """
    if server.info.workers == 1:
        return
    try:
        await server.ask_workers("check_health")  # a worker that lags gives this call's None to the next
        in_step = set(await server.ask_workers("has_incomplete_weight_update")) == {"False"}
    except ServerFault as fault:
        if fault.status != HTTPStatus.INTERNAL_SERVER_ERROR:
            raise
        in_step = False  # the unread answer was a failure
    if not in_step:
        raise ServerFault("it has several workers, and an earlier call failed or was cut short. Restart it")


async def _end_open_update(server: Server) -> None:
    """End an update that a killed run or a fault left open on a server of one worker."""
    if server.info.backend and await server.ask_workers("has_incomplete_weight_update") == ["True"]:
        with contextlib.suppress(ServerFault):  # the update ends even if vLLM finds it incomplete
            await server.post("/finish_weight_update")


class Updater:
    """Makes each call of an update on all servers at once. It runs on the router's loop.

    The order is `begin`, `prepare`, `connect`, `zero_new_servers`, `send` or `read_folder`, and `resume`.
    """

    def __init__(self, recipe: Recipe, router: Router, device: torch.device, shared_gpus: bool, sleeps: bool) -> None:
        """`sleeps` says that the servers are asleep whenever an update begins."""
        self._recipe, self._router, self._device, self._shared_gpus = recipe, router, device, shared_gpus
        self._sleeps = sleeps
        self._due: dict[Server, list[WeightUpdate]] = {}

    def receivers(self, update: WeightUpdate) -> list[Server]:
        """Return the servers that need `update` and have not failed."""
        return [server for server in self._router.alive if update in self._due[server]]

    def _takes_adapters(self, server: Server) -> bool:
        lora = self._recipe.model.lora
        return lora is not None and lora.rank <= server.info.adapter_rank

    async def begin(self, version: int, stream_fits: bool) -> list[WeightUpdate]:
        """Hold new requests, reconnect to dropped servers, pause all, and return the updates that they need, in order.

        `version` labels the coming weights. `stream_fits` is False if the GPU lacks the memory for a stream, so that
        `rollout.weight_sync=auto` uses folders.
        """
        self._router.hold()
        await on_each([server for server in self._router.servers if server.ready], Server.confirm)
        newcomers = [server for server in self._router.servers if not server.ready]
        for server in newcomers:
            server.fault = None
        await on_each(newcomers, Server.handshake)
        await on_each(self._new_servers(), _require_workers_in_step)
        await on_each(self._router.alive, functools.partial(self._pause, version, stream_fits))
        needed = {update for server in self._router.alive for update in self._due[server]}
        return sorted(needed, key=lambda update: (update.content == "adapter", *astuple(update)))

    async def _pause(self, version: int, stream_fits: bool, server: Server) -> None:
        wanted, backend = self._recipe.rollout.weight_sync, server.info.backend
        possible = can_stream(backend, self._device.type == "cuda", self._shared_gpus)
        if wanted == "stream" and not possible:
            raise ServerFault(why_no_stream(backend))
        streamed = wanted == "stream" or (wanted == "auto" and possible and stream_fits)
        if self._takes_adapters(server):
            base = [] if server.ready else [WeightUpdate("base", streamed)]
            self._due[server] = [*base, WeightUpdate("adapter", streamed=False)]
        else:
            as_bfloat16 = server.info.dtype == "bfloat16" and compute_dtype(self._recipe, self._device) == torch.float32
            self._due[server] = [WeightUpdate("merged", streamed, as_bfloat16)]
        if not self._sleeps:  # a sleeping server is paused already, with an empty cache
            # Requests in flight are frozen, and later go on from a cache that is computed anew.
            await server.post("/pause?mode=keep&clear_cache=true")
        await server.label(version)  # first, so that a restart at any later moment shows as a missing label

    async def prepare(self) -> None:
        """Make the paused servers ready to receive. If they slept, their weights take memory from here on."""
        if self._sleeps:
            await on_each(self._router.alive, lambda server: server.post("/wake_up?tags=weights"))
        await on_each(self._new_servers(), _end_open_update)

    def _new_servers(self) -> list[Server]:
        """Return the servers that are joining or returning in this update, and have not failed."""
        return [server for server in self._router.alive if not server.ready]

    def unconnected(self) -> list[Server]:
        """Return the new servers that need a stream."""
        return [server for server in self._new_servers() if self._due[server][0].streamed]

    async def connect(self, init_infos: dict[Server, dict[str, Any]]) -> None:
        """Have each server open its end of a stream. A broadcast group forms only once the trainer joins it too."""
        await on_each(
            init_infos, lambda server: server.post("/init_weight_transfer_engine", init_info=init_infos[server])
        )

    async def zero_new_servers(self) -> None:
        """Zero the weights of new servers, so that a tensor which the update skips shows in their logprobs.

        vLLM may skip one without an error, and the first update is often what the server already holds. A model with a
        vision or audio tower is left as it is if it gets a stream, which would not restore the tower.
        """
        keeping = [server for server in self.unconnected() if server.info.has_tower]
        zeroed = [server for server in self._new_servers() if server not in keeping]
        await on_each(zeroed, lambda server: server.post("/weight_checker", action="reset"))

    async def post(self, update: WeightUpdate, route: str) -> None:
        """Post to `route` on every server that receives `update`."""
        await on_each(self.receivers(update), lambda server: server.post(route))

    async def send(self, update: WeightUpdate, bucket: Bucket, handles: Sequence[IpcHandle]) -> None:
        """Have the update's receivers load one bucket: from the IPC `handles` if any, or else from its broadcast."""
        info = describe(bucket)
        if handles:
            info |= ipc_update_fields([tensor for _, tensor in bucket], handles)
        await on_each(self.receivers(update), lambda server: server.post("/update_weights", update_info=info))

    async def read_folder(self, update: WeightUpdate, folder: Path) -> None:
        """Have the update's receivers load its weights or adapter from `folder`."""

        async def read(server: Server) -> None:
            try:
                if update.content == "adapter":
                    await server.post(
                        "/v1/load_lora_adapter", lora_name=ADAPTER, lora_path=str(folder), load_inplace=True
                    )
                    server.model = ADAPTER
                else:
                    await server.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(folder)})
            except ServerFault as fault:
                needs = "It must serve the architecture of model.name and see that path, and may now need a restart"
                raise ServerFault(f"it did not load {folder}: {fault}. {needs}") from None

        await on_each(self.receivers(update), read)

    async def resume(self) -> None:
        """Let the servers generate again, and drop any that restarted during the update.

        Requests stay on hold until `Router.open`.
        """

        async def resume(server: Server) -> None:
            await server.post("/wake_up?tags=kv_cache" if self._sleeps else "/resume")
            await server.confirm()

        await on_each(self._router.alive, resume)

    async def sleep(self) -> None:
        """Put the servers to sleep, which frees their GPU memory for the trainer."""

        def level(server: Server) -> int:  # 1 keeps the weights in host memory, 2 forgets them
            has_its_base = server in self._due  # also during the probe, when it is not yet ready
            return 1 if has_its_base and self._takes_adapters(server) else 2

        self._router.hold()
        await on_each(self._router.alive, lambda server: server.post(f"/sleep?level={level(server)}"))
