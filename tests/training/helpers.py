from torch.utils._python_dispatch import TorchDispatchMode


class CountedOps(TorchDispatchMode):
    """Counts the ops that would launch a kernel, which views do not."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += not op.is_view and op.namespace != "profiler"
        return op(*args, **(kwargs or {}))
