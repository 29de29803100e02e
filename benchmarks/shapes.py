"""Texts of real lengths and models of real shapes, made offline, and the work that passes over them take."""

import json
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from embedsmith.models.model import TextModel
from embedsmith.models.tokenizing import Encoded
from embedsmith.records import Question, TrainingSet

GROUP = 5
Group = tuple[str, list[str]]  # a query and its passages, the positive first

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
_LLAMA = {"model_type": "llama", "is_causal": False, "use_cache": False}
SHAPES = {  # the config, its sizes and the longest text
    "MiniLM": ({"model_type": "bert"}, (384, 1536, 6, 12, 30522), 256),
    "Llama-3.2-1B": (_LLAMA | {"num_key_value_heads": 8}, (2048, 8192, 16, 32, 128256), 512),
    "tiny BERT": ({"model_type": "bert"}, (32, 64, 1, 4, 1000), 24),
    "tiny Llama": (_LLAMA | {"num_key_value_heads": 2}, (32, 64, 1, 4, 1000), 24),
}
_WORDS = (50, 128, 152, 162, 176, 200, 218, 245, 270, 311, 450)  # about the deciles of SciFact's abstracts


def read_passages(corpus: Path | None, count: int = 20_000) -> list[str]:
    """Those of a BEIR folder, or about `count` pieces of Python's reference. Distinct and shuffled."""
    if corpus:
        rows = map(json.loads, (corpus / "corpus.jsonl").read_text(encoding="utf-8").splitlines())
        texts = [f"{row.get('title', '')} {row['text']}".strip() for row in rows]
    else:
        rng, words = np.random.default_rng(0), " ".join(topics.values()).split()
        starts = rng.integers(len(words) - _WORDS[-1], size=count)
        lengths = np.interp(rng.uniform(0, 10, count), range(11), _WORDS).astype(int)
        texts = [" ".join(words[start : start + n]) for start, n in zip(starts, lengths, strict=True)]
    texts = [text for text in dict.fromkeys(texts) if text]
    return [texts[index] for index in np.random.default_rng(0).permutation(len(texts))]


def groups_of(texts: list[str], count: int) -> list[Group]:
    passages = [texts[start : start + GROUP] for start in range(0, count * GROUP, GROUP)]
    return [(" ".join(each[0].split()[3:15]), each) for each in passages]


def training_set(groups: list[Group]) -> TrainingSet:
    questions = [Question(query, query, texts[:1], texts[1:]) for query, texts in groups]
    return TrainingSet({text: text for _, texts in groups for text in texts}, questions)


def save_random_models(shape: str, texts: list[str], folder: Path, device: torch.device) -> None:
    """Write `folder/embedder` and `folder/reranker`, with the family's kind of tokenizer."""
    settings, sizes, longest = SHAPES[shape]
    options = {"vocab_size": sizes[-1], "special_tokens": ["<pad>", "<unk>"], "show_progress": False}
    if settings["model_type"] == "bert":
        backend, trainer = (
            Tokenizer(models.WordPiece(unk_token="<unk>")),
            trainers.WordPieceTrainer(**options),
        )
        backend.normalizer = normalizers.BertNormalizer()
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    else:
        backend, trainer = Tokenizer(models.BPE()), trainers.BpeTrainer(**options)
        backend.pre_tokenizer = pre_tokenizers.ByteLevel()
    backend.train_from_iterator(texts[:2000], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", model_max_length=longest)
    config = AutoConfig.for_model(**settings, **dict(zip(_SIZES, sizes, strict=True)), pad_token_id=0)
    config.num_labels = 1
    torch.manual_seed(0)
    with device:
        model = AutoModelForSequenceClassification.from_config(config, dtype=torch.bfloat16)
    for kind, part in (("reranker", model), ("embedder", model.base_model)):
        part.save_pretrained(folder / kind)
        tokenizer.save_pretrained(folder / kind)


def flops(model: TextModel, texts: list[Encoded], training: bool = False) -> float:
    """Of the blocks' matrix products and attention, on real tokens only. A pass that is repeated counts once.

    The backward pass costs a product for a layer's input, and another only if its weight is trained.
    """
    blocks, lengths = model.network.blocks(), np.array([len(text.ids) for text in texts], float)
    weights = [each for block in blocks for each in block.parameters() if each.dim() == 2]
    products = sum(each.numel() * (2 + each.requires_grad if training else 1) for each in weights)
    attention = 4 * len(blocks) * model.network.width * (lengths**2).sum()
    return 2 * products * lengths.sum() + (3 if training else 1) * attention
