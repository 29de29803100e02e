"""`embedsmith mine`: add hard negatives to training data."""

from collections import Counter
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from embedsmith import distributed
from embedsmith.artifacts import Output, Summary
from embedsmith.errors import UserError
from embedsmith.formats.corpus_json import new_corpus_folders, write_with_corpora
from embedsmith.formats.examples import Dataset
from embedsmith.formats.sources import locate
from embedsmith.formats.training import as_training_set, source_digest
from embedsmith.hashing import digest
from embedsmith.layout import Layout
from embedsmith.models.source import model_digest
from embedsmith.settings import LoadSettings, LocalPath, SpecSettings

_ABSOLUTE_MARGIN = 0.05
_WITHOUT_EFFECT = (
    *("device", "attn_implementation", "cache_embeddings_dir", "load_embeddings_from_cache"),
    *("mining_batch_size", "query_embedding_batch_size", "document_embedding_batch_size"),
    *("corpus_chunk_size", "tokenizer_force_default", "multimodal_encoder"),
)


class MineConfig(LoadSettings, SpecSettings):
    model_name_or_path: str
    """The embedding model that finds the negatives."""
    train_qa_file_path: str
    """The training data, in any supported format."""
    train_file_output_path: LocalPath
    """The corpus-ID .json file to write."""
    overwrite: bool = False
    """Replace the output if it is already there."""
    tokenizer_name_or_path: str | None = None
    """Default: the model's own."""
    hard_negatives_to_mine: PositiveInt = 20
    """Negatives to find for each question."""
    hard_neg_margin: NonNegativeFloat | None = 0.95
    """With perc, the share of the weakest positive's score that a negative may reach. With abs, how far
    below that score it must stay (then 0.05 by default). null turns the margin off."""
    hard_neg_margin_type: Literal["perc", "abs"] = "perc"
    """How hard_neg_margin is read."""
    approximate_search: bool | None = None
    """Look for negatives in a faiss index, which may miss some of the nearest. Default: on a CPU, from 50,000
    questions and 200,000 passages."""
    use_negatives_from_file: bool = False
    """Keep the input's negatives, ahead of the mined ones."""
    use_dataset_instruction: bool = False
    """Put the instructions in a corpus's metadata in place of the prefixes, as training does."""
    cache_embeddings_dir: LocalPath | None = None
    """Where vectors are kept for reuse; all ranks must see it. Default: .embedsmith/ beside the output."""
    load_embeddings_from_cache: bool = False
    """Accepted and ignored: a vector is reused exactly when its text and model are the same."""
    mining_batch_size: PositiveInt = 128
    """Accepted and ignored: the search chooses its own blocks."""
    corpus_chunk_size: PositiveInt = 50000
    """Accepted and ignored: the search chooses its own blocks."""
    query_embedding_batch_size: PositiveInt = 16
    """Accepted and ignored: texts are batched by tokens."""
    document_embedding_batch_size: PositiveInt = 16
    """Accepted and ignored: texts are batched by tokens."""
    tokenizer_force_default: bool = False
    """Accepted and ignored: the tokenizer is always the stock Hugging Face one."""
    multimodal_encoder: dict[str, Any] | None = None
    """Accepted and ignored: images are read by the processor in the model's folder."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.train_file_output_path.suffix.lower() != ".json":
            raise ValueError("train_file_output_path must end in .json; `data convert` writes other formats")
        return self

    @property
    def margin(self) -> float | None:
        unset = self.hard_neg_margin_type == "abs" and "hard_neg_margin" not in self.model_fields_set
        return _ABSOLUTE_MARGIN if unset else self.hard_neg_margin


def mine(config: MineConfig) -> Summary:
    """Write the input's rows, with scored positives and mined negatives, as corpus-ID JSON."""
    path = config.train_file_output_path
    settings = config.identity(*_WITHOUT_EFFECT) | {"hard_neg_margin": config.margin}

    def output(*folders: str) -> Output:
        return Output(path.parent, f"mine-{path.name}", [path.name, *folders], config.overwrite)

    def look() -> tuple[object, Summary | None]:
        files = [file.resolve() for file in locate(config.train_qa_file_path).files]
        if path.resolve() in files:
            raise UserError(f"{path} is the input. Give train_file_output_path another name.")
        models = [model_digest(config.model_name_or_path), _tokenizer_digest(config.tokenizer_name_or_path)]
        inputs = [settings, files, source_digest(config.train_qa_file_path), models]
        summary = output().reusable(inputs)
        if summary is None and path.exists() and not config.overwrite:
            raise UserError(f"{path} is already there. Choose another output, or set overwrite=true.")
        return inputs, summary

    inputs, summary = distributed.on_first_rank(look)
    if summary is not None:
        return summary
    dataset = locate(config.train_qa_file_path).read()
    as_training_set(dataset)
    if not dataset.has_real_questions:
        raise UserError(
            f"{config.train_qa_file_path} has no questions to mine for. Cut-outs get no negatives."
        )

    def build(scratch: Path) -> Summary:
        mined, counts = _mined(dataset, config, settings)
        distributed.on_first_rank(lambda: write_with_corpora(mined, path, scratch))
        return {"output": str(path), "rows": len(mined.examples), **counts}

    return output(*new_corpus_folders(dataset, path).values()).produce(inputs, build, together=True)


def _tokenizer_digest(name: str | None) -> object:
    files = sorted(Path(name).expanduser().glob("*")) if name else []
    return [digest(file) for file in files if file.suffix in (".json", ".txt", ".model") and file.is_file()]


def _mined(dataset: Dataset, config: MineConfig, settings: Summary) -> tuple[Dataset, Summary]:
    """Each question is searched within its own corpus."""
    from embedsmith.models.embedder import Embedder
    from embedsmith.prepare.negatives import Rule, add_negatives, with_mining_record

    rule = Rule(
        config.hard_negatives_to_mine, config.margin, config.hard_neg_margin_type, config.approximate_search
    )
    cache = config.cache_embeddings_dir or Layout(config.train_file_output_path.parent).vectors
    counts: Counter[str] = Counter()
    loaded_with = None
    for corpus, part in zip(dataset.corpora.values(), dataset.by_corpus(), strict=True):
        if not part.has_real_questions:
            continue
        changes = config.spec_changes()
        if config.use_dataset_instruction:
            texts = {"query_prefix": corpus.instructions.query, "passage_prefix": corpus.instructions.passage}
            changes |= {key: f"{text} " for key, text in texts.items() if text}
        if changes != loaded_with:
            name, tokenizer, loaded_with = config.model_name_or_path, config.tokenizer_name_or_path, changes
            embedder = Embedder.load(
                name, config.device, config.trust_remote_code, tokenizer=tokenizer, **changes
            )
        counts.update(add_negatives(part, embedder, cache, rule, config.use_negatives_from_file))
    return with_mining_record(dataset, settings, embedder), dict(counts)
