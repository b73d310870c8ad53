"""A device that is not the CPU, although the CPU computes for it. Importing this changes torch for good.

As on a GPU, an op fails if its tensors lie on both sides, and so does `.numpy()`. The kernels are the CPU's.
"""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("card")
torch.card.get_amp_supported_dtype = lambda: [torch.float16]
CARD, aten = torch.device("card", 0), torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class OnCard(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        self = Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=CARD
        )
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, op, _, args=(), kwargs=None):
        return run(op, args, kwargs or {})

    def tolist(self):
        return self.held.tolist()

    def untyped_storage(self):
        return self.held.untyped_storage()


def run(op, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    inputs_there = any(isinstance(tensor, OnCard) for tensor in tensors)
    there = kwargs["device"].type == CARD.type if kwargs.get("device") else inputs_there
    if not (inputs_there or there):
        return op(*args, **kwargs)
    if op.overloadpacket in INDEXING:  # The host may index the card, but not the reverse.
        tensors = [args[0], *args[2:3]]
    on_host = any(not isinstance(tensor, OnCard) and tensor.dim() for tensor in tensors)
    if inputs_there and on_host and op is not aten.copy_.default:
        raise RuntimeError(f"{op} has tensors on the card and on the CPU")
    held, settings = tree_map_only(OnCard, lambda tensor: tensor.held, (args, kwargs))
    result = op(*held, **settings | ({"device": torch.device("cpu")} if kwargs.get("device") else {}))
    if op._schema.is_mutable and result is held[0] and not isinstance(args[0], OnCard):
        return result
    result = tree_map_only(Tensor, OnCard, result) if there else result
    return return_and_correct_aliasing(op, args, kwargs, result) if there and inputs_there else result


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        return run(op, args, kwargs or {})


class Lists(TorchFunctionMode):
    """torch turns these into tensors where no dispatch mode sees it."""

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.tensor and kwargs.get("device") == CARD:
            return function(*args, **kwargs | {"device": "cpu"}).to(CARD)
        if function is Tensor.new_tensor:
            return torch.tensor(args[1], dtype=args[0].dtype).to(args[0].device)
        if function is Tensor.__getitem__ and isinstance(args[0], OnCard):
            keys = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = args[0], tuple(torch.tensor(key) if isinstance(key, list) else key for key in keys)
        return function(*args, **kwargs)


@contextmanager
def as_only_device():
    with (
        mock.patch("segcli.devices.pick", lambda name="auto": CARD),
        mock.patch("segcli.gpu_memory.free", lambda device: 10**9 if device == CARD else None),
        torch.autograd.set_multithreading_enabled(False),
        Factories(),
        Lists(),
    ):
        yield
