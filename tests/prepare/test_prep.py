import json
import random
import subprocess
import sys

import pytest

import retrieval_files as files
from embedsmith.errors import UserError
from embedsmith.formats.beir import read_collection
from embedsmith.formats.training import read_training_set
from embedsmith.prepare import split
from embedsmith.prepare.stage import PrepConfig, prep
from embedsmith.records import content_id
from retrieval_files import prose, record, rows_of


class Run:
    """Prep in a fresh folder, by default without mining."""

    def __init__(self, root):
        self.root, self.folder = root, root / "stage1_data_prep"

    def __call__(self, records=None, **settings):
        if records is not None:
            files.jsonl(self.root / "stage0_sdg/records.jsonl", records)
            manifest = {"schema_version": 1, "output_path": "records.jsonl"}
            (self.root / "stage0_sdg/generation_result.json").write_text(json.dumps(manifest))
        summary = prep(PrepConfig.of({"artifact_root": self.root, "hard_negatives_to_mine": 0, **settings}))
        self.train = read_training_set(self.folder / "train_mined.automodel.json")
        self.dev = read_training_set(self.folder / "val.json")
        self.test = (
            read_collection(self.folder / "eval_beir") if (self.folder / "eval_beir").exists() else None
        )
        return summary

    def answers(self):
        """For train, dev and test, the texts of each question's positives."""
        parts = [
            {q.text: {data.passages[key] for key in q.positives} for q in data.questions}
            for data in (self.train, self.dev)
        ]
        test = self.test
        return [
            *parts,
            {test.queries[q]: {test.passages[key] for key in test.qrels[q]} for q in test.queries},
        ]


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "out")


def documents(count, **options):
    return [record(f"doc{number}.txt", **options) for number in range(count)]


def pairs(path, count, passage=lambda n: prose(f"own{n}")):
    return files.jsonl(path, [{"query": f"own question {n}", "pos_doc": passage(n)} for n in range(count)])


def chunks_of(records):
    return {chunk["text"] for each in records for chunk in each["chunks"]}


def test_nvidias_files_and_no_held_out_negative(run, tiny_embedder):
    records = documents(20)
    for each in records:
        each["deduplicated_qa_pairs"][0]["segment_ids"] = [1, 3]
    summary = run(
        records, base_model=tiny_embedder, hard_negatives_to_mine=100, hard_neg_margin=None, corpus_id="c"
    )

    assert summary["questions"] == {"train": 48, "dev": 6, "test": 6}
    assert run.train.passages == {content_id(text): text for text in chunks_of(records)}
    assert list(run.test.passages) == [f"d{number}" for number in range(60)]
    assert (
        run.test.metadata["q0"].items()
        >= {"origin": "llm", "quality_score": 9.0, "query_type": "contextual"}.items()
    )
    seen = set().union(*run.answers()[0].values())
    for question in run.train.questions:
        assert {run.train.passages[key] for key in question.positives + question.negatives} == seen
    plain, unrolled = (
        rows_of(run.folder / name) for name in ("train.json", "train_mined.automodel_unrolled.json")
    )
    assert plain[0] == files.row("q0", plain[0]["question"], run.train.questions[0].positives, origin="llm")
    assert [each["question_id"] for each in unrolled[:3]] == ["q0_0", "q0_1", "q1"]
    assert len(unrolled) == 64 and unrolled[0]["neg_doc"] == unrolled[1]["neg_doc"] != []


def test_the_corpus_loads_as_automodel_loads_it(run, tmp_path, monkeypatch):
    import datasets

    run(documents(3))
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    loaded = datasets.load_dataset(str(run.folder / "corpus"), cache_dir=str(tmp_path / "cache"))["train"]
    assert dict(zip(loaded["id"], loaded["text"], strict=True)) == run.train.passages


@pytest.mark.parametrize("seed", range(15))
def test_nothing_stands_on_two_sides(run, seed):
    rng = random.Random(seed)
    records = [record(f"d{n}", rng.randint(3, 5), rng.choice([1, 2, 30])) for n in range(rng.randint(3, 12))]
    families = [[each] for each in records]
    for family in families:
        original = family[0]
        texts = [chunk["text"].upper() + " Page 1" for chunk in original["chunks"]]
        family.append(record(original["file_name"][0] + ".pdf", texts, 2))
        family.append(record(original["file_name"][0] + ".zh", duplicate_of=original["file_name"]))
        original["chunks"].append({"chunk_id": 99, "text": "All rights reserved."})
        for question, segment in (("What is this?", 1), (prose(rng.random(), 9), 99)):
            original["deduplicated_qa_pairs"].append({"question": question, "segment_ids": [segment]})
            original["qa_evaluations"]["evaluations"].append({"overall": {"score": 9}})

    run([each for family in families for each in family], conversion_seed=seed)

    parts = run.answers()
    cited = [set().union(*part.values()) for part in parts]
    assert all(parts)
    assert sum(map(len, parts)) == len(set().union(*parts))
    assert sum(map(len, cited)) == len(set().union(*cited))
    for family in families:
        assert sum(bool(texts & chunks_of(family) - {"All rights reserved."}) for texts in cited) == 1


def test_filters_keep_the_chunks_and_count_what_they_drop(run):
    odd = [
        record("low", scores=[6.9, 7, "x"]),
        record("miscounted", scores=[9]),
        record("silent", questions=0),
    ]
    odd += [record("unjudged", qa_evaluations=None), record("trusted", origin="llm", qa_evaluations=None)]
    odd.append(record("cites", 6, ["", "far", "wide"]))
    odd[-1]["deduplicated_qa_pairs"][1]["segment_ids"] = [77]
    odd[-1]["deduplicated_qa_pairs"][2]["segment_ids"] = [1, 2, 3, 4, 5, 6]
    summary = run(documents(3) + odd)
    assert summary["dropped"] == {
        "below quality_threshold": 1,
        "without a usable score from the judge": 7,
        "empty": 1,
        "citing an unknown chunk": 1,
        "citing more than max_pos_docs chunks": 1,
    }
    assert sum(summary["questions"].values()) == 9 + 1 + 3
    assert chunks_of(odd) <= set(run.train.passages.values())


def test_old_batch_folders_and_parquet(run, tmp_path):
    records = [each | {"file_name": each["file_name"][0]} for each in documents(6)]
    for number in range(2):
        files.jsonl(tmp_path / f"old/generated_batch{number}.json", [records[number::2]])
    files.jsonl(tmp_path / "old/notes.json", [{}])
    run(sdg_input_path=tmp_path / "old")
    from_json = run.answers()
    run(sdg_input_path=files.parquet(tmp_path / "all.parquet", records))
    assert run.answers() == from_json and sum(map(len, from_json)) == 18


def test_cutouts_need_no_model_keep_their_ids_and_are_capped(run, monkeypatch):
    monkeypatch.setattr(split, "MOST_HELD_OUT", 5)
    records = documents(10, chunks=1, questions=20, origin="cutout")
    for number, each in enumerate(records):
        each["chunks"][0]["passage_id"] = f"mine-{number}"
    summary = run(records, base_model="./no/such/model", hard_negatives_to_mine=5)
    assert summary["questions"] == {"train": 160, "dev": 5, "test": 5}
    assert list(run.train.passages) == list(run.test.passages) == [f"mine-{n}" for n in range(10)]
    assert {(question.origin, len(question.negatives)) for question in run.train.questions} == {("cutout", 0)}
    assert {details["origin"] for details in run.test.metadata.values()} == {"cutout"}


@pytest.mark.parametrize(
    ("count", "dev", "cutouts"), [(99, 10, True), (100, 20, False), (300, 50, False), (900, 90, False)]
)
def test_enough_real_questions_displace_cutouts(run, tmp_path, count, dev, cutouts):
    records = documents(10, origin="cutout")
    known = sorted(chunks_of(records))
    summary = run(
        records, train_data_path=pairs(tmp_path / "own.jsonl", count, lambda n: known[n % 30] + "\n")
    )
    assert summary["passages"] == 30
    assert summary["origins"]["dev"]["user"] == dev
    assert all(("cutout" in origins) == cutouts for origins in summary["origins"].values())


def test_generated_questions_reach_the_dev_floor(run):
    assert run(documents(45, questions=7))["questions"]["dev"] == 56


def test_labelled_pairs_alone(run, tmp_path, tiny_embedder):
    everything = [prose(f"{n}/{side}") for n in range(20) for side in range(2)]
    rows = [
        {"query": f"q{n // 2}", "pos_doc": text, "neg_doc": ["listed", *everything[::9]], "team": 1}
        for n, text in enumerate(everything)
    ]
    source = files.jsonl(tmp_path / "own.jsonl", rows)
    summary = run(
        train_data_path=source, base_model=tiny_embedder, hard_negatives_to_mine=50, hard_neg_margin=None
    )
    assert summary["questions"] == {"train": 32, "dev": 2, "test": 2}
    _, dev, test = run.answers()
    assert {len(texts) for texts in (dev | test).values()} == {2}
    for question in run.train.questions:
        negatives = [run.train.passages[key] for key in question.negatives]
        assert (negatives[0], len(negatives), question.extra) == ("listed", 31, {"team": 1})
        assert not set(negatives) & set().union(*(dev | test).values())


def test_a_users_id_never_takes_over_another_text(run, tmp_path):
    records = documents(3, chunks=1)
    records[0]["chunks"][0]["passage_id"] = "a"
    run(records, train_data_path=files.corpus_json(tmp_path, {"a": "Other"}, [files.row("q0", "own", ["a"])]))
    assert run.answers()[0]["own"] == {"Other"} and run.train.passages["a"] == records[0]["chunks"][0]["text"]
    assert len({question.id for question in run.train.questions}) == len(run.train.questions)


def test_the_users_test_set_replaces_ours_and_is_never_trained_on(run, tmp_path):
    source = pairs(tmp_path / "own.jsonl", 41)
    run(train_data_path=source)
    test = files.beir(tmp_path / "test", {"p": "text"}, {"t": "Own question 7?"}, test=[("t", "p", 1)])
    summary = run(train_data_path=source, eval_data_path=test)
    assert summary["questions"] == {"train": 36, "dev": 4, "test": 0} and run.test is None
    assert summary["dropped"] == {"equal to a test query in eval_data_path": 1}
    assert "own question 7" not in [question.text for question in run.train.questions + run.dev.questions]


def test_train_input_file_is_mined_whole(run, tmp_path, tiny_embedder):
    run(documents(3))
    with pytest.raises(UserError, match="is an input"):
        run(train_input_file=run.folder / "train.json", sdg_input_path=None)
    settings = {"base_model": tiny_embedder, "hard_negatives_to_mine": 2, "hard_neg_margin": None}
    summary = run(train_input_file=pairs(tmp_path / "own.jsonl", 5), sdg_input_path=None, **settings)
    assert summary["questions"] == {"train": 5, "dev": 0, "test": 0} and summary["mining"]["negatives"] == 10


@pytest.mark.parametrize(
    ("given", "ratios"),
    [
        ({}, (0.8, 0.1, 0.1)),
        ({"test_ratio": 0.2}, (0.7, 0.1, 0.2)),
        ({"train_ratio": 0.9}, (0.9, 0.05, 0.05)),
        ({"train_ratio": 0.8, "test_ratio": 0.2}, (0.8, 0, 0.2)),
        ({"train_ratio": 0.8, "val_ratio": 0, "test_ratio": 0.2}, (0.8, 0, 0.2)),
    ],
)
def test_ratios(run, given, ratios):
    assert list(run(documents(20), **given)["questions"].values()) == [round(60 * ratio) for ratio in ratios]


@pytest.mark.parametrize(
    ("records", "settings", "message"),
    [
        (None, {}, "no sdg output"),
        (documents(2), {}, "at least 3 different documents.*Found 2"),
        (documents(5, scores=[1, 1, 1]), {}, "15 below quality_threshold"),
        ([{"query": "q", "pos_doc": "p"}], {}, "line 1 is not an sdg record"),
        (documents(3), {"train_ratio": 0.9, "test_ratio": 0.2}, "add up to 1"),
        (documents(3), {"val_ratio": 0.5, "test_ratio": 0.5}, "nothing to train on"),
        (documents(3), {"base_model": "./absent", "hard_negatives_to_mine": 1}, "no model folder"),
        (documents(3), {"eval_data_path": "absent"}, "absent is not a folder"),
    ],
)
def test_messages(run, records, settings, message):
    with pytest.raises(UserError, match=message):
        run(records, **settings)
    assert not (run.folder / "train.json").exists()


def test_reuse_is_light_and_never_stale(run, tiny_embedder, tiny_model):
    settings = {"base_model": str(tiny_embedder), "hard_negatives_to_mine": 2, "hard_neg_margin": None}
    run(documents(5), **settings)
    code = (
        "import sys; from embedsmith.prepare.stage import *; "
        f"prep(PrepConfig.of({settings | {'artifact_root': str(run.root)}!r})); "
        "print({'torch', 'transformers', 'sklearn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
    mined = run.folder / "train_mined.automodel.json"
    results = [rows_of(mined)]
    for records, change in (
        (None, {"query_prefix": "bow "}),
        (None, {"base_model": tiny_model("xlm-roberta")}),
        (documents(6), {}),
    ):
        run(records, **settings | change)
        assert rows_of(mined) not in results
        results.append(rows_of(mined))


def test_an_edited_file_is_not_replaced(run):
    run(documents(5))
    (run.folder / "val.json").write_text("mine")
    with pytest.raises(UserError, match="has changed"):
        run(documents(6))
    assert (run.folder / "val.json").read_text() == "mine"


def test_kept_cutouts_are_only_trained_on(run):
    records = documents(12, origin="cutout") + [record(f"asked{n}.txt", questions=12) for n in range(10)]
    records[-1]["deduplicated_qa_pairs"][0]["origin"] = "cutout"
    plain, kept = (run(records, keep_cutouts=keep)["origins"] for keep in (False, True))
    assert kept["train"].pop("cutout") >= 36
    assert kept == plain


@pytest.mark.parametrize("leaflets", [0, 2])
def test_one_long_document_is_split_by_section(run, leaflets):
    manual = record("manual.pdf", chunks=100, questions=300)
    manual["deduplicated_qa_pairs"][0]["segment_ids"] = [1, 100]
    summary = run([manual, *documents(leaflets)])
    assert sum(summary["dropped"].values()) == 1
    numbers = {chunk["text"]: number for number, chunk in enumerate(manual["chunks"])}
    train, dev, test = (
        {numbers[text] // 10 for texts in part.values() for text in texts if text in numbers}
        for part in run.answers()
    )
    assert dev and test and len(train) + len(dev) + len(test) == len(train | dev | test) == 10
