"""How a backbone's repeated layers are run: plainly, compiled, or again in the backward pass."""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

log = logging.getLogger(__name__)

_FLOPS_THAT_REPAY_COMPILING = 1e17  # about four minutes of an H100
_TRACING = {
    "recompile_limit": 64,  # a graph for each kind of block, with and without gradients; torch allows 8
    "specialize_float": True,  # only sizes change
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,  # the kernels package sets and resets a variable
}


class Passes:
    def __init__(self, blocks: list[nn.Module]) -> None:
        self._blocks = blocks
        self.may_compile = True
        self.compiled = self.checkpointed = False

    def checkpoint(self) -> None:
        """Keep only each block's input for the backward pass."""
        self.checkpointed = True
        self._take_over()

    def compile_for(self, tokens: float) -> None:
        """Compile, if forward passes over this many tokens repay it."""
        if self.compiled or not self.may_compile:
            return
        weights = sum(weight.numel() for block in self._blocks for weight in block.parameters())
        if 2 * weights * tokens >= _FLOPS_THAT_REPAY_COMPILING:
            log.info("Compiling the model's layers, which takes a minute or two.")
            self.compiled = True
            self._take_over()

    def _take_over(self) -> None:
        for block in self._blocks:
            block.forward = partial(self._run, block)

    def _run(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self.compiled and "boundaries" in kwargs:  # padded packs come in too many shapes
            try:
                return _compiled()(block, self.checkpointed, *args, **kwargs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a fault of the model's own is raised again below
                self.compiled = self.may_compile = False
                reason = " ".join(str(error).split())[:300]
                log.warning("Going on without torch.compile, which is slower: %s", reason)
        return _forward(block, self.checkpointed, *args, **kwargs)


def _forward(block: nn.Module, checkpointed: bool, *args: Any, **kwargs: Any) -> Any:
    def forward(*states: Any) -> Any:  # given `kwargs`, torch 2.11's checkpoint would compile for each pack
        return type(block).forward(block, *states, **kwargs)

    return checkpoint(forward, *args, use_reentrant=False) if checkpointed else forward(*args)


@cache
def _compiled() -> Callable[..., Any]:
    """Equal blocks share a graph, which takes packs of any size."""
    from torch._dynamo import config as tracing
    from torch._functorch import config as differentiating

    compiled = torch.compile(_forward, dynamic=True, fullgraph=True)

    def run(*args: Any, **kwargs: Any) -> Any:
        # The backward graph is compiled at once too, while a failure can still be caught.
        with tracing.patch(_TRACING), differentiating.patch(force_non_lazy_backward_lowering=True):
            return compiled(*args, **kwargs)

    return run
