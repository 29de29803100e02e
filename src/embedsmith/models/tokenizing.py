"""Text to token ids, exactly as the spec says, for every stage."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer, normalizers, processors

from embedsmith.errors import UserError
from embedsmith.models.folder import read_spec
from embedsmith.models.images import Images
from embedsmith.models.source import follow_pointers, read_json, resolve_model, tower_folder
from embedsmith.models.spec import DenseSpec, Kind, ModelSpec, split_template
from embedsmith.records import ImagePassage, Role
from embedsmith.storage import write_json

_TEMPLATE_NAME = "reranking"
_TRAITS = ("pad_id", "cut_side", "uses_types", "splits_special")
_MOST_CHARS_IN_A_TOKEN = 200


class Encoded(NamedTuple):
    ids: np.ndarray
    types: np.ndarray | None = None  # segment ids of a sentence pair
    unpooled: int = 0  # leading tokens that pooling leaves out
    cut: bool = False  # whether the text was too long
    is_query: bool = False
    image: ImagePassage | None = None  # `ids` then has places for it, and its pixels are made for each pass


class TextTokenizer:
    def __init__(self, backend: Tokenizer, spec: ModelSpec, pretrained: Any = None) -> None:
        """`pretrained` is the transformers tokenizer around `backend`; only `save` needs it."""
        self.backend, self.spec, self._pretrained = backend, spec, pretrained
        self.pad_id: int = getattr(pretrained, "pad_token_id", None) or 0
        self.cut_side: str = getattr(pretrained, "truncation_side", "right")
        is_pair = spec.kind == "reranker" and spec.prompt_template is None
        self.uses_types = is_pair and "token_type_ids" in getattr(pretrained, "model_input_names", ())
        self.splits_special = backend.encode_special_tokens  # tokenizer.json does not hold this
        self.images: Images | None = None  # set for a model that reads them
        self._cutters: dict[tuple[int, str], Tokenizer] = {}

    @classmethod
    def load(
        cls,
        name: str | Path,
        trust_remote_code: bool = False,
        kind: Kind | None = None,
        tokenizer: str | Path | None = None,
        tokenizer_options: dict[str, bool] | None = None,
        **spec_changes: Any,
    ) -> "TextTokenizer":
        """The tokenizer of the model `name`, or of the model `tokenizer` under `name`'s spec."""
        from transformers import AutoTokenizer, PreTrainedConfig

        folder = tower_folder(resolve_model(name))
        spec = read_spec(folder, kind)
        source = folder if tokenizer is None or str(tokenizer) == str(name) else tokenizer
        place = follow_pointers(Path(source).expanduser())
        if place.is_dir():  # a tokenizer's own folder, or a run or checkpoint that holds a model
            source = place if any(place.glob("tokenizer*")) else tower_folder(resolve_model(place))
        # Without a config, transformers would look for code behind a type such as llama_bidirec.
        legacy = str(read_json(Path(source) / "config.json").get("model_type")).endswith("_bidirec")
        try:
            pretrained = AutoTokenizer.from_pretrained(
                source,
                trust_remote_code=trust_remote_code,
                **({"config": PreTrainedConfig()} if legacy else {}),
                **(tokenizer_options or {}),
            )
            backend = pretrained.backend_tokenizer
        except Exception as error:  # the tokenizers library raises nothing narrower
            raise UserError(f"Cannot load a fast tokenizer (tokenizer.json) from {source}: {error}") from None
        backend.no_truncation()
        backend.no_padding()
        if spec.kind == "reranker":
            spec = spec.changed(prompt_template=_saved_template(pretrained))
        spec = spec.changed(**spec_changes)
        _force_special_tokens(pretrained, spec)
        if spec.lower_case:
            backend.normalizer = normalizers.Sequence(
                [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
            )
        result = cls(backend, spec, pretrained)
        result.images = Images.of_model(folder, spec, pretrained, trust_remote_code)
        return result

    def describe(self) -> dict[str, Any]:
        """What `restore` needs beside tokenizer.json, as JSON values."""
        return {"spec": dataclasses.asdict(self.spec), **{name: getattr(self, name) for name in _TRAITS}}

    @classmethod
    def restore(cls, folder: Path, description: dict[str, Any]) -> "TextTokenizer":
        """The tokenizer that `save` wrote to `folder`, without importing transformers or torch."""
        backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
        backend.no_truncation()
        backend.no_padding()
        dense = tuple(DenseSpec(**layer) for layer in description["spec"]["dense"])
        tokenizer = cls(backend, ModelSpec(**description["spec"] | {"dense": dense}))
        for name in _TRAITS:
            setattr(tokenizer, name, description[name])
        return tokenizer

    def overhead(self, role: Role) -> int:
        """The tokens that the prefix and the special tokens add to a text."""
        return len(self.backend.encode(self.spec.prefix(role)))

    def texts(
        self,
        texts: Sequence[str],
        role: Role,
        max_length: int | None = None,
        prefix: str | None = None,
        cut_side: str | None = None,
    ) -> list[Encoded]:
        """With `cut_side="left"`, a long text loses its start but keeps its prefix."""
        prefix = self.spec.prefix(role) if prefix is None else prefix
        unpooled = 0
        if prefix and not self.spec.include_prompt:
            unpooled = len(self.backend.encode(prefix)) - len(_special_tokens(self.backend)[1])
        max_length, texts = max_length or self.spec.max_length(role), list(texts)
        side = cut_side or self.cut_side
        plain = [
            _in_reach(prefix + text, max_length, side) for text in texts if not isinstance(text, ImagePassage)
        ]
        result = [
            Encoded(self._ids(each), None, unpooled, bool(each.overflowing), role == "query")
            for each in self._cutter(max_length, side).encode_batch_fast(plain)
        ]
        if cut_side == "left" and prefix:
            start = self.backend.encode(prefix.rstrip(" ")).ids
            start = start[: len(start) - len(_special_tokens(self.backend)[1])]
            for text in result:
                if text.cut and len(start) < len(text.ids):
                    text.ids[: len(start)] = start
        return self._with_images(result, texts, lambda _, text: (prefix, text), max_length, unpooled)

    def pairs(self, pairs: Sequence[tuple[str, str]], max_length: int | None = None) -> list[Encoded]:
        max_length = max_length or self.spec.passage_max_length
        inputs: list[Any]
        near = partial(_in_reach, tokens=max_length, side=self.cut_side)
        if self.spec.prompt_template is None:
            if any(isinstance(passage, ImagePassage) for _, passage in pairs):
                self._require_images()
                raise UserError("A reranker needs a prompt_template to read images. Set one.")
            # The library pairs every cut-off piece of one text with every piece of the other.
            queries = {
                query: self._clipped(near(query), 2 * max_length) for query in {query for query, _ in pairs}
            }
            inputs = [(queries[query], near(passage)) for query, passage in pairs]
        else:
            parts = split_template(self.spec.prompt_template)
            plain = (pair for pair in pairs if not isinstance(pair[1], ImagePassage))
            inputs = [near(_fill(parts, query=query, passage=passage)) for query, passage in plain]
        cutter = self._cutter(max_length, self.cut_side)
        typed = self.uses_types
        result = [
            Encoded(
                self._ids(each),
                np.array(each.type_ids, np.int8) if typed else None,
                0,
                bool(each.overflowing),
            )
            for each in cutter.encode_batch_fast(inputs)
        ]

        def around_image(row: int, text: str) -> tuple[str, str]:
            return "", _fill(parts, query=pairs[row][0], passage=text).rstrip()

        return self._with_images(result, [passage for _, passage in pairs], around_image, max_length)

    def _with_images(
        self,
        plain: list[Encoded],
        passages: Sequence[str],
        around: Callable[[int, str], tuple[str, str]],
        max_length: int,
        unpooled: int = 0,
    ) -> list[Encoded]:
        """`plain`, with the images among `passages` in their places.

        `around` gives the text before and after the image of a row. Only text counts against `max_length`.
        """
        if len(plain) == len(passages):
            return plain
        images, cutter = self._require_images(), self._cutter(max_length, "right")
        others = iter(plain)

        def encoded(row: int, passage: ImagePassage) -> Encoded:
            texts = around(row, passage.text if self.spec.use_text_in_document else "")
            ids, types, skipped, cut = images.tokens(passage, *texts, cutter)
            return Encoded(ids, types, skipped or unpooled, cut, image=passage)

        with ThreadPoolExecutor(images.threads) as pool:  # each image is decoded, for its size
            found = {
                row: pool.submit(encoded, row, passage)
                for row, passage in enumerate(passages)
                if isinstance(passage, ImagePassage)
            }
        return [found[row].result() if row in found else next(others) for row in range(len(passages))]

    def _require_images(self) -> Images:
        if self.images is None:
            raise UserError(
                "The passages hold images, and this model reads only text. Name an image-text model, "
                "or give the passages as text."
            )
        return self.images

    def save(self, folder: Path) -> None:
        self._pretrained.model_max_length = self.spec.passage_max_length
        self._pretrained.chat_template = None
        if self._pretrained.pad_token is None:  # other libraries cannot batch without one
            self._pretrained.pad_token = self._pretrained.eos_token or self._pretrained.unk_token
        if self.spec.prompt_template is not None:
            self._pretrained.chat_template = {
                _TEMPLATE_NAME: _as_jinja(self.spec.prompt_template, self.backend)
            }
        self._pretrained.save_pretrained(folder)
        # A family's own class would rebuild the tokenizer and lose forced tokens; this one reads the file.
        settings = read_json(folder / "tokenizer_config.json")
        if isinstance(settings.get("extra_special_tokens"), list):  # transformers 4 takes only a dict there
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        names = self._pretrained.model_input_names
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": names}
        write_json(folder / "tokenizer_config.json", settings)
        if self.images:
            self.images.save(folder)

    def _clipped(self, text: str, tokens: int) -> str:
        if len(text) <= tokens or len(offsets := self.backend.encode(text).offsets) <= tokens + 2:
            return text
        return text[: offsets[tokens][0]] if self.cut_side == "right" else text[offsets[-tokens][0] :]

    def _ids(self, encoding: Any) -> np.ndarray:
        # An empty text has no tokens under a tokenizer that adds none, but it still needs a vector.
        return np.array(encoding.ids or [self.pad_id], np.int32)

    def _cutter(self, max_length: int, side: str) -> Tokenizer:
        """A copy for each length, since threads share these and truncation is state."""
        if (max_length, side) not in self._cutters:
            cutter = Tokenizer.from_str(self.backend.to_str())
            cutter.encode_special_tokens = self.splits_special
            cutter.enable_truncation(max_length, direction=side)
            self._cutters[max_length, side] = cutter
        return self._cutters[max_length, side]


def _in_reach(text: str, tokens: int, side: str) -> str:
    """The library tokenizes all of a text before it cuts, at a cost of 200 bytes for each character."""
    room = tokens * _MOST_CHARS_IN_A_TOKEN
    return text[:room] if side == "right" else text[-room:]


def _fill(parts: list[str], **fields: str) -> str:
    return "".join(fields[part] if index % 2 else part for index, part in enumerate(parts))


def _special_tokens(backend: Tokenizer) -> tuple[list[str], list[str]]:
    """The tokens that are put before and after a single text."""
    encoding = backend.encode("a")
    own = [index for index, added in enumerate(encoding.special_tokens_mask) if not added]
    return encoding.tokens[: own[0]], encoding.tokens[own[-1] + 1 :]


def _force_special_tokens(pretrained: Any, spec: ModelSpec) -> None:
    """Build forced tokens into the tokenizer, so that whoever loads the saved one adds them too."""
    backend = pretrained.backend_tokenizer
    before, after = _special_tokens(backend)
    start = (
        [pretrained.bos_token]
        if spec.add_bos_token and pretrained.bos_token not in (None, *before[:1])
        else []
    )
    end = (
        [pretrained.eos_token]
        if spec.add_eos_token and pretrained.eos_token not in (None, *after[-1:])
        else []
    )
    if start or end:
        before, after = start + before, after + end
        backend.post_processor = processors.TemplateProcessing(
            single=[*before, "$A", *after],
            pair=[*before, "$A", *after, "$B:1", *after],
            special_tokens=[(token, backend.token_to_id(token)) for token in dict.fromkeys(before + after)],
        )


def _as_jinja(template: str, backend: Tokenizer) -> str:
    """The pair template as the chat template that sentence-transformers applies, special tokens included."""
    before, after = _special_tokens(backend)
    parts = split_template(template)
    parts[0], parts[-1] = "".join(before) + parts[0], "".join(after)
    roles = {"query": "query", "passage": "document"}
    return "".join(
        f"{{{{ (messages | selectattr('role', 'eq', '{roles[part]}') | first).content }}}}"
        if index % 2
        else f"{{{{ {json.dumps(part, ensure_ascii=False)} }}}}"
        for index, part in enumerate(parts)
    )


def _saved_template(pretrained: Any) -> str | None:
    if not isinstance(pretrained.chat_template, dict) or _TEMPLATE_NAME not in pretrained.chat_template:
        return None
    pair = [{"role": "query", "content": "\0q"}, {"role": "document", "content": "\0p"}]
    text = pretrained.apply_chat_template(pair, chat_template=_TEMPLATE_NAME, tokenize=False)
    before, after = _special_tokens(pretrained.backend_tokenizer)
    text = text.removeprefix("".join(before)).removesuffix("".join(after))
    return text.replace("{", "{{").replace("}", "}}").replace("\0q", "{query}").replace("\0p", "{passage}")
