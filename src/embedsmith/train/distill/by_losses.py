"""Distillation as AutoModel's EmbeddingDistillRecipe has it: fixed groups, a learnt projection, five losses.

Their losses each see one local batch, or those of all ranks. Here a whole step is encoded at once, and a mask
says which of its rows see each other.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, normalize

from embedsmith import distributed
from embedsmith.errors import UserError
from embedsmith.lazy import Lazy
from embedsmith.models.tokenizing import Encoded
from embedsmith.records import ImagePassage, Question, Role
from embedsmith.train.batch import Batch, Phase, cosine_distance, squared_distance
from embedsmith.train.by_group import Group, Grouping, by_group
from embedsmith.train.distill.config import Contrast, Losses, TeacherContrast
from embedsmith.train.distill.teacher import Teacher
from embedsmith.train.examples import Examples


class Sides(NamedTuple):
    """One model's vectors for some groups."""

    queries: Tensor  # [groups, width]
    passages: Tensor  # [groups, passages, width], each group's positive first


@dataclass(frozen=True)
class Neighbours:
    """Masks of `[groups, groups]`, but for `known`."""

    local: Tensor  # in the same local batch
    pooled: Tensor  # in local batches that the ranks run at the same time
    known: Tensor  # [groups, groups + negatives]: the candidates that are known to answer each query


def neighbours(known: Tensor, local_batch_size: int, ranks: int) -> Neighbours:
    """Rows are dealt out to the ranks in turn, as torch's DistributedSampler deals them."""
    rows = torch.arange(len(known), device=known.device)
    pool, rank = rows // (local_batch_size * ranks), rows % ranks
    pooled = pool[:, None] == pool
    return Neighbours(pooled & (rank[:, None] == rank), pooled, known)


def new_projection(width: int, teacher_width: int, seed: int, device: torch.device) -> dict[str, Tensor]:
    weight = torch.empty(teacher_width, width)
    torch.nn.init.xavier_uniform_(weight, generator=torch.Generator().manual_seed(seed))
    parts = {"projection.weight": weight, "projection.bias": torch.zeros(teacher_width)}
    return {name: each.to(device).requires_grad_() for name, each in parts.items()}


def by_losses(
    examples: Examples,
    grouping: Grouping,
    teacher: Teacher,
    losses: Losses,
    width: int,
    device: torch.device,
    *,
    instructed: bool,
    epochs: int,
    seed: int,
) -> tuple[Phase, dict[str, Tensor]]:
    """The phase, and the projection that it trains. `instructed`: the teacher reads the instructions."""
    questions, ranks = examples.questions, distributed.size()
    if grouping.n_passages == 1 and not all(each.use_in_batch_negatives for each in losses.contrasts):
        raise UserError("Groups of one passage have no negatives. Use more, or use_in_batch_negatives.")
    size, taught = (
        grouping.n_passages if each else 1 for each in (losses.contrasts, losses.nce_distill.weight)
    )
    grouping = replace(grouping, n_passages=size, in_batch=True)

    def prefix(role: Role, question: Question) -> str:
        return examples.prefix(role, question) if instructed else ""

    asked: dict[tuple[str, str], int] = {}
    shown: dict[tuple[str, str], int] = {}
    for question in questions:
        asked.setdefault((prefix("query", question), question.text), len(asked))
        positives = question.positives[: 1 if grouping.positives == "first" else None]
        for key in (*positives, *question.negatives[: taught - 1]):
            shown.setdefault((prefix("passage", question), key), len(shown))

    def passage(item: tuple[str, str]) -> str:
        text = examples.data.passages[item[1]]
        if item[0] and isinstance(text, ImagePassage):
            raise UserError("A teacher cannot read images with use_dataset_instruction. Use passage_prefix.")
        return item[0] + text if item[0] else text

    def batches(groups: list[Group]) -> list[Batch]:
        # As many whole pools as fit in memory are encoded together.
        pool = grouping.local_batch_size * ranks
        tokens = sum(len(text.ids) for text in _texts(examples, groups))
        span = pool * max(1, len(groups) * grouping.tokens_at_once // tokens // pool)
        return [batch(groups[start : start + span], len(groups)) for start in range(0, len(groups), span)]

    def batch(groups: list[Group], total: int) -> Batch:
        count = len(groups)
        queries = [asked[prefix("query", group.question), group.question.text] for group in groups]
        keys = [
            shown[prefix("passage", group.question), key] for group in groups for key in group.keys[:taught]
        ]
        target = Sides(
            torch.tensor(teacher_queries(queries), device=device),
            torch.tensor(teacher_passages(keys), device=device).view(count, taught, -1),
        )
        firsts = [group.keys[0] for group in groups]
        known = [[key in group.known for key in (*firsts, *group.keys[1:])] for group in groups]
        near = neighbours(torch.tensor(known, device=device), grouping.local_batch_size, ranks)

        def score(outputs: Tensor) -> Tensor:
            student = Sides(outputs[:count], outputs[count:].view(count, size, -1))
            return group_losses(losses, student, target, weights, near)

        texts, weight = _texts(examples, groups), torch.full((count,), 1 / total)
        return Batch(texts, score, torch.zeros(count), weight, loss=lambda each, _: each, heads=weights)

    phase = by_group(examples, range(len(questions)), grouping, epochs=epochs, seed=seed, batches=batches)
    teacher_queries = teacher(Lazy("".join, list(asked)), "query")
    teacher_passages = teacher(Lazy(passage, list(shown)), "passage")
    projection = new_projection(width, teacher_queries([0]).shape[1], seed, device) if losses.projects else {}
    weights = list(projection.values())
    description = f"{len(questions):,} queries in fixed groups, under a teacher model"
    return replace(phase, description=description), projection


def _texts(examples: Examples, groups: list[Group]) -> list[Encoded]:
    wanted = [(group.question, key) for group in groups for key in group.keys]
    return examples.queries([group.question for group in groups]) + examples.passages(wanted)


def group_losses(
    losses: Losses, student: Sides, teacher: Sides, projection: Sequence[Tensor], near: Neighbours
) -> Tensor:
    """Each group's loss. Their mean over a local batch is AutoModel's loss for it."""
    result = student.queries.new_zeros(len(student.queries))
    summed = near.local.sum(1)
    for ours, theirs in (student.queries, teacher.queries), (student.passages[:, 0], teacher.passages[:, 0]):
        if losses.projects:
            projected = linear(ours, *projection)
            cosine = cosine_distance(projected, theirs) * (summed if losses.cosine_reduction == "sum" else 1)
            pair = map(normalize, (projected, theirs)) if losses.mse_normalize else (projected, theirs)
            factor: Tensor | float = summed if losses.mse_reduction == "sum" else 1
            factor = factor / theirs.shape[1] if losses.mse_reduction == "mean" else factor
            result = (
                result + losses.cosine_weight * cosine + losses.mse_weight * factor * squared_distance(*pair)
            )
        if losses.score_weight:
            alike = (
                normalize(each) @ normalize(each).T / losses.score_temperature for each in (ours, theirs)
            )
            shares = (each.masked_fill(~near.local, -torch.inf).softmax(1) for each in alike)
            result = result + losses.score_weight * squared_distance(*shares)
    for contrast in losses.contrasts:
        directions = ("q2d", "d2q") if contrast.direction == "symmetric" else (contrast.direction,)
        for direction in directions:
            term = _contrast(contrast, direction == "q2d", student, teacher, near)
            result = result + contrast.weight / len(directions) * term
    return result


def _contrast(contrast: Contrast, forward: bool, student: Sides, teacher: Sides, near: Neighbours) -> Tensor:
    count = len(near.local)
    own = torch.eye(*near.known.shape, dtype=torch.bool, device=near.known.device)
    allowed = torch.ones_like(own)
    shared = near.pooled if contrast.cross_device_negatives else near.local
    allowed[:, :count] = shared if contrast.use_in_batch_negatives else own[:, :count]
    if not isinstance(contrast, TeacherContrast):
        allowed &= own | ~near.known
    allowed = allowed if forward else allowed[:, :count].T

    def log_shares(sides: Sides) -> Tensor:
        queries, passages = (normalize(each, dim=-1) for each in sides) if contrast.normalize else sides
        scores = queries @ passages[:, 0].T
        listed = torch.einsum("qd,qnd->qn", queries, passages[:, 1:])
        scores = torch.cat([scores, listed], 1) if forward else scores.T
        return (scores / contrast.temperature).masked_fill(~allowed, -torch.inf).log_softmax(1)

    ours = log_shares(student)
    if not isinstance(contrast, TeacherContrast):
        return -ours.diagonal()
    theirs = log_shares(teacher)
    if contrast.divergence == "mse":
        return squared_distance(ours.exp(), theirs.exp())
    gap = theirs - ours if contrast.divergence == "kl" else -ours
    return (theirs.exp() * gap.masked_fill(~allowed, 0)).sum(1)
