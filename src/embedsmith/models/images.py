"""An image as a model reads it: its places among the tokens, and its pixels, from its own processor."""

import os
import threading
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from embedsmith.errors import UserError
from embedsmith.formats.images import decode_image
from embedsmith.models.source import read_json, tower_folder
from embedsmith.models.spec import IMAGE_FIELDS, ModelSpec
from embedsmith.records import ImagePassage

if TYPE_CHECKING:
    from PIL.Image import Image

DUAL_ENCODERS = ("clip", "siglip", "siglip2")
NEMOTRON = "llama_nemotron_vl"

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_TOKEN_KEYS = ("image_token_id", "image_token_index", "img_context_token_id")
_TYPE_NAMES = ("token_type_ids", "mm_token_type_ids")
_NOT_PIXELS = ("input_ids", "attention_mask", "labels", *_TYPE_NAMES)
_MOST_ASPECT = 200  # a processor that scales the short side up would need gigabytes for a thinner image


class Tokens(NamedTuple):
    ids: np.ndarray
    types: np.ndarray | None
    text_start: int  # in a dual encoder, where the ids stop standing in for the image
    cut: bool


def reads_images(folder: Path) -> bool:
    config = read_json(tower_folder(folder) / "config.json")
    known = config.get("model_type") in DUAL_ENCODERS or any(
        config.get(key) is not None for key in _TOKEN_KEYS
    )
    return known and any((tower_folder(folder) / name).is_file() for name in _PROCESSOR_FILES)


class Images:
    """For a language model that has tokens for an image among those of the text.

    The processor loads when the first image comes, so that texts need nothing of it.
    """

    threads = min(4, os.cpu_count() or 1)

    def __init__(self, folder: Path, spec: ModelSpec, tokenizer: Any, trust_remote_code: bool) -> None:
        self._folder, self._spec, self._tokenizer, self._trust = folder, spec, tokenizer, trust_remote_code
        self._config = read_json(folder / "config.json")
        paths = [*(folder / name for name in _PROCESSOR_FILES), *sorted(folder.glob("*.py"))]
        self._files = {path.name: path.read_bytes() for path in paths if path.is_file()}
        self._lock = threading.RLock()  # a processor changes its tokenizer's state
        self._places = lru_cache(1024)(self._places_for)
        self.types_name = _TYPE_NAMES[0]

    @staticmethod
    def of_model(folder: Path, spec: ModelSpec, tokenizer: Any, trust_remote_code: bool) -> "Images | None":
        config = read_json(folder / "config.json")
        family = config.get("model_type")
        if spec.max_input_tiles and family != NEMOTRON:
            raise UserError(f"max_input_tiles is for {NEMOTRON}, not {family}. Use image_longest_edge.")
        kind = _Dual if family in DUAL_ENCODERS else _Nemotron if family == NEMOTRON else Images
        return kind(folder, spec, tokenizer, trust_remote_code) if reads_images(folder) else None

    @cached_property
    def processor(self) -> Any:
        from transformers import AutoProcessor

        try:
            processor = AutoProcessor.from_pretrained(self._folder, trust_remote_code=self._trust)
            size = getattr(processor.image_processor, "size", None) or {}
        except (OSError, ValueError, ImportError, AttributeError) as error:
            reason = " ".join(str(error).split())[:400]
            raise UserError(f"Cannot load the image processor in {self._folder}: {reason}") from None
        if self._spec.image_longest_edge and size.get("longest_edge") and not size.get("shortest_edge"):
            size["longest_edge"] = self._spec.image_longest_edge
        return processor

    def __deepcopy__(self, memo: dict[int, Any]) -> "Images":
        """Copies of a network share this, as it holds no weights."""
        return self

    def identity(self) -> list[Any]:
        return [self._files, *(getattr(self._spec, key) for key in IMAGE_FIELDS)]

    def save(self, folder: Path) -> None:
        for name, content in self._files.items():
            (folder / name).write_bytes(content)

    def tokens(self, passage: ImagePassage, before: str, after: str, cutter: Tokenizer) -> Tokens:
        image_id = next(self._config[key] for key in _TOKEN_KEYS if self._config.get(key) is not None)
        encoding = cutter.encode(f"{before}{cutter.id_to_token(image_id)}{self._after_image(after)}")
        ids = np.array(encoding.ids, np.int32)
        if image_id not in ids:
            raise UserError("The prefix leaves no room for an image. Raise passage_max_length.")
        at = int(np.argmax(ids == image_id))
        head, tail = ids[:at], ids[at:][ids[at:] != image_id]  # the text may spell the image's token
        places, types = self._places(self._decode(passage).size)
        types = None if types is None else np.pad(types, (len(head), len(tail)))
        return Tokens(np.concatenate([head, places, tail]), types, 0, bool(encoding.overflowing))

    def pixels(self, passages: Sequence[ImagePassage]) -> dict[str, Any]:
        """The model's arguments for these images, as tensors."""
        images = [self._decode(passage) for passage in passages]
        with self._lock:
            return {key: value for key, value in self._process(images).items() if key not in _NOT_PIXELS}

    def _decode(self, passage: ImagePassage) -> "Image":
        image = decode_image(passage.read())
        if max(image.size) > _MOST_ASPECT * min(image.size):
            raise UserError(f"An image of {image.width} by {image.height} pixels is too thin. Split it.")
        with self._lock:
            size = getattr(self.processor.image_processor, "size", None) or {}
        if (edge := self._spec.image_longest_edge) and size.get("longest_edge") != edge:
            image.thumbnail((edge, edge))
        return image

    def _after_image(self, text: str) -> str:
        return f" {text}" if text else ""

    def _process(self, images: list["Image"]) -> Any:
        mark = str(self.processor.image_token)
        if (start := self._config.get("vision_start_token_id")) is not None:  # Qwen's family
            mark = mark.join(
                self._tokenizer.convert_ids_to_tokens([start, self._config["vision_end_token_id"]])
            )
        return self.processor(
            text=[mark] * len(images),
            images=[[image] for image in images],
            add_special_tokens=False,
            padding=len(images) > 1,
            return_tensors="pt",
        )

    def _places_for(self, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray | None]:
        """The ids and token types that stand for any image of this size."""
        from PIL import Image

        with self._lock:
            inputs = self._process([Image.new("RGB", size)])
        ids = inputs["input_ids"][0].numpy().astype(np.int32)
        for name in filter(inputs.__contains__, _TYPE_NAMES):
            self.types_name = name
            return ids, inputs[name][0].numpy().astype(np.int8)
        return ids, None


class _Nemotron(Images):
    """NVIDIA's processor takes whole documents, and writes a prefix and special tokens around the image."""

    def _after_image(self, text: str) -> str:
        return f" {text}"

    def _process(self, images: list["Image"]) -> Any:
        self.processor.max_input_tiles = self._spec.max_input_tiles or self.processor.max_input_tiles
        return self.processor.process_documents(
            [{"image": image, "text": ""} for image in images], truncation=False
        )

    def _places_for(self, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray | None]:
        ids, _ = super()._places_for(size)
        first, last = (
            ids.tolist().index(self._tokenizer.convert_tokens_to_ids(t)) for t in ("<img>", "</img>")
        )
        return ids[first : last + 1], None


class _Dual(Images):
    """An image has a tower to itself. An id for each patch leads the text's, to size the packs."""

    def tokens(self, passage: ImagePassage, before: str, after: str, cutter: Tokenizer) -> Tokens:
        self._decode(passage)
        vision = self._config.get("vision_config", {})
        patches = (vision.get("image_size", 224) // vision.get("patch_size", 16)) ** 2
        encoding = cutter.encode(before + after)
        ids = np.array([0] * patches + encoding.ids * bool(after), np.int32)
        return Tokens(ids, None, patches, bool(encoding.overflowing))

    def _process(self, images: list["Image"]) -> Any:
        return self.processor.image_processor(images, return_tensors="pt")
