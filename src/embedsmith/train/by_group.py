"""Fixed groups, as AutoModel forms them: each query with one positive and its own listed negatives."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from embedsmith import distributed
from embedsmith.errors import UserError
from embedsmith.models.device import to_device
from embedsmith.models.packing import output_rows, output_starts
from embedsmith.models.tokenizing import Encoded
from embedsmith.records import Question, column
from embedsmith.train.batch import Batch, Phase, Step, all_pairs
from embedsmith.train.examples import Examples


@dataclass(frozen=True)
class Grouping:
    queries_per_step: int
    n_passages: int
    temperature: float
    local_batch_size: int = 1
    positives: Literal["first", "cycle", "all"] = "first"
    in_batch: bool = False  # share passages among the local batches of all ranks
    detach_remote: bool = True
    shuffle: bool = True
    drop_last: bool = False
    tokens_at_once: int = 2**62  # groups that share nothing are batched up to this, over all ranks


class Group(NamedTuple):
    question: Question
    keys: list[str]  # the positive first
    known: Container[str]


def by_group(
    examples: Examples,
    rows: Sequence[int],
    grouping: Grouping,
    *,
    epochs: int,
    seed: int,
    batches: Callable[[list[Group]], list[Batch]] | None = None,
) -> Phase:
    """`batches` makes a step's batches of its groups, in place of the contrastive ones."""
    if grouping.n_passages > 1:
        listed = [bool(keys) for keys in column(examples.questions, "negatives")]
        for question in (examples.questions[row] for row in rows if not listed[row]):
            raise UserError(
                f"The question '{question.id}' has no negatives, and groups of {grouping.n_passages} "
                "passages need at least one. Add them with `embedsmith mine`, or train an embedder with "
                "batching=passages."
            )
    every = grouping.positives == "all"
    turns = [len(keys) if every else 1 for keys in column(examples.questions, "positives")]
    items = [(row, turn) for row in rows for turn in range(turns[row])]
    shared = grouping.local_batch_size * distributed.size()
    if grouping.in_batch and grouping.queries_per_step % shared:
        raise UserError(
            f"With in-batch negatives, global_batch_size ({grouping.queries_per_step}) must be a multiple of "
            f"local_batch_size times the number of ranks ({shared})."
        )
    count = len(items) - (len(items) % shared if grouping.drop_last else 0)
    if not count:
        raise UserError(
            f"drop_last leaves none of the {len(items)} examples. Turn it off or lower the batch size."
        )

    def step(chosen: list[tuple[int, int]]) -> list[Batch]:
        groups = [_group(examples, row, turn, grouping.n_passages) for row, turn in chosen]
        return batches(groups) if batches else _contrastive(examples, groups, grouping)

    def make_epoch(epoch: int) -> list[Step]:
        generator = torch.Generator().manual_seed(seed + epoch)  # the order of torch's DistributedSampler
        order = (
            torch.randperm(len(items), generator=generator).tolist()
            if grouping.shuffle
            else range(len(items))
        )
        shift = epoch if grouping.positives == "cycle" else 0
        chosen = [(items[index][0], items[index][1] + shift) for index in order[:count]]
        size = grouping.queries_per_step
        return [partial(step, chosen[start : start + size]) for start in range(0, count, size)]

    negatives = grouping.n_passages * (shared if grouping.in_batch else 1) - 1
    description = f"{count:,} queries in fixed groups, {negatives} negatives each"
    return Phase(description, epochs, math.ceil(count / grouping.queries_per_step), make_epoch)


def _group(examples: Examples, row: int, turn: int, size: int) -> Group:
    question = examples.questions[row]
    positive = question.positives[turn % len(question.positives)]
    return Group(question, [positive, *islice(cycle(question.negatives), size - 1)], examples.known[row])


def _contrastive(examples: Examples, groups: list[Group], grouping: Grouping) -> list[Batch]:
    if grouping.in_batch:
        shared = grouping.local_batch_size * distributed.size()
        parts = [len(groups[start : start + shared]) for start in range(0, len(groups), shared)]
    else:
        _texts(examples, groups)  # one call to the tokenizer for the whole step
        sizes = [sum(len(text.ids) for text in _texts(examples, [group])) for group in groups]
        parts, used = [0], 0
        for size in sizes:
            if used and used + size > grouping.tokens_at_once:
                parts, used = [*parts, 0], 0
            parts[-1], used = parts[-1] + 1, used + size
    remaining, weights = iter(groups), torch.full((len(groups),), 1 / len(groups))
    return [
        _batch(examples, list(islice(remaining, len(each))), each, grouping) for each in weights.split(parts)
    ]


def _texts(examples: Examples, groups: list[Group]) -> list[Encoded]:
    wanted = [(group.question, key) for group in groups for key in group.keys]
    if examples.tokenizer.spec.kind == "reranker":
        return examples.pairs(wanted)
    return examples.queries([group.question for group in groups]) + examples.passages(wanted)


def _batch(examples: Examples, groups: list[Group], weight: Tensor, grouping: Grouping) -> Batch:
    texts = _texts(examples, groups)
    distinct = {id(text): text for text in texts}
    place = {key: index for index, key in enumerate(distinct)}
    count, n = len(groups), grouping.n_passages
    in_batch, spec, temperature = grouping.in_batch, examples.tokenizer.spec, grouping.temperature
    # From the outputs of the distinct texts to those of `texts`, in which each has `sizes` rows.
    starts, places = output_starts(distinct.values(), spec.by_token), [place[id(text)] for text in texts]
    slots, sizes = output_rows(starts, places), np.diff(starts)[places].tolist()

    def score(outputs: Tensor) -> Tensor:
        outputs = outputs[to_device(slots, outputs.device)]
        if spec.kind == "reranker":
            return outputs.view(count, n) / temperature
        if not in_batch and spec.by_token:
            parts = outputs.split(sizes)
            members = [[row, *range(count + row * n, count + row * n + n)] for row in range(count)]
            return torch.cat(
                [
                    all_pairs(spec, [texts[at] for at in own], 1, temperature)(
                        torch.cat([parts[at] for at in own])
                    )
                    for own in members
                ]
            )
        queries, passages = outputs.tensor_split([sum(sizes[:count])])
        if not in_batch:
            return torch.einsum("qd,qnd->qn", queries, passages.view(count, n, -1)) / temperature
        against_all = all_pairs(spec, texts, count, temperature)
        scores = against_all(outputs)
        if grouping.detach_remote and distributed.size() > 1:
            ranks = torch.arange(count, device=outputs.device) % distributed.size()
            local = ranks[:, None] == ranks.repeat_interleave(n)
            scores = torch.where(local, scores, against_all(torch.cat([queries, passages.detach()])))
        return scores

    everyone = [key for group in groups for key in group.keys]
    known = torch.tensor(
        [[key in group.known for key in (everyone if in_batch else group.keys)] for group in groups]
    )
    target = torch.zeros(known.shape)
    target[torch.arange(count), torch.arange(count) * n * in_batch] = 1
    return Batch(list(distinct.values()), score, target, weight, allowed=~known | target.bool())
