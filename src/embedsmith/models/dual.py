"""CLIP and its kin: a tower for texts and one for images, each of which pools by itself."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from embedsmith.errors import UserError
from embedsmith.models.device import autocast, to_device
from embedsmith.models.network import Network
from embedsmith.models.packing import Pack, make_pack
from embedsmith.models.spec import ModelSpec
from embedsmith.models.tokenizing import Encoded


class DualNetwork(Network):
    """An image with text gets the sum of the two directions."""

    pools_itself = True

    def __init__(self, model: Any, spec: ModelSpec, pad_id: int, classifier: bool) -> None:
        super().__init__(model, spec, pad_id, classifier)
        if spec.by_token:
            raise UserError(f"A {model.config.model_type} model has no token vectors. Remove the pooling.")
        model.get_input_embeddings = model.text_model.get_input_embeddings
        for name, weight in model.named_parameters():
            weight.requires_grad_(not name.startswith("logit_"))

    @property
    def pooled_width(self) -> int:
        config = self.model.config
        return config.projection_dim if config.model_type == "clip" else config.text_config.projection_size

    def pack(self, texts: Sequence[Encoded]) -> Pack:
        if texts[0].image is None:
            return super().pack(texts)
        words = [text.ids[text.unpooled :] for text in texts]
        filled = [Encoded(ids if len(ids) else np.array([self.pad_id])) for ids in words]
        pack = make_pack(filled, self.device, pad_id=self.pad_id, first_position=None)
        rows = to_device(np.flatnonzero([len(ids) for ids in words]), self.device)
        return replace(pack, inputs=pack.inputs | {"rows": rows}, images=self._pixels(texts))

    def forward(self, pack: Pack) -> Tensor:
        ids, mask = pack.inputs["input_ids"], pack.inputs["attention_mask"]
        with autocast(ids.device, self.model.dtype == torch.float32):
            if not pack.images:
                vectors = self._of_texts(ids, mask)
            else:
                vectors = self.model.get_image_features(**pack.images).pooler_output.float()
                if len(rows := pack.inputs["rows"]):
                    words = nn.functional.normalize(self._of_texts(ids[rows], mask[rows]))
                    lengths = vectors[rows].norm(dim=1, keepdim=True)
                    vectors = vectors.index_add(0, rows, words * lengths)
        return self._finished(vectors)

    def pack_if_exact(self) -> None:
        """The towers read their own padding."""

    def _of_texts(self, ids: Tensor, mask: Tensor) -> Tensor:
        if self.model.config.model_type == "clip":
            return self.model.get_text_features(ids, attention_mask=mask).pooler_output.float()
        # SigLIP is trained on texts padded to its full length and not masked, and reads the last position.
        missing = self.model.config.text_config.max_position_embeddings - ids.shape[1]
        padded = nn.functional.pad(ids, (0, missing), value=self.pad_id)
        return self.model.get_text_features(padded).pooler_output.float()
