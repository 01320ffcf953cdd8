"""The HTTP calls that take each vLLM server from its old weights to the new ones.

A server that fails any of them is dropped while still paused, so it never samples from half an update.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal

import anyio
import torch
from torch import Tensor

from rlhf.config.recipe import Recipe
from rlhf.models.precision import compute_dtype
from rlhf.runtime.event_loop import on_thread
from rlhf.samplers.vllm.http_client import ADAPTER, Server, ServerFault
from rlhf.samplers.vllm.router import Router, on_each
from rlhf.samplers.vllm.transports import Channel, GlooChannel, IpcHandle, NcclChannel, ipc_update_fields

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
    """Updates all servers at once, on the router's loop: `begin`, `prepare`, `send` or `read_folder`, `resume`."""

    def __init__(self, recipe: Recipe, router: Router, device: torch.device, shared_gpus: bool, sleeps: bool) -> None:
        """`sleeps` says that the servers are asleep whenever an update begins."""
        self._recipe, self._router, self._device, self._shared_gpus = recipe, router, device, shared_gpus
        self._sleeps = sleeps
        self._channels: dict[Server, Channel] = {}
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
        self.disconnect(newcomers)
        for server in newcomers:
            server.fault = None
        await on_each(newcomers, Server.handshake)
        await on_each([server for server in self._router.alive if not server.ready], _require_workers_in_step)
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
        """Make the paused servers ready to receive. If they slept, their weights take memory from here on.

        A new server's weights are zeroed, so that a tensor which the update skips shows in its logprobs.
        That is left out when streaming to a model with a vision or audio tower.
        """
        await on_each(self._router.alive, self._prepare)
        self._disconnect_the_dropped()

    async def _prepare(self, server: Server) -> None:
        if self._sleeps:
            await server.post("/wake_up?tags=weights")
        if server.ready:
            return
        await _end_open_update(server)
        streamed = self._due[server][0].streamed
        if streamed:
            await self._connect(server)
        # vLLM may skip a tensor without an error. The first update is often what the server already holds, so the probe
        # sees a skipped tensor only if it was zeroed. A stream would not restore a tower.
        if not (streamed and server.info.has_tower):
            await server.post("/weight_checker", action="reset")

    async def _connect(self, server: Server) -> None:
        if server.info.backend == "ipc":
            await server.post("/init_weight_transfer_engine", init_info={"packed": True})
            return
        channel: Channel
        try:
            if server.info.backend == "nccl":
                channel = NcclChannel(server.info.workers, self._device)
            else:
                channel = GlooChannel(server.url, server.info.workers, self._recipe.rollout.vllm.timeout)
        except (OSError, RuntimeError) as error:
            raise ServerFault(f"no weight stream can be opened: {error}. Try rollout.weight_sync=folder") from None
        self._channels[server] = channel
        await on_each(
            [server],
            lambda _: server.post("/init_weight_transfer_engine", init_info=channel.init_info),
            lambda _: self._in_thread(channel.join),
        )

    async def _in_thread(self, transfer: Callable[[], None]) -> None:
        try:
            await on_thread(transfer, self._recipe.rollout.vllm.timeout)
        except (RuntimeError, TimeoutError) as error:
            await anyio.sleep(1)  # the server's own answer, if one comes, says more
            raise ServerFault(f"the weight stream broke: {error}") from None

    def disconnect(self, servers: Iterable[Server]) -> None:
        """Close the broadcast channels to these servers."""
        for server in servers:
            if channel := self._channels.pop(server, None):
                channel.close()

    def _disconnect_the_dropped(self) -> None:
        """Close the channels of dropped servers. A broadcast that waits for one would stall the trainer's GPU."""
        self.disconnect(server for server in self._router.servers if server.fault is not None)

    async def post(self, update: WeightUpdate, route: str) -> None:
        """Post to `route` on every server that receives `update`."""
        await on_each(self.receivers(update), lambda server: server.post(route))

    async def send(self, update: WeightUpdate, bucket: Bucket, handles: Sequence[IpcHandle]) -> None:
        """Send one bucket of tensors to the update's receivers: by the IPC `handles` if any, or else by broadcast."""
        tensors = [tensor for _, tensor in bucket]
        info = describe(bucket)
        if handles:
            info |= ipc_update_fields(tensors, handles)

        async def broadcast(server: Server) -> None:
            if channel := self._channels.get(server):
                await self._in_thread(functools.partial(channel.send, tensors))

        await on_each(
            self.receivers(update), lambda server: server.post("/update_weights", update_info=info), broadcast
        )
        self._disconnect_the_dropped()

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
