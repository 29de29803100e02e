"""A square layer after pooling, fitted on stored vectors before any weight of the model moves.

It turns up the directions that tell this corpus's passages apart, for the price of no pass over any text.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from embedsmith.models.network import Dense, Network
from embedsmith.models.spec import DenseSpec
from embedsmith.progress import progress
from embedsmith.train.teacher import Teacher

_FEWEST_STEPS, _MOST_STEPS, _QUERIES_PER_STEP = 8, 48, 768
_MOST_PASSES = 3  # with more, the layer learns these very queries
_RATE = 2e-3  # at a width of 384
SHARPNESS = 2.0  # the student's first scale, in inverse spreads


def fit(
    teacher: Teacher, *, queries_only: bool, sizes: Sequence[int] | None, seed: int
) -> tuple[Tensor, float]:
    """The matrix, on the CPU, and the factor that makes logits of the scores that follow from it.

    With `sizes`, each of these first parts of a vector has to rank as the teacher does.
    """
    passages, queries = teacher.index, teacher.queries
    width = passages.shape[1]
    matrix = torch.eye(width, device=passages.device, requires_grad=True)
    log_scale = torch.tensor(math.log(SHARPNESS / teacher.spread), device=passages.device, requires_grad=True)
    optimizer = torch.optim.Adam(
        [{"params": [matrix], "lr": _RATE * 384 / width}, {"params": [log_scale], "lr": 0.02}]
    )
    steps = min(_MOST_STEPS, max(_FEWEST_STEPS, _MOST_PASSES * len(queries) // _QUERIES_PER_STEP))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)

    order = np.random.default_rng(seed).permutation(len(queries))
    with progress("Fitting a layer to the corpus", steps) as advance:
        for rows in np.resize(order, (steps, min(len(order), _QUERIES_PER_STEP))):
            index = passages if queries_only else passages @ matrix
            asked, target = queries[rows] @ matrix, teacher.target(rows)
            losses = [
                cross_entropy(
                    normalize(asked[:, :size]) * log_scale.exp() @ normalize(index[:, :size]).T, target
                )
                for size in sizes or [width]
            ]
            torch.stack(losses).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            advance(1)
    return matrix.detach().cpu(), float(log_scale.detach().exp())


def apply(matrix: Tensor, vectors: Tensor) -> Tensor:
    return normalize(vectors @ matrix.to(vectors.device))


@torch.no_grad()
def append(network: Network, matrix: Tensor) -> None:
    """Make the network multiply its vectors by `matrix`, as a sentence-transformers Dense layer."""
    spec = DenseSpec(len(matrix), len(matrix), bias=False)
    layer = Dense(spec).to(network.device)
    layer.linear.weight.copy_(matrix.T)
    network.dense.append(layer)
    network.spec = replace(network.spec, dense=(*network.spec.dense, spec))


def match(plain: Network, tuned: Network) -> None:
    """Give `plain` the layer that was appended to `tuned`, if one was."""
    for layer in list(tuned.dense)[len(plain.dense) :]:
        append(plain, layer.get_parameter("linear.weight").T)
