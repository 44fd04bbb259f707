"""Simulate a GPU with torch's meta device, whose tensors have a shape and a device but no values."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stancelab.backend import device

aten = torch.ops.aten
TRANSFER_OPERATORS = {aten.copy_, aten._to_copy}
INDEX_OPERATORS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
"""A GPU accepts their indices from the host."""


class PlacementChecker(TorchDispatchMode):
    """Fails on an operator that mixes devices, as CUDA would, or that has float64 on the device, as MPS would.

    A tensor that is read from the device is all ones.
    """

    def __init__(self):
        super().__init__()
        self.device_operators = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, packet = kwargs or {}, operator.overloadpacket
        if torch.is_inference_mode_enabled():  # In this mode, composite operators such as `to` arrive whole.
            with self:
                if (output := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return output
        operands = [args[0], args[2:]] if packet in INDEX_OPERATORS else [args, kwargs]
        tensors = [leaf for leaf in tree_leaves(operands) if isinstance(leaf, torch.Tensor)]
        if not any(tensor.is_meta for tensor in tensors):
            assert not any(getattr(leaf, "is_meta", False) for leaf in tree_leaves(args)), f"{operator} mixes devices"
            return self._check_dtypes(operator, operator(*args, **kwargs))
        self.device_operators.add(packet.__name__)
        host_shapes = [tensor.shape for tensor in tensors if tensor.is_cpu and tensor.dim()]
        assert packet in TRANSFER_OPERATORS or not host_shapes, f"{operator} mixes devices: {host_shapes} on the host"
        if packet is aten._local_scalar_dense:
            return torch.ones((), dtype=args[0].dtype).item()
        if packet is aten._to_copy and kwargs.get("device") == torch.device("cpu"):
            assert kwargs.get("dtype") != torch.float64, "MPS cannot convert to float64 while it copies"
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        return self._check_dtypes(operator, operator(*args, **kwargs))

    @staticmethod
    def _check_dtypes(operator, output):
        for tensor in tree_leaves(output):
            assert not (getattr(tensor, "is_meta", False) and tensor.dtype == torch.float64), f"{operator} is float64"
        return output


@contextmanager
def use_meta_device(monkeypatch):
    """Make stancelab select the meta device, and yield the `PlacementChecker` that watches it."""
    # It replaces the function's body, since modules import it by name.
    monkeypatch.setattr(device.get_device, "__code__", (lambda: torch.device("meta")).__code__)
    monkeypatch.setattr(torch, "autocast", lambda _, *args, **kwargs: torch.amp.autocast("cpu", enabled=False))
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda optimizer: None)  # It has no fused kernel for this device.
    with PlacementChecker() as checker:
        yield checker
