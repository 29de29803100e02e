"""What embedders and rerankers share: loading, saving and running over many texts."""

import dataclasses
import gc
import shutil
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from embedsmith.errors import UserError
from embedsmith.hashing import fingerprint
from embedsmith.models.backbone import load_backbone
from embedsmith.models.device import (
    OutOfMemory,
    compute_dtype,
    pack_budget,
    pick_device,
    to_device,
    within_memory,
)
from embedsmith.models.dual import DualNetwork
from embedsmith.models.folder import add_older_keys, folder_kind, write_spec
from embedsmith.models.images import DUAL_ENCODERS
from embedsmith.models.lanes import ahead, count_lanes, in_lanes
from embedsmith.models.network import Network
from embedsmith.models.packing import output_rows, output_starts
from embedsmith.models.rows import all_finite, blank_rows, split_rows
from embedsmith.models.source import has_two_towers, resolve_model
from embedsmith.models.spec import Kind, ModelSpec
from embedsmith.models.tokenizing import Encoded, TextTokenizer

T = TypeVar("T")
Advance = Callable[[int], None]

_TEXTS_TOKENIZED_AT_ONCE = 4096
_FEWEST_PACK_TOKENS = 256


class TextModel:
    kind: ClassVar[Kind]

    def __init__(self, network: Network, tokenizer: TextTokenizer, folder: Path) -> None:
        self.network, self.tokenizer, self.folder = network, tokenizer, folder
        self.pack_tokens = pack_budget(network.device, network.width)
        self._tokens_in_bulk = 0

    @property
    def spec(self) -> ModelSpec:
        return self.network.spec

    @property
    def dimension(self) -> int:
        """The length of a vector."""
        if self.network.classifier:
            return 1
        return self.spec.dense[-1].out_features if self.spec.dense else self.network.pooled_width

    @classmethod
    def load(
        cls,
        name: str | Path,
        device: str | torch.device | None = None,
        trust_remote_code: bool = False,
        *,
        tokenizer: str | Path | None = None,
        extract_submodel: str | None = None,
        trainable: bool = False,
        new_head: bool = False,
        **spec_changes: Any,
    ) -> Self:
        """Load a Hub model, a model folder, a run's folder or a checkpoint.

        `spec_changes` override fields of `ModelSpec`. `trainable` keeps fp32 weights on a GPU too. With it
        or `new_head`, a reranker may be made of a model that has no scoring head.
        """
        folder, device = resolve_model(name), pick_device(device)
        if cls.kind == "embedder" and folder_kind(folder) == "reranker":
            raise UserError(f"{name} is a reranker, not an embedding model. Use the rerank commands for it.")
        if has_two_towers(folder):
            raise UserError(
                f"{name} holds two models, one for queries and one for passages, and only one can be "
                f"trained. Name {folder / 'document'}, the base model, to tune for the same index again."
            )
        texts = TextTokenizer.load(name, trust_remote_code, cls.kind, tokenizer, **spec_changes)
        spec = texts.spec
        classifier = cls.kind == "reranker" and not spec.dense
        model = load_backbone(
            folder,
            spec,
            classifier=classifier,
            dtype=torch.float32 if trainable or classifier else compute_dtype(device),
            trust_remote_code=trust_remote_code,
            extract_submodel=extract_submodel,
            new_head=new_head or trainable,
        )
        wrapper = DualNetwork if model.config.model_type in DUAL_ENCODERS else Network
        network = wrapper(model, spec, texts.pad_id, classifier)
        for layer, layer_spec in zip(network.dense, spec.dense, strict=True):
            path = folder / str(layer_spec.path) / "model.safetensors"
            if not path.is_file():
                raise UserError(
                    f"{path} is missing. Save the model again with a current sentence-transformers."
                )
            try:
                layer.load_state_dict(_scaled(load_file(path), spec, layer_spec, spec.score_temperature))
            except (SafetensorError, RuntimeError) as error:
                raise UserError(
                    f"{path} is damaged ({error}). Restore it or fetch the model again."
                ) from None
        headless = hasattr(model, "score") and model.base_model is model
        if classifier and (headless or (spec.pooling, spec.score_temperature) != ("lasttoken", 1.0)):
            if not hasattr(model, "score"):
                raise UserError(
                    f"{name} has its own scoring head. Remove the pooling and temperature of the model."
                )
            network = network.without_stock_head()
        network.images = texts.images = None if extract_submodel else texts.images
        if device.type == "cuda":
            gc.collect()  # an earlier model may hold the memory through a cycle of references
        try:
            network.to(device).eval().pack_if_exact()
        except torch.OutOfMemoryError:
            raise OutOfMemory from None
        return cls(network, texts, folder)

    def save(self, folder: Path) -> None:
        """Write a folder that this library and sentence-transformers both load."""
        network, spec = self.network, self.spec
        self.tokenizer.save(folder)
        if network.classifier:  # without these keys, older sentence-transformers would apply a sigmoid
            identity = "torch.nn.modules.linear.Identity"
            network.model.config.sentence_transformers = {"activation_fn": identity}
            network.model.config.sbert_ce_default_activation_function = identity
            network.model.config.pad_token_id = self.tokenizer.pad_id
        network.model.save_pretrained(folder)
        add_older_keys(folder, spec)
        pooled = not (network.classifier or network.pools_itself)
        paths = write_spec(folder, spec, network.width, pooled, reads_images=bool(network.images))
        for layer, layer_spec, path in zip(network.dense, spec.dense, paths, strict=True):
            weights = _scaled(layer.state_dict(), spec, layer_spec, 1 / spec.score_temperature)
            save_file(weights, path / "model.safetensors")
        for notice in (*self.folder.glob("LICENSE*"), *self.folder.glob("NOTICE*")):
            if notice.is_file() and not (folder / notice.name).exists():
                shutil.copyfile(notice, folder / notice.name)

    @cached_property
    def identity(self) -> str:
        """A hash of all that decides the results, wherever it was loaded from. Stale once trained."""
        weights = xxhash.xxh3_128()
        for tensor in self.network.state_dict().values():
            weights.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        incidental = ("_name_or_path", "architectures", "transformers_version", "dtype")

        def essential(values: dict[str, Any]) -> dict[str, Any]:
            return {
                key: essential(value) if key.endswith("_config") and isinstance(value, dict) else value
                for key, value in values.items()
                if key not in incidental
            }

        config = essential(self.network.model.config.to_dict())
        # Forced tokens count through the tokenizer, which a saved model has them built into.
        spec = dataclasses.replace(self.spec, add_bos_token=False, add_eos_token=False)
        precision = compute_dtype(self.network.device)
        tokens = self.tokenizer.backend.to_str(), self.tokenizer.splits_special
        images = self.tokenizer.images.identity() if self.tokenizer.images else []
        return fingerprint([weights.hexdigest(), config, spec, tokens, precision, *images])

    def in_order(
        self, texts: Sequence[Encoded], packs: list[list[int]], outputs: Sequence[torch.Tensor]
    ) -> tuple[torch.Tensor, np.ndarray]:
        """The outputs of `packs` in the order of `texts`, with zeros for the rest, and `output_starts`."""
        starts = output_starts(texts, self.spec.by_token)
        result = torch.zeros(starts[-1], self.dimension, device=self.network.device)
        if filled := [output.detach() for pack, output in zip(packs, outputs, strict=True) if pack]:
            rows = output_rows(starts, [index for pack in packs for index in pack])
            result[to_device(rows, result.device)] = torch.cat(filled)
        return result, starts

    @torch.inference_mode()
    def run(self, texts: Sequence[Encoded], advance: Advance = lambda _: None) -> torch.Tensor:
        """The network's output for tokenized texts, in their order, on its device."""
        network = self.network
        lanes = count_lanes(network.device, sum(len(text.ids) for text in texts))

        @torch.inference_mode()
        def forward(indices: list[int]) -> torch.Tensor:
            return network(network.pack([texts[index] for index in indices]))

        def attempt(budget: int) -> torch.Tensor:
            self.pack_tokens = budget
            packs, outputs = network.plan(texts, budget, lanes), []
            for number, output in enumerate(in_lanes(forward, packs, lanes if len(packs) >= lanes else 1)):
                outputs.append(output)
                advance(len(packs[number]))
            return self.in_order(texts, packs, outputs)[0]

        return within_memory(attempt, self.pack_tokens, _FEWEST_PACK_TOKENS)

    def results(self, texts: Sequence[Encoded], advance: Advance = lambda _: None) -> np.ndarray:
        """`run`, with a row for each text. A row of token vectors is an object: a `[tokens, size]` array."""
        outputs = self.run(texts, advance).cpu().numpy()
        return split_rows(outputs, [len(text.ids) for text in texts]) if self.spec.by_token else outputs

    def _run_all(
        self, items: Sequence[T], tokenize: Callable[[Sequence[T]], list[Encoded]], advance: Advance
    ) -> np.ndarray:
        """Run `items` block by block, tokenizing the next ones meanwhile."""
        step = _TEXTS_TOKENIZED_AT_ONCE // (16 if self.tokenizer.images else 1)
        result = blank_rows(len(items), self.dimension, self.spec.by_token)
        blocks = [slice(start, start + step) for start in range(0, len(items), step)]
        # A GPU outruns one thread, which holds Python's lock for a part of each block.
        depth = 1 if self.network.device.type == "cpu" else 2
        tokenized = ahead(lambda block: tokenize(items[block]), blocks, depth)
        for block, texts in zip(blocks, tokenized, strict=True):
            # A long job comes in many calls; a lone request must never wait for a compiler.
            if len(blocks) > 1:
                self._tokens_in_bulk += sum(len(text.ids) for text in texts)
                self.network.compile_for(self._tokens_in_bulk)
            result[block] = self.results(texts, advance)
        if not all_finite(result):
            raise UserError(
                f"The model in {self.folder} gives values that are not finite. Its weights are damaged."
            )
        return result


def _scaled(
    weights: dict[str, torch.Tensor], spec: ModelSpec, layer: object, factor: float
) -> dict[str, torch.Tensor]:
    """On disk a reranker's temperature is folded into its last layer, so that other libraries apply it."""
    return {
        name: tensor.float() * (factor if layer is spec.dense[-1] else 1) for name, tensor in weights.items()
    }
