"""From settings, data and a model to the plan, with every default that depends on them."""

from dataclasses import replace

import numpy as np

from embedsmith import distributed
from embedsmith.errors import UserError
from embedsmith.lazy import Keyed, pick
from embedsmith.models.embedder import Embedder
from embedsmith.models.model import TextModel
from embedsmith.records import TrainingSet, column, texts_of
from embedsmith.search.vectors import VectorCache
from embedsmith.train import head
from embedsmith.train.batch import Phase, Plan
from embedsmith.train.by_group import Grouping, by_group
from embedsmith.train.by_index import MOST_PASSAGES, asked_first, by_index, labelled_ranking
from embedsmith.train.by_passage import by_passage
from embedsmith.train.config import TrainConfig
from embedsmith.train.examples import Examples
from embedsmith.train.rates import SMALL_WIDTH

_LONGEST_BY_DEFAULT = 512
_PLAIN_TEMPERATURE, _TEMPERATURES = 1 / 30, (0.02, 0.0625)
_PROBES, _FEWEST_PROBES = 64, 16


def training_plan(
    config: TrainConfig, data: TrainingSet, model: TextModel, tokens: int, cache: VectorCache
) -> Plan:
    """Cut-out queries first, under a teacher, then the questions with labels.

    `model` comes as the base. Cut-out queries add a layer to it, after which `cache` must not see it again.
    """
    examples, origins = examples_of(config, data, model), list(column(data.questions, "origin"))
    cutouts = [row for row, origin in enumerate(origins) if origin == "cutout"]
    labelled = [row for row, origin in enumerate(origins) if origin != "cutout"]
    if model.spec.by_token and (config.keep_index or not labelled):
        raise UserError(
            "pooling=colbert needs labelled questions, and cannot keep an index. "
            "Set train_data_path, or name an LLM with qa_generation_model."
        )
    if not isinstance(model, Embedder):
        return Plan(*([_with_labels(config, examples, labelled, model, tokens)] if labelled else []))
    # An index to keep is embedded before the layer is added; a temperature is measured after.
    last = [_with_index(config, examples, labelled, model, cache)] if labelled and config.keep_index else []
    taught = cutouts and not model.spec.by_token
    first = [_with_teacher(config, examples, cutouts, model, cache)] if taught else []
    if labelled and not config.keep_index:
        last = [_with_labels(config, examples, labelled, model, tokens)]
    return Plan(*first, *last)


def _with_labels(
    config: TrainConfig, examples: Examples, rows: list[int], model: TextModel, tokens: int
) -> Phase:
    if not isinstance(model, Embedder) or config.grouped:
        grouping = grouping_of(config, model, len(rows), tokens)
        return by_group(examples, rows, grouping, epochs=_epochs(config), seed=config.seed)
    if config.temperature or model.spec.by_token or not model.spec.l2_normalize:
        temperature = _temperature(config, model)
    else:
        temperature = distributed.on_first_rank(lambda: _measured_temperature(examples, rows, model))
    return by_passage(
        examples,
        rows,
        epochs=_epochs(config),
        passages_per_batch=config.passages_per_batch,
        negatives_per_batch=config.negatives_per_batch,
        temperature=temperature,
        seed=config.seed,
    )


def _measured_temperature(examples: Examples, rows: list[int], model: Embedder) -> float:
    """In step with the spread of the model's cosines, which differs fivefold among models.

    Questions spread among themselves as they do against passages, and cost far less to embed.
    """
    texts = column(examples.questions, "text")
    sample = list(dict.fromkeys(texts[rows[int(at)]] for at in np.linspace(0, len(rows) - 1, _PROBES)))
    if len(sample) < _FEWEST_PROBES:
        return _PLAIN_TEMPERATURE
    vectors = model.encode_queries(sample)
    spread = (vectors @ vectors.T)[np.triu_indices(len(sample), 1)].std()
    return round(float(np.clip(spread / head.SHARPNESS, *_TEMPERATURES)), 3)


def _with_index(
    config: TrainConfig, examples: Examples, rows: list[int], model: Embedder, cache: VectorCache
) -> Phase:
    keys = asked_first(examples.data, rows, config.seed)
    vectors = cache.encode(model, texts_of(examples.data.passages, keys), "passage")
    return by_index(
        examples,
        rows,
        labelled_ranking(examples, rows, keys, vectors, model.network.device),
        f"{len(rows):,} questions, each ranking the base model's passage vectors",
        scale=1 / _temperature(config, model),
        queries_per_step=max(16, min(128, len(rows) // 20)),
        epochs=_epochs(config),
        seed=config.seed,
    )


def _epochs(config: TrainConfig) -> int:
    return config.num_epochs or (3 if config.kind == "embedder" else 1)


def _with_teacher(
    config: TrainConfig, examples: Examples, rows: list[int], model: Embedder, cache: VectorCache
) -> Phase:
    from embedsmith.search.windows import windows
    from embedsmith.train.teacher import Teacher

    data = examples.data
    keys = asked_first(data, rows, config.seed)[:MOST_PASSAGES]
    cut = windows(Keyed(keys, texts_of(data.passages, keys)), model.tokenizer)
    last = MOST_PASSAGES if len(cut.texts) > MOST_PASSAGES else None
    passages, ranked = cut.texts[:last], set(cut.owners[:last])
    positives = column(data.questions, "positives")
    rows = [row for row in rows if positives[row][0] in ranked] or rows
    queries = pick(column(data.questions, "text"), rows)
    vectors = cache.encode(model, passages, "passage"), cache.encode(model, queries, "query")
    teacher = Teacher(passages, queries, *vectors, model.network.device, config.word_weight or 1.0)

    sizes = config.matryoshka_dims and sorted({model.dimension, *config.matryoshka_dims})
    index, scale = teacher.index, head.SHARPNESS / teacher.spread
    if model.spec.l2_normalize:
        matrix, scale = distributed.on_first_rank(
            lambda: head.fit(teacher, queries_only=config.keep_index, sizes=sizes, seed=config.seed)
        )
        head.append(model.network, matrix)
        index = index if config.keep_index else head.apply(matrix, index)
    return by_index(
        examples,
        rows,
        lambda chosen: (index, teacher.target(chosen)),
        f"{len(rows):,} cut-out queries, each ranking {len(index):,} passages as a teacher does",
        scale=scale,
        queries_per_step=config.cutouts_per_step,
        epochs=1,
        seed=config.seed,
    )


def validation_plan(config: TrainConfig, data: TrainingSet, model: TextModel, tokens: int) -> Plan:
    """Each question in its own group, or with those of its neighbours when the data lists no negatives."""
    grouping = grouping_of(config, model, len(data.questions), tokens)
    grouping = replace(grouping, shuffle=False, drop_last=False, positives="first", in_batch=False)
    grouping = replace(grouping, n_passages=config.val_n_passages or grouping.n_passages)
    if config.kind == "embedder" and (
        grouping.n_passages == 1 or not any(column(data.questions, "negatives"))
    ):
        pool = 32 * distributed.size()
        grouping = Grouping(pool, 1, grouping.temperature, local_batch_size=32, in_batch=True, shuffle=False)
    return Plan(
        by_group(examples_of(config, data, model), range(len(data.questions)), grouping, epochs=1, seed=0)
    )


def examples_of(config: TrainConfig, data: TrainingSet, model: TextModel) -> Examples:
    spec = model.spec
    return Examples(
        data,
        model.tokenizer,
        config.query_max_length or min(spec.query_max_length, _LONGEST_BY_DEFAULT),
        config.rerank_max_length
        or config.passage_max_length
        or min(spec.passage_max_length, _LONGEST_BY_DEFAULT),
        config.use_dataset_instruction,
    )


def grouping_of(config: TrainConfig, model: TextModel, rows: int, tokens: int) -> Grouping:
    local = config.local_batch_size or 4
    size = 128 if rows >= 2000 else max(16, min(64, rows // 8))
    if config.kind == "reranker" and model.network.width <= SMALL_WIDTH and rows < 2000:
        size = 8
    if config.in_batch_negatives:
        size = max(1, size // (local * distributed.size())) * local * distributed.size()
    return Grouping(
        queries_per_step=config.global_batch_size or size,
        n_passages=config.train_n_passages or 5,
        temperature=_temperature(config, model),
        local_batch_size=local,
        positives=config.positives,
        in_batch=config.in_batch_negatives,
        detach_remote=config.detach_remote_negatives,
        shuffle=config.shuffle,
        drop_last=config.drop_last,
        tokens_at_once=tokens * distributed.size(),
    )


def _temperature(config: TrainConfig, model: TextModel) -> float:
    if model.spec.by_token:  # MaxSim is a sum over the query's tokens
        return config.temperature or 0.3
    if not model.spec.l2_normalize:
        return config.temperature or 1.0
    return config.temperature or (0.02 if config.grouped else _PLAIN_TEMPERATURE)
