"""A stand-in for a CUDA graph on a CPU, with the same blindness to Python and to tensors that have moved."""

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# On a GPU each of these waits for the device or copies from the host, which aborts a capture.
UNCAPTURABLE = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "bincount", "lift_fresh"}


class OperatorRecorder(TorchDispatchMode):
    """A `Recorder` that notes each operator with its very tensors, and replays those and no Python."""

    def __init__(self):
        super().__init__()
        self.recordings = self.replays = 0
        self.clear()

    def record(self, function):
        self.clear()
        self.recordings += 1
        with self:
            self.result = function()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.overloadpacket.__name__ in UNCAPTURABLE:
            raise RuntimeError(f"{operator} is not permitted when stream is capturing")
        result = operator(*arguments, **keywords or {})
        self.calls.append((operator, arguments, keywords or {}, result))
        return result

    def replay(self):
        self.replays += 1
        for operator, arguments, keywords, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*arguments, **keywords)), strict=True):
                if isinstance(old, Tensor) and old is not new and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return self.result

    def clear(self):
        self.calls, self.result = [], None
