"""AdamW on fp32 weights, its schedule, and how the ranks combine their gradients."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from embedsmith import distributed
from embedsmith.models.device import compute_dtype
from embedsmith.models.network import Network


@dataclass(frozen=True)
class Schedule:
    """A straight rise from `start` to `peak`, then a decay that reaches `floor` at step `end`."""

    peak: float
    start: float
    floor: float
    warmup: int
    end: int
    style: str = "linear"

    def __call__(self, step: int) -> float:
        if self.warmup and step <= self.warmup:
            return self.start + (self.peak - self.start) * step / self.warmup
        if self.style == "constant":
            return self.peak
        if step > self.end:
            return self.floor
        if self.style == "inverse-square-root":
            return max(self.floor, self.peak * math.sqrt(max(self.warmup, 1) / max(step, 1)))
        done = (step - self.warmup) / max(1, self.end - self.warmup)
        left = 1 - done if self.style == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.floor + (self.peak - self.floor) * left


def shard(network: Network) -> None:
    """Spread weights, gradients and optimizer state over the ranks with FSDP2, one block at a time."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(network.device.type, (distributed.size(),))
    policy = MixedPrecisionPolicy(compute_dtype(network.device), torch.float32, cast_forward_inputs=False)
    for block in network.blocks():
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(network, mesh=mesh, reshard_after_forward=True)


class Optimizer:
    def __init__(
        self,
        network: Network,
        *,
        sharded: bool = False,
        weight_decay: float = 0.01,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        max_grad_norm: float | None = 1.0,
        heads: Mapping[str, Tensor] | None = None,
        head_lr_factor: float = 1.0,
    ) -> None:
        """`heads` are trained weights outside the network. They are never sharded, and do not decay."""
        self._sharded, self._max_norm = sharded, max_grad_norm
        self.weights: dict[str, Tensor] = {
            name: weight for name, weight in network.named_parameters() if weight.requires_grad
        }
        words = network.model.get_input_embeddings()
        groups: dict[tuple[float | None, float], list[Tensor]] = {}
        for name, weight in self.weights.items():
            factor = None if weight is words.weight else 1.0  # each step gives the words' own
            decay = 0.0 if name.endswith(".bias") or "norm" in name.lower() else weight_decay
            groups.setdefault((factor, decay), []).append(weight)
        listed = list(groups.items())
        if heads:  # a group of their own, as one fused step cannot mix sharded with plain tensors
            listed.append(((head_lr_factor, 0.0), list(heads.values())))
            self.weights |= heads
        self._adam = torch.optim.AdamW(
            [{"params": weights, "factor": key[0], "weight_decay": key[1]} for key, weights in listed],
            betas=betas,
            eps=eps,
            fused=network.device.type in ("cpu", "cuda"),
        )
        if not sharded:
            # One buffer holds all gradients, so summing over ranks, clipping and clearing are a call each.
            sizes = [weight.numel() for weight in self.weights.values()]
            self._flat = torch.zeros(sum(sizes), device=network.device)
            for weight, gradient in zip(self.weights.values(), self._flat.split(sizes), strict=True):
                weight.grad = gradient.view_as(weight)
            # A dense gradient for the whole vocabulary would be built anew for every pack.
            words.sparse = network.device.type == "cpu"

    @torch.no_grad()
    def combine_gradients(self) -> float:
        """Sum the ranks' parts, clip, and return the norm from before clipping."""
        parts = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        if self._sharded:
            gradients = [_own_part(each) for each in parts]
            torch._foreach_mul_(gradients, distributed.size())  # FSDP took the mean, and a head has its share
        else:
            gradients = [self._flat]
            if distributed.size() > 1:
                dist.all_reduce(self._flat)
        kinds = ([each for each in parts if _is_sharded(each) == kind] for kind in (True, False))
        norm = math.hypot(*(float(_whole(nn.utils.get_total_norm(each))) for each in kinds if each))
        if self._max_norm is not None and norm > self._max_norm:
            torch._foreach_mul_(gradients, self._max_norm / (norm + 1e-6))
        return norm

    def step(self, learning_rate: float, word_factor: float = 1.0) -> None:
        for group in self._adam.param_groups:
            group["lr"] = learning_rate * (word_factor if group["factor"] is None else group["factor"])
        self._adam.step()
        self.clear()

    def clear(self) -> None:
        if self._sharded:
            self._adam.zero_grad()
        else:
            self._flat.zero_()

    def state(self) -> dict[str, Tensor]:
        """A copy of the trained weights and their moments, whole, on rank 0's CPU. All ranks must call."""
        result = {}
        for name, weight in self.weights.items():
            for part, tensor in {"weight": weight, **self._adam.state[weight]}.items():
                whole = _whole(tensor.detach())
                if distributed.rank() == 0:
                    result[f"{part}/{name}"] = whole.to("cpu", copy=True)
        return result

    @torch.no_grad()
    def restore(self, stored: Any) -> None:
        """Load a `state`, from an open safetensors file, whatever number of ranks wrote it."""
        names = set(stored.keys())
        for name, weight in self.weights.items():
            weight.copy_(_like(stored.get_tensor(f"weight/{name}"), weight))
            if f"step/{name}" in names:
                moments = {part: _like(stored.get_tensor(f"{part}/{name}"), weight) for part in _MOMENTS}
                self._adam.state[weight] = {
                    "step": stored.get_tensor(f"step/{name}").to(weight.device),
                    **moments,
                }


_MOMENTS = ("exp_avg", "exp_avg_sq")


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def _whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if _is_sharded(tensor) else tensor


def _own_part(tensor: Any) -> Tensor:
    return tensor.to_local() if _is_sharded(tensor) else tensor


def _like(whole: Tensor, weight: Any) -> Tensor:
    if not _is_sharded(weight):
        return whole.to(weight.device, copy=True)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(
        whole.to(weight.device), weight.device_mesh, weight.placements, src_data_rank=None
    )
