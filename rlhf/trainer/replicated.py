"""Training without ZeRO: every rank holds the whole model, its float32 master weights and the optimizer's state.

One rank has nothing to partition, and ZeRO's hooks would cost the host about as much as the pass itself.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlhf.models.networks import Network
from rlhf.models.precision import round_into
from rlhf.runtime.topology import Topology


class Replicated:
    """A network that is whole on this rank, and the optimizer that trains it, if it has one."""

    def __init__(
        self,
        network: Network,
        topology: Topology,
        dtype: torch.dtype,
        make_optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] | None,
        max_grad_norm: float | None,
    ) -> None:
        self.run = self._network = network
        self._has_peers, self._max_grad_norm = topology.world_size > 1, max_grad_norm or math.inf
        network.cast_and_move(dtype, topology.device)
        self._masters: dict[nn.Parameter, nn.Parameter] = {}
        self._hooks = []
        for parameter in (parameter for parameter in network.parameters() if parameter.requires_grad):
            if self._has_peers:
                dist.broadcast(parameter.data, 0)  # LoRA starts at random
            if dtype == torch.float32:
                self._masters[parameter] = parameter
            else:
                self._masters[parameter] = nn.Parameter(parameter.data.float())
                self._hooks.append(parameter.register_post_accumulate_grad_hook(self._accumulate_in_float32))
        self.optimizer = make_optimizer(list(self._masters.values())) if make_optimizer else None

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of this rank's loss. The step adds up those of all ranks."""
        loss.backward()

    @torch.no_grad()
    def step(self) -> float:
        """Reduce, clip, apply and clear the gradient. Return its norm. If that is not finite, no weight changes."""
        assert self.optimizer is not None
        gradients = []
        for master in self._masters.values():
            if master.grad is None:  # or AdamW would skip it, unlike under ZeRO
                master.grad = torch.zeros_like(master)
            if self._has_peers:
                dist.all_reduce(master.grad)
            gradients.append(master.grad)
        # Row by row, since a CPU loses digits over one long sum in float32.
        row_norms = [torch.linalg.vector_norm(gradient, dim=-1).flatten() for gradient in gradients]
        norm = torch.cat(row_norms).double().norm().item()
        if math.isfinite(norm):
            if norm > self._max_grad_norm:
                torch._foreach_mul_(gradients, self._max_grad_norm / (norm + 1e-6))
            self.optimizer.step()
            for name, parameter in self._network.named_parameters():
                if (master := self._masters.get(parameter, parameter)) is not parameter:
                    round_into(parameter.view(-1), master.view(-1), self._network.rounding_key, name)
        self.optimizer.zero_grad()
        return norm

    def read(self, parameter: Any, moment: str | None) -> Tensor:
        """Return a trained parameter's whole float32 weight, or the AdamW state that `moment` names, such as "exp_avg".

        Every rank must call it. The result may be the live tensor, and not a copy.
        """
        assert self.optimizer is not None
        master = self._masters[parameter]
        return self.optimizer.state[master][moment] if moment else master.data

    def write(self, parameter: Any, moment: str | None, whole: Tensor) -> None:
        """Overwrite a trained parameter's float32 weight, or its AdamW state `moment`, with the unsharded `whole`.

        A bfloat16 network sees a new weight only after the next step.
        """
        self.read(parameter, moment).copy_(whole)

    def master_state(self) -> Any:
        """Return a container that holds the master weights, for offloading."""
        return list(self._masters.values())

    def gradient_buffers(self) -> Iterator[Any]:
        """Yield containers of the tensors that hold gradients, for offloading."""
        yield [master.grad for master in self._masters.values()]

    def release_prefetched(self) -> None:
        """Do nothing. In `Zero`, this drops the weights that stage 3 prefetched, on which a new gather would fail."""

    def close(self) -> None:
        """Remove the hooks, and drop the master weights."""
        for hook in self._hooks:
            hook.remove()
        self._masters.clear()

    def _accumulate_in_float32(self, parameter: Any) -> None:
        master, gradient, parameter.grad = self._masters[parameter], parameter.grad, None
        if master.grad is None:
            master.grad = gradient.to(torch.float32, memory_format=torch.contiguous_format)
        else:
            master.grad.add_(gradient)
