"""From settings, data and a model to the plan and the learning rates: every default that depends on them."""

from dataclasses import replace

from embedsmith import distributed
from embedsmith.models.embedder import Embedder
from embedsmith.models.model import TextModel
from embedsmith.records import TrainingSet
from embedsmith.search.vectors import VectorCache
from embedsmith.train.batch import Plan
from embedsmith.train.by_group import Grouping, by_group
from embedsmith.train.by_passage import by_passage
from embedsmith.train.config import TrainConfig
from embedsmith.train.examples import Examples
from embedsmith.train.optimizer import Schedule

_LONGEST_BY_DEFAULT = 512
_SMALL_WIDTH = 768


def training_plan(
    config: TrainConfig, data: TrainingSet, model: TextModel, tokens: int, cache: VectorCache
) -> Plan:
    """Cut-out queries first, under a teacher, then the questions with labels. `model` is still the base."""
    examples = _examples(config, data, model)
    cutouts = [row for row, question in enumerate(data.questions) if question.origin == "cutout"]
    labelled = [row for row, question in enumerate(data.questions) if question.origin != "cutout"]
    epochs = config.num_epochs or (3 if config.kind == "embedder" else 1)
    phases = []
    if cutouts and isinstance(model, Embedder):
        from embedsmith.train.by_teacher import Teacher, by_teacher

        passages, queries = list(data.passages.values()), [data.questions[row].text for row in cutouts]
        vectors = cache.encode(model, passages, "passage"), cache.encode(model, queries, "query")
        teacher = Teacher(passages, queries, *vectors, model.network.device)
        phases.append(
            by_teacher(examples, cutouts, teacher, queries_per_step=config.cutouts_per_step, seed=config.seed)
        )
    if labelled and isinstance(model, Embedder) and not config.grouped:
        phase = by_passage(
            examples,
            labelled,
            lambda texts: cache.encode(model, texts, "passage"),
            epochs=epochs,
            passages_per_batch=config.passages_per_batch,
            negatives_per_batch=config.negatives_per_batch,
            temperature=_temperature(config, model),
            seed=config.seed,
        )
        phases.append(phase)
    elif labelled:
        grouping = _grouping(config, model, len(labelled), tokens)
        phases.append(by_group(examples, labelled, grouping, epochs=epochs, seed=config.seed))
    return Plan(*phases)


def validation_plan(config: TrainConfig, data: TrainingSet, model: TextModel, tokens: int) -> Plan:
    """Each question in its own group, or with those of its neighbours when the data lists no negatives."""
    grouping = _grouping(config, model, len(data.questions), tokens)
    grouping = replace(grouping, shuffle=False, drop_last=False, positives="first", in_batch=False)
    grouping = replace(grouping, n_passages=config.val_n_passages or grouping.n_passages)
    if config.kind == "embedder" and (
        grouping.n_passages == 1 or not any(q.negatives for q in data.questions)
    ):
        pool = 32 * distributed.size()
        grouping = Grouping(pool, 1, grouping.temperature, local_batch_size=32, in_batch=True, shuffle=False)
    return Plan(
        by_group(_examples(config, data, model), range(len(data.questions)), grouping, epochs=1, seed=0)
    )


def schedule(config: TrainConfig, model: TextModel, steps: int) -> Schedule:
    # Wider models want proportionally smaller steps, and adapters larger ones.
    rate = 6e-5 if config.kind == "embedder" and not config.grouped else 3e-5
    peak = config.learning_rate or rate * min(1, 384 / model.network.width) * (5 if config.lora_dim else 1)
    warmup = min(1000, steps // 10) if config.lr_warmup_steps is None else config.lr_warmup_steps
    return Schedule(
        peak=peak,
        start=peak / 10 if config.init_lr is None else config.init_lr,
        floor=peak / 100 if config.min_lr is None else config.min_lr,
        warmup=min(warmup, steps - 1),
        end=config.lr_decay_steps or steps,
        style=config.lr_decay_style,
    )


def embedding_lr_factor(config: TrainConfig, data: TrainingSet, model: TextModel) -> float:
    """Each word is seen seldom, so its embedding needs larger steps to learn the domain's terms."""
    if config.kind == "reranker" or config.grouped or model.network.width > _SMALL_WIDTH:
        return config.embedding_lr_factor or 1
    return config.embedding_lr_factor or (60 if any(q.origin == "cutout" for q in data.questions) else 20)


def _examples(config: TrainConfig, data: TrainingSet, model: TextModel) -> Examples:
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


def _grouping(config: TrainConfig, model: TextModel, rows: int, tokens: int) -> Grouping:
    local = config.local_batch_size or 4
    size = 128 if rows >= 2000 else max(16, min(64, rows // 8))
    if config.kind == "reranker" and model.network.width <= _SMALL_WIDTH and rows < 2000:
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
    if not model.spec.l2_normalize:
        return config.temperature or 1.0
    return config.temperature or (0.02 if config.grouped else 1 / 30)
