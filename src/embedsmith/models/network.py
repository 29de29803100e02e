"""The module that turns a pack of texts into vectors or scores: backbone, pooling, head."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from embedsmith.errors import UserError
from embedsmith.models import attention
from embedsmith.models.blocks import Passes
from embedsmith.models.device import autocast, has_bf16, to_device
from embedsmith.models.images import NEMOTRON, Images
from embedsmith.models.packing import Pack, make_pack, plan_packs
from embedsmith.models.pooling import pool
from embedsmith.models.spec import DenseSpec, ModelSpec
from embedsmith.models.tokenizing import Encoded

log = logging.getLogger(__name__)

_Head = Callable[[Any, Tensor], Tensor]
_LONGEST_PROBE = 600


class Dense(nn.Module):
    def __init__(self, spec: DenseSpec) -> None:
        super().__init__()
        if spec.activation not in ("Identity", *nn.modules.activation.__all__):
            raise UserError(f"The Dense layer {spec.path} has the unknown activation '{spec.activation}'.")
        self.linear = nn.Linear(spec.in_features, spec.out_features, spec.bias)
        self.activation = getattr(nn, spec.activation)()

    def forward(self, vectors: Tensor) -> Tensor:
        return self.activation(self.linear(vectors))


class Network(nn.Module):
    """`model` is a bare transformers model, or a stock sequence classifier when `classifier` is set."""

    pools_itself = False
    images: Images | None = None

    def __init__(self, model: Any, spec: ModelSpec, pad_id: int, classifier: bool) -> None:
        super().__init__()
        self.model, self.spec, self.classifier = model, spec, classifier
        self.dense = nn.Sequential(*(Dense(layer) for layer in spec.dense))
        self.pad_id = pad_id
        self.packed = False
        self.passes = Passes(self.blocks())
        self._plain_attention = model.config._attn_implementation
        # RoBERTa's family counts positions from just after the padding id.
        embeddings = getattr(model.base_model, "embeddings", None)
        learned = hasattr(embeddings, "position_embeddings")
        self._first_position = getattr(embeddings, "padding_idx", -1) + 1 if learned else 0
        if not classifier and getattr(model, "pooler", None):
            model.pooler.requires_grad_(False)  # it takes no part in the result

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def width(self) -> int:
        return self.model.config.get_text_config().hidden_size

    @property
    def pooled_width(self) -> int:
        return self.width

    def blocks(self) -> list[nn.Module]:
        """The backbone's repeated layers: its largest list of modules."""
        stacks = [module for module in self.model.modules() if isinstance(module, nn.ModuleList)]
        return list(
            max(stacks, key=lambda stack: sum(each.numel() for each in stack.parameters()), default=[])
        )

    def compile_for(self, tokens: float) -> None:
        """Compile the blocks if this many tokens repay it, and the variable-length kernel can run."""
        if self.packed and has_bf16(self.device):
            self.passes.compile_for(tokens)

    def plan(self, texts: Sequence[Encoded], budget: int, lanes: int) -> list[list[int]]:
        """The texts' positions, grouped into packs. Those with images have packs of their own."""
        packs: list[list[int]] = []
        for with_image in (True, False):
            if rows := [row for row, text in enumerate(texts) if (text.image is not None) == with_image]:
                if with_image and self.packed:  # each model has its own positions and masks for images
                    self.use_packing(False)
                planned = plan_packs([len(texts[row].ids) for row in rows], budget, not self.packed, lanes)
                packs += [[rows[index] for index in pack] for pack in planned]
        return packs

    def pack(self, texts: Sequence[Encoded]) -> Pack:
        start = self._first_position if self.packed else None
        pack = make_pack(texts, self.device, pad_id=self.pad_id, first_position=start)
        if not self.images or texts[0].image is None:
            return pack
        if "token_type_ids" in pack.inputs:
            pack.inputs[self.images.types_name] = pack.inputs.pop("token_type_ids")
        return replace(pack, images=self._pixels(texts))

    def _pixels(self, texts: Sequence[Encoded]) -> dict[str, Any]:
        assert self.images
        inputs = self.images.pixels([text.image for text in texts if text.image is not None])
        return {
            name: to_device(each.to(self.model.dtype) if each.is_floating_point() else each, self.device)
            for name, each in inputs.items()
            if isinstance(each, Tensor)
        }

    def forward(self, pack: Pack) -> Tensor:
        """`[texts, size]` in fp32; a reranker's size is 1. Token vectors are `[tokens, size]`."""
        known = _known_head(self.model) if self.classifier else None
        with autocast(pack.pooled.device, self.model.dtype == torch.float32):
            if self.classifier and not known:
                return self.model(**pack.inputs, **pack.images).logits.float()
            if self.model.config.model_type == NEMOTRON:  # it gives no last_hidden_state
                states = self.model(**pack.inputs, **pack.images, output_hidden_states=True).hidden_states[-1]
            else:
                states = self.model.base_model(**pack.inputs, **pack.images).last_hidden_state
        if known:  # outside autocast, as scores in bf16 would tie
            return known[1](self.model, pool(states, pack, known[0]))
        return self._finished(pool(states, pack, self.spec.pooling))

    def _finished(self, pooled: Tensor) -> Tensor:
        vectors = self.dense(pooled)
        if self.spec.kind == "reranker":
            return vectors / self.spec.score_temperature
        return nn.functional.normalize(vectors, dim=-1) if self.spec.l2_normalize else vectors

    def use_packing(self, packed: bool) -> None:
        self.packed = packed
        self.model.config._attn_implementation = attention.NAME if packed else self._plain_attention

    @torch.no_grad()
    def pack_if_exact(self) -> None:
        """Switch to packing if this model's token states come out as they do one text at a time."""
        if not self.model.is_backend_compatible() or (self.classifier and not _known_head(self.model)):
            return
        if self.model.config.model_type == NEMOTRON:  # it hands no boundaries on
            return
        config = self.model.config.get_text_config()
        window = getattr(config, "sliding_window", None) or _LONGEST_PROBE
        lengths = [window + 6] if window + 6 <= min(_LONGEST_PROBE, self.spec.passage_max_length) else []
        lengths += [min(length, self.spec.position_limit) for length in (11, 11, 4)]
        random = np.random.default_rng(0)
        words = np.setdiff1d(np.arange(min(config.vocab_size, 2000)), [self.pad_id])
        texts = [Encoded(random.choice(words, length)) for length in lengths]

        def states(texts: list[Encoded]) -> Tensor:
            with autocast(self.device):
                return self.model.base_model(**self.pack(texts).inputs).last_hidden_state[0].float()

        expected = torch.cat([states([text]) for text in texts])
        self.use_packing(True)
        try:
            error = float(((states(texts) - expected).norm(dim=-1) / expected.norm(dim=-1)).mean())
            tolerance = 0.05 if has_bf16(self.device) else 1e-4
            problem = None if error <= tolerance else f"packed states differ by {error:.1e}"
        except (NotImplementedError, TypeError, RuntimeError) as failure:
            problem = str(failure)
        if problem:
            log.warning(
                "Padding %s texts, which is slower than packing them: %s.", config.model_type, problem
            )
            self.use_packing(False)

    def without_stock_head(self) -> "Network":
        """A decoder's linear score as a Dense layer, which can follow any pooling and temperature."""
        score = self.model.score
        del self.model.score
        spec = replace(self.spec, dense=(DenseSpec(score.in_features, 1, bias=False),))
        network = Network(self.model.base_model, spec, self.pad_id, classifier=False)
        network.dense.load_state_dict({"0.linear.weight": score.weight})
        return network


def _known_head(model: Any) -> tuple[str, _Head] | None:
    """Stock classifiers read one position of each row, so we pool each text and then apply their layers."""
    family = model.config.model_type
    if family == "bert":
        return "cls", lambda model, x: model.classifier(model.dropout(model.bert.pooler(x.unsqueeze(1))))
    if family in ("roberta", "xlm-roberta", "camembert", "electra"):
        return "cls", lambda model, x: model.classifier(x.unsqueeze(1))
    if family == "modernbert":
        return model.config.classifier_pooling, lambda model, x: model.classifier(model.drop(model.head(x)))
    if hasattr(model, "score"):
        return "lasttoken", lambda model, x: model.score(x)
    return None
