"""A model with its optimiser: one step of learning, and the state that continues it exactly."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from segcli.checkpoint import Checkpoint, load_weights, subset
from segcli.config import Config, TrainConfig
from segcli.models.base import SegNet
from segcli.models.loss import Criterion
from segcli.training.learning import batch_norms, biases
from segcli.training.learning.objectives import objectives_for
from segcli.training.learning.optimizers import make_optimizers
from segcli.training.learning.supervision import Supervised
from segcli.training.processes.cluster import Cluster
from segcli.training.sampling.batches import Batch


def choose_precision(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def wants_16_bits(config: TrainConfig, device: torch.device) -> bool:
    return device.type == "cpu" and config.precision == "auto"


def _distribute(model: nn.Module, group: Any) -> DistributedDataParallel:
    """Buffers are not sent at each step: only validation needs the leader's."""
    known = inspect.signature(DistributedDataParallel).parameters
    keyword = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
    options: dict[str, Any] = {keyword: False}
    return DistributedDataParallel(model, process_group=group, **options)


@contextmanager
def _timing_convolutions(wanted: bool) -> Iterator[None]:
    """cuDNN then tries its algorithms on each new shape. That pays for crops, but not for whole images."""
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = before or wanted
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


class Learner:
    def __init__(
        self, model: SegNet, criterion: Criterion, config: Config, device: torch.device, cluster: Cluster
    ) -> None:
        train = config.train
        self.config, self.device, self.cluster = config, device, cluster
        self.model, self.network = model, Supervised(model, deep=bool(train.deep_supervision))
        # Only the leader has fetched pretrained weights, and the average must start from them too.
        cluster.copy_from_leader(self.network.state_dict().values())
        self.criterion = criterion.to(device)
        self.objectives = objectives_for(model, self.criterion, train)
        self.network.to(device).train()
        if device.type == "cuda":
            self.network.to(memory_format=torch.channels_last)
        if wants_16_bits(train, device):
            model.prefer_16_bits()
        self.averaged = copy.deepcopy(model).eval().requires_grad_(False) if train.average else None
        group = cluster.gradient_group(device) if cluster.size > 1 else None
        if train.sync_batch_norm and cluster.size > 1:
            batch_norms.synchronise(model, group)
        batch_norms.prepare(model, device)
        self.norms_frozen = train.freeze_batch_norm
        batch_norms.freeze(model, self.norms_frozen)
        self.parallel = _distribute(self.network, group) if cluster.size > 1 else None

        # Timing can pick other algorithms in another run, and so other last bits.
        repeatable = torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
        self.tunes_convolutions = device.type == "cuda" and not repeatable
        self.dtype = choose_precision(train.precision, device)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        pretrained = bool(config.model.pretrained)
        # Fused optimisers skip an overflowed step on the device; torch's others wait for it to find out.
        self.optimizers = make_optimizers(
            self.network, train, pretrained, fused=device.type in ("cpu", "cuda")
        )

    @property
    def result(self) -> SegNet:
        """The model that is validated and saved for use."""
        return self.model if self.averaged is None else self.averaged

    def step(self, batches: Sequence[Batch], lr: float, number: int, fraction_done: float = 0.0) -> Tensor:
        """Learn from `batches` as from one. Returns this process's part of the loss, still on the device."""
        if (frozen := batch_norms.frozen_at(self.config.train, number, fraction_done)) != self.norms_frozen:
            self.cluster.copy_from_leader(self.model.buffers())  # Each process has kept its own statistics.
            batch_norms.freeze(self.model, frozen)
            self.norms_frozen = frozen
        if number == biases.UNWEIGHTED_FROM and (inflation := self._inflation(number)) is not None:
            for model in {self.model, self.result}:
                biases.shift(model, -inflation)
        with _timing_convolutions(self.tunes_convolutions):
            loss = self.backward(batches, number)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * group["share"]
            self.scaler.step(optimizer)
        self.scaler.update()
        self.network.zero_grad()
        if self.averaged is not None:
            self._update_average(self.averaged, number)
        return loss

    def backward(self, batches: Sequence[Batch], number: int) -> Tensor:
        count = self._divisor(batches)
        generator = self._seed_step(number)
        total, inflation = torch.zeros((), device=self.device), self._inflation(number)
        for position, batch in enumerate(batches, 1):
            batch = batch.map(lambda tensor: tensor.to(self.device, non_blocking=True))
            with self.parallel.no_sync() if self.parallel and position < len(batches) else nullcontext():
                with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                    outputs = (self.parallel or self.network)(batch)
                    if inflation is not None:
                        outputs = outputs.shifted(inflation)
                    loss, *others = (term(outputs, batch, generator) for term in self.objectives)
                    del outputs  # The backward pass can then free each map as it is done with it.
                # DistributedDataParallel averages the gradients; their sum is what we want.
                self.scaler.scale(sum(others, loss) * torch.div(self.cluster.size, count)).backward()
            total += loss.detach() / count
        return total

    def _inflation(self, number: int) -> Tensor | None:
        """What the class weights add to the logits. At one step, it moves from the biases into the loss.

        Learning goes on just as it would have, but no later checkpoint draws the heavier classes too large.
        """
        weight = self.criterion.weight
        if weight is None or not self.config.train.fit_biases or number < biases.UNWEIGHTED_FROM:
            return None
        return biases.INFLATION * torch.where(weight > 0, weight.log(), 0)

    def _divisor(self, batches: Sequence[Batch]) -> Tensor:
        """One for all batches and processes, since each may ignore a different number of pixels.

        It stays on the device: reading it would wait for the step before.
        """
        own = sum(self.criterion.divisor(batch.target, self.model.geometry) for batch in batches)
        count = torch.zeros((), dtype=torch.int64, device=self.device) + own  # A host's scalar needs no copy.
        if self.parallel is not None:
            torch.distributed.all_reduce(count, group=self.parallel.process_group)
        return count.clamp(min=1).float()

    def _seed_step(self, number: int) -> torch.Generator | None:
        """Chance depends on the step's number alone, so a checkpoint needs no random state.

        That covers an encoder's dropout, and the returned generator for `loss.num_gradients`.
        """
        entropy = np.random.SeedSequence([self.config.seed, 2, number, self.cluster.rank])
        pixels, layers = map(int, entropy.generate_state(2))
        torch.default_generator.manual_seed(layers)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(layers)
        sparse = self.config.loss.num_gradients != -1
        return torch.Generator(self.device).manual_seed(pixels) if sparse else None

    @torch.no_grad()
    def _update_average(self, averaged: SegNet, number: int) -> None:
        # A short memory at first, or the untrained weights would linger.
        decay = min(self.config.train.average, (1 + number) / (10 + number))
        old, new = (
            [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]
            for model in (averaged, self.model)
        )
        torch._foreach_lerp_(old, new, 1 - decay)

    def is_finite(self) -> bool:
        return all(bool(tensor.isfinite().all()) for tensor in self.model.state_dict().values())

    def training_state(self) -> dict[str, Tensor]:
        """All that `restore` needs beyond the weights of `result`."""
        state: dict[str, Tensor] = {}
        slots_of = {key: slots for optimizer in self.optimizers for key, slots in optimizer.state.items()}
        for name, parameter in self.network.named_parameters():
            slots = slots_of.get(parameter, {})
            state |= {f"optimizer.{name}/{slot}": value for slot, value in slots.items() if value is not None}
        state |= {f"heads.{name}": tensor for name, tensor in self.network.heads.state_dict().items()}
        if self.averaged is not None:
            state |= {f"model.{name}": tensor for name, tensor in self.model.state_dict().items()}
        for name, value in self.scaler.state_dict().items():
            kind = torch.float64 if isinstance(value, float) else torch.int64
            state[f"scaler.{name}"] = torch.tensor(value, dtype=kind)
        return state

    def restore(self, saved: Checkpoint) -> None:
        """Raises ValueError if the state is not this model's."""
        load_weights(self.result, saved.weights)
        if self.averaged is not None:
            load_weights(self.model, subset(saved.training, "model."))
        load_weights(self.network.heads, subset(saved.training, "heads."))
        names = {id(parameter): name for name, parameter in self.network.named_parameters()}
        for optimizer in self.optimizers:
            state: dict[str, Any] = optimizer.state_dict()
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            for index, parameter in enumerate(parameters):
                slots = subset(saved.training, f"optimizer.{names[id(parameter)]}/")
                # Fused optimisers need their state in the parameter's own memory layout.
                state["state"][index] = {
                    slot: torch.empty_like(parameter).copy_(value) if value.dim() else value
                    for slot, value in slots.items()
                }
            optimizer.load_state_dict(state)
        if scaler := subset(saved.training, "scaler."):
            self.scaler.load_state_dict({name: value.item() for name, value in scaler.items()})
