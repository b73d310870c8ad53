"""What a CUDA GPU has room for. Batches, tiles and the loader all follow it."""

import torch


def free(device: torch.device) -> int | None:
    """The bytes that new tensors can take, with those that torch keeps for reuse. None off a CUDA GPU."""
    if device.type != "cuda":
        return None
    kept = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + kept
