"""Counts the work that code gives a device, without timing it."""

from collections import Counter

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Operators(TorchDispatchMode):
    """Records each operator that is not a view: its calls, and the bytes of the tensors that it takes and returns."""

    def __init__(self):
        super().__init__()
        self.calls, self.bytes = Counter(), Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        name = operator.overloadpacket.__name__
        if not operator.is_view and name != "_unsafe_view" and "empty" not in name:
            tensors = [leaf for leaf in tree_leaves((arguments, result)) if isinstance(leaf, Tensor)]
            self.calls[name] += 1
            self.bytes[name] += sum(tensor.numel() * tensor.itemsize for tensor in tensors)
        return result
