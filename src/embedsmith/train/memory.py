"""How many tokens' activations fit beside the weights, their gradients and the optimizer's state."""

import logging
import os

import psutil
import torch

from embedsmith import distributed
from embedsmith.errors import UserError
from embedsmith.models.device import free_memory, has_bf16
from embedsmith.models.network import Network

log = logging.getLogger(__name__)

FEWEST_TOKENS = 512
_FEWEST_WITHOUT_CHECKPOINTING = 2048  # a GPU spends a smaller pass on moving the weights
_MOST_CPU_BYTES = 8 << 30
_USABLE = 0.8  # of a GPU's free memory; the rest is lost between the allocator's blocks


def token_budget(network: Network, sharded: bool = False) -> int:
    """An estimate for all ranks, before the optimizer is made. Turns checkpointing on if need be."""
    if network.device.type != "cuda":
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return _tokens(network, min(_MOST_CPU_BYTES, psutil.virtual_memory().total / 4 / neighbours))
    free = min(distributed.gather(free_memory(network.device)))
    return tokens_within(network, free, distributed.size() if sharded else 1)


def tokens_within(network: Network, free: float, shards: int = 1) -> int:
    """`token_budget` for a GPU that holds the whole weights and has `free` bytes more."""
    held = sum(weight.nbytes for weight in network.parameters())
    trained = [weight.nbytes for weight in network.parameters() if weight.requires_grad]
    needed = (held + 3 * sum(trained)) / shards + max(trained)  # a gradient is whole before it is added
    room = _USABLE * (free + held - needed)
    if room <= 0:
        raise UserError(
            f"Training this model takes over {needed / 1e9:.0f} GB of GPU memory, and "
            f"{(free + held) / 1e9:.0f} GB are free. Set lora_dim=16, or strategy=fsdp2 on several GPUs."
        )
    if not network.passes.checkpointed and _tokens(network, room) < _FEWEST_WITHOUT_CHECKPOINTING:
        log.info("GPU memory is short, so activations are recomputed in the backward pass.")
        network.passes.checkpoint()
    return _tokens(network, room)


def _tokens(network: Network, room: float) -> int:
    config, width = network.model.config.get_text_config(), network.width
    layers, inner = config.num_hidden_layers, getattr(config, "intermediate_size", None) or 4 * width
    per_layer, copies = 4 * (12 * width + 3 * inner), 0.0
    if has_bf16(network.device):
        per_layer = 44 * width + 6 * inner
        weights = (weight for block in network.blocks() for weight in block.parameters())
        copies = sum(weight.nbytes / 2 for weight in weights if weight.dtype == torch.float32)  # autocast's
    per_token = layers * per_layer
    if network.passes.checkpointed:
        per_token, copies = 2 * per_layer + layers * 4 * width, copies / layers
    if network.images:  # a vision tower has about four patches for each token, and keeps all its activations
        vision = getattr(network.model.config, "vision_config", None)
        depth = getattr(vision, "num_hidden_layers", None) or getattr(vision, "depth", layers)
        per_token += 4 * depth * per_layer * min(1, getattr(vision, "hidden_size", 1280) / width)
    return min(distributed.gather(max(FEWEST_TOKENS, int((room - copies) / per_token))))
