"""The prep stage: split questions into train, dev and test, and mine negatives for the training ones."""

import logging
import math
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from embedsmith import distributed
from embedsmith.artifacts import Output, Summary
from embedsmith.errors import UserError
from embedsmith.formats import beir
from embedsmith.formats.copies import question_key
from embedsmith.formats.corpora import Corpus
from embedsmith.formats.examples import Dataset
from embedsmith.formats.holdout import DEV_SHARE
from embedsmith.formats.hub import local_path
from embedsmith.formats.sources import locate
from embedsmith.formats.training import read_training_set, source_digest
from embedsmith.hashing import digest
from embedsmith.models.source import model_digest
from embedsmith.prepare import assemble
from embedsmith.prepare.generated import read_documents, record_files
from embedsmith.prepare.split import Part, split
from embedsmith.settings import DEFAULT_EMBEDDER, LoadSettings, LocalPath, SpecSettings, StageSettings

log = logging.getLogger(__name__)

Ratio = Annotated[float, Field(ge=0, le=1)]

_FEW_TRAINING_QUESTIONS = 100
_FEW_TEST_QUESTIONS = 50
_MODEL_SETTINGS = {"base_model", "trust_remote_code", *SpecSettings.model_fields}
_MINING_SETTINGS = {"hard_negatives_to_mine", "hard_neg_margin", "approximate_search", *_MODEL_SETTINGS}
_WITHOUT_EFFECT = ("device", "attn_implementation", "mining_batch_size", "artifact_recipe", "split_strategy")
_PATHS = (
    "output_dir",
    "sdg_input_path",
    "train_input_file",
    "train_data_path",
    "eval_data_path",
    "groups_json",
)


class PrepConfig(StageSettings, LoadSettings, SpecSettings):
    sdg_input_path: str | None = None
    """Generated records: a manifest, a .json, .jsonl or .parquet file, or a folder of them. Default: the
    sdg stage's output, if there is any."""
    train_data_path: str | list[str] | None = None
    """Your own labelled pairs, in any training format. They join the generated ones and are split by
    question."""
    eval_data_path: str | None = None
    """Your own BEIR test set. No test split is then held out, and its queries are never trained on."""
    train_input_file: str | None = None
    """Training data to mine and unroll as it is, with no split and no generated records."""
    output_dir: LocalPath | None = None
    """Default: stage1_data_prep under artifact_root."""
    corpus_id: Annotated[str, Field(min_length=1)] = "corpus"
    """The corpus's name in the files written."""
    base_model: str = DEFAULT_EMBEDDER
    """The embedding model that finds the negatives."""
    quality_threshold: NonNegativeFloat = 7.0
    """The lowest judge's score, out of 10, that a generated question may have."""
    max_pos_docs: PositiveInt = 5
    """A generated question that cites more chunks than this is left out."""
    train_ratio: Ratio | None = None
    """The share of questions to train on. Default: what the other two leave, 0.8."""
    val_ratio: Ratio | None = None
    """The share for choosing a checkpoint. Default: 0.1, or its part of what train_ratio leaves."""
    test_ratio: Ratio | None = None
    """The share for the final report. Default: 0.1, or its part of what train_ratio leaves."""
    keep_cutouts: bool = False
    """Keep cut-out queries for training even when there are enough real questions."""
    conversion_seed: int = 42
    """The seed of the split."""
    groups_json: LocalPath | list[LocalPath] | None = None
    """Files that list further groups of documents to keep on one side of the split."""
    split_strategy: Literal["random", "dedupped", "cluster"] = "random"
    """Accepted and ignored: near-duplicates and the groups in groups_json are always kept together."""
    use_group_id_in_eval: bool = False
    """Name the test corpus's passages by their training ids, not d0, d1..."""
    hard_negatives_to_mine: NonNegativeInt = 5
    """Negatives to find for each training question. With 0, no model is loaded."""
    hard_neg_margin: NonNegativeFloat | None = 0.95
    """The share of the weakest positive's score that a negative may reach. null turns the margin off."""
    approximate_search: bool | None = None
    """Look for negatives in a faiss index, which may miss some of the nearest. Default: on a CPU, from 50,000
    questions and 200,000 passages."""
    mining_batch_size: PositiveInt = 128
    """Accepted and ignored: the search chooses its own blocks."""
    artifact_recipe: Literal["embed", "rerank"] = "embed"
    """Accepted and ignored: both kinds of model train on the same files."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.train_input_file and (self.sdg_input_path or self.train_data_path):
            raise ValueError(
                "train_input_file is used alone. To add pairs to other data, list them in train_data_path"
            )
        train, dev, test = self.ratios
        if min(dev, test) < 0 or not math.isclose(train + dev + test, 1, abs_tol=1e-6):
            raise ValueError("train_ratio, val_ratio and test_ratio must add up to 1")
        if train <= 0:
            raise ValueError("train_ratio, val_ratio and test_ratio leave nothing to train on")
        return self

    @property
    def ratios(self) -> tuple[float, float, float]:
        given = (self.val_ratio, self.test_ratio)
        default = DEV_SHARE
        if self.train_ratio is not None and None in given:
            left = 1 - self.train_ratio - sum(ratio or 0 for ratio in given)
            default = round(left / given.count(None), 9)
        dev, test = (default if ratio is None else ratio for ratio in given)
        return round(1 - dev - test, 9) if self.train_ratio is None else self.train_ratio, dev, test

    @property
    def folder(self) -> Path:
        return self.output_dir or self.layout.prep

    @property
    def output(self) -> Output:
        return Output(self.folder, "prep", assemble.NAMES, self.overwrite)

    @property
    def labelled(self) -> list[str]:
        sources = self.train_input_file or self.train_data_path or []
        return sources if isinstance(sources, list) else [sources]

    @property
    def group_files(self) -> list[Path]:
        return [self.groups_json] if isinstance(self.groups_json, Path) else self.groups_json or []


def prep(config: PrepConfig) -> Summary:
    """Write the corpus, the training and dev questions, and a BEIR test set. Every rank makes this call."""
    output = config.output

    def look() -> tuple[object, Summary | None]:
        inputs = _inputs(config)
        # The model is among the inputs only when there was something to mine.
        mined = bool((output.summary() or {}).get("mining")) and config.hard_negatives_to_mine > 0
        if (summary := output.reusable([inputs, _model(config) if mined else None])) is None:
            output.check_writable()
        return inputs, summary

    inputs, summary = distributed.on_first_rank(look)
    if summary is not None:
        log.info("prep: up to date")
        return summary
    data = _prepared(config)
    mining = config.hard_negatives_to_mine > 0 and data.train.has_real_questions
    model = distributed.on_first_rank(lambda: _model(config)) if mining else None

    def build(folder: Path) -> Summary:
        mined, counts = _mined(config, data) if mining else (data.train, None)

        def write() -> Summary:
            assemble.write_prepared(data, mined, folder, config.use_group_id_in_eval)
            return _report(data) | {"mining": counts}

        return distributed.on_first_rank(write)

    summary = output.produce([inputs, model], build, together=True)
    distributed.on_first_rank(lambda: assemble.remove_empty_test_folder(config.folder))
    return summary


def _mined(config: PrepConfig, data: assemble.Prepared) -> tuple[Dataset, Summary]:
    from embedsmith.models.embedder import Embedder
    from embedsmith.prepare.negatives import Rule, add_negatives, with_mining_record

    name = config.base_model
    rule = Rule(config.hard_negatives_to_mine, config.hard_neg_margin, approximate=config.approximate_search)
    embedder = Embedder.load(name, config.device, config.trust_remote_code, **config.spec_changes())
    mined = replace(data.train, examples=[replace(example) for example in data.train.examples])
    counts = add_negatives(
        mined, embedder, config.layout.vectors, rule, keep_listed=True, held_out=data.held_out
    )
    settings = config.model_dump(include=_MINING_SETTINGS - {"base_model"})
    settings |= {"model_name_or_path": name, "hard_neg_margin_type": rule.margin_type}
    return with_mining_record(mined, settings, embedder), counts


def _generated_files(config: PrepConfig) -> list[Path]:
    if config.sdg_input_path:
        return record_files(config.sdg_input_path)
    refused = config.train_input_file or "sdg_input_path" in config.model_fields_set
    if config.labelled and (refused or not any(config.layout.sdg.glob("[!.]*.json*"))):
        return []
    return record_files(config.layout.sdg)


def _model(config: PrepConfig) -> object:
    return [model_digest(config.base_model), config.model_dump(include=_MODEL_SETTINGS)]


def _inputs(config: PrepConfig) -> object:
    files = [*_generated_files(config), *config.group_files]
    if config.eval_data_path:
        files += beir.collection_files(local_path(config.eval_data_path), "test")
    for path in config.group_files:
        if not path.is_file():
            raise UserError(f"There is no file {path}. Correct groups_json.")
    ours = [(config.folder / name).resolve() for name in assemble.NAMES]
    for path in (*files, *(file for source in config.labelled for file in locate(source).files)):
        if any(path.resolve().is_relative_to(name) for name in ours):
            raise UserError(f"{path} is an input, and prep would replace it. Choose another output_dir.")
    return [
        config.identity(*_WITHOUT_EFFECT, *_PATHS, *_MODEL_SETTINGS),
        [digest(path) for path in files],
        config.labelled and source_digest(config.labelled),
        bool(config.train_input_file),
    ]


def _prepared(config: PrepConfig) -> assemble.Prepared:
    from embedsmith.prepare.grouping import by_section, group_documents

    dropped: Counter[str] = Counter()
    files = _generated_files(config)
    log.info("prep: reading %s", ", ".join(map(str, [*files[:1], *config.labelled])))
    passages, documents, texts = read_documents(files, config.quality_threshold, config.max_pos_docs, dropped)
    corpus, labelled = Corpus(config.corpus_id, passages), []
    if config.labelled:
        remine = bool(config.train_input_file and config.hard_negatives_to_mine)
        labelled = assemble.merge_labelled(corpus, read_training_set(config.labelled), not remine)
    _, dev, test = config.ratios
    shares: dict[Part, float] = {"dev": dev, "test": 0 if config.eval_data_path else test}
    queries = beir.read_collection(config.eval_data_path).queries if config.eval_data_path else {}
    reserved = frozenset(map(question_key, queries.values()))
    if config.train_input_file:
        shares = {"dev": 0, "test": 0}
    groups = group_documents(documents, texts, config.group_files if documents else ())
    if not labelled and not config.group_files:
        groups = by_section(groups, sum(share > 0 for share in shares.values()), dropped)
    parts = split(
        corpus.passages,
        groups,
        labelled,
        shares,
        config.conversion_seed,
        dropped,
        reserved,
        config.keep_cutouts,
    )
    return assemble.finished(corpus, parts, dropped)


def _report(data: assemble.Prepared) -> Summary:
    parts = {"train": data.train.examples, "dev": data.dev.examples, "test": data.test.examples}
    sizes = {part: len(examples) for part, examples in parts.items()}
    log.info(
        "prep: %d passages; %d train, %d dev and %d test questions",
        len(data.corpus.passages),
        *sizes.values(),
    )
    for reason, count in data.dropped.items():
        log.info("prep: left out %d questions: %s", count, reason)
    if sizes["train"] < _FEW_TRAINING_QUESTIONS:
        log.warning("Only %d training questions: expect little gain. Add documents or pairs.", sizes["train"])
    if 0 < sizes["test"] < _FEW_TEST_QUESTIONS:
        log.warning("Only %d test questions: only a large change will show in evaluation.", sizes["test"])
    return {
        "passages": len(data.corpus.passages),
        "questions": sizes,
        "origins": {part: dict(Counter(row.origin for row in rows)) for part, rows in parts.items()},
        "dropped": dict(data.dropped),
    }
