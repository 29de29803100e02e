"""The peers of race.py. Each trains a loaded SentenceTransformer, and gets the settings that speed it up:
no dropout, and fused AdamW."""

import math
import random
import tempfile

import torch
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.util import batch_to_device
from transformers import get_cosine_schedule_with_warmup

from embedsmith.records import TrainingSet

NEGATIVES, MARGIN, MICRO_BATCH, TEMPERATURE, WARMUP = 4, 0.95, 4, 0.02, 5


def load(name: str) -> SentenceTransformer:
    model = SentenceTransformer(name)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    return model


def mine(model: SentenceTransformer, data: TrainingSet) -> list[list[str]]:
    """NVIDIA's rows: a query, one positive, and the best passages under 95% of its weakest positive."""
    texts, place = list(data.passages.values()), {key: at for at, key in enumerate(data.passages)}
    passages = model.encode_document(texts, batch_size=8, convert_to_tensor=True)
    queries = model.encode_query([question.text for question in data.questions], convert_to_tensor=True)
    rows = []
    for question, scores in zip(data.questions, model.similarity(queries, passages), strict=True):
        positives = [place[key] for key in question.positives]
        scores[scores > MARGIN * scores[positives].min()] = scores[positives] = -math.inf
        negatives = [texts[at] for at in scores.topk(NEGATIVES).indices]
        rows += [[question.text, texts[at], *negatives] for at in positives]
    return rows


def nvidia(model: SentenceTransformer, rows: list[list[str]], epochs: float, batch: int, rate: float) -> None:
    """Each query against its own five passages, padded, four queries at a time."""
    shuffled = [
        row for epoch in range(math.ceil(epochs)) for row in random.Random(epoch).sample(rows, len(rows))
    ]
    steps = int(epochs * len(rows)) // batch
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.01, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, WARMUP, steps)

    def encode(texts: list[str]) -> torch.Tensor:
        inputs = batch_to_device(model.preprocess(texts), model.device)
        return torch.nn.functional.normalize(model(inputs)["sentence_embedding"])

    for step in range(steps):
        for start in range(step * batch, (step + 1) * batch, MICRO_BATCH):
            part = shuffled[start : start + MICRO_BATCH]
            queries = encode([row[0] for row in part])
            passages = encode([text for row in part for text in row[1:]]).unflatten(0, (len(part), -1))
            logits = torch.einsum("qd,qpd->qp", queries, passages) / TEMPERATURE
            (-logits.log_softmax(1)[:, 0].sum() / batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def sentence_transformers(
    model: SentenceTransformer, data: TrainingSet, epochs: float, batch: int, rate: float, scale: float
) -> None:
    """Pairs with in-batch negatives and no duplicates in a batch, by its own trainer."""
    pairs = [
        {"anchor": question.text, "positive": data.passages[key]}
        for question in data.questions
        for key in question.positives
    ]
    with tempfile.TemporaryDirectory() as folder:
        arguments = SentenceTransformerTrainingArguments(
            folder,
            num_train_epochs=epochs,
            per_device_train_batch_size=batch,
            learning_rate=rate,
            warmup_steps=WARMUP,
            optim="adamw_torch_fused",
            batch_sampler="no_duplicates",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        loss = MultipleNegativesRankingLoss(model, scale=scale)
        SentenceTransformerTrainer(model, arguments, Dataset.from_list(pairs), loss=loss).train()
