"""Normalized Arrow: bundles that we write, and bundles written as AutoModel's tool does."""

import io
import json
import shutil

import pytest
from PIL import Image

import retrieval_files as files
import tiny
from embedsmith.cli.main import main
from embedsmith.errors import UserError
from embedsmith.formats.training import read_training_set, source_digest
from embedsmith.prepare import normalize as module
from retrieval_files import picture, prose, row

PASSAGES = {f"p{n}": prose(n) + " ü" for n in range(12)}
ROWS = [row(f"q{n}", f"why {n}?", [f"p{n}"], [f"p{n + 1}", f"p{n + 2}"], origin="llm") for n in range(7)]


def normalize(folder, *sources, flags=""):
    sizes = ["--samples-per-shard", "3", "--docs-per-shard", "4", *flags.split()]
    return main(
        ["data", "normalize", "--data-dir-list", *map(str, sources), "--output-dir", str(folder), *sizes]
    )


def groups(sources):
    data = read_training_set(sources)
    return [
        (
            q.id,
            q.text,
            q.origin,
            *([data.passages[key] for key in keys] for keys in (q.positives, q.negatives)),
        )
        for q in data.questions
    ]


def tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("[!.]*.[aj]*")}


@pytest.fixture
def sources(tmp_path):
    return [
        files.corpus_json(tmp_path / "a", PASSAGES, ROWS, query_instruction="Ask:"),
        files.beir(
            tmp_path / "b", {"p0": "other", "x": "y"}, {"1": "what?"}, train=[("1", "p0", 1), ("1", "x", 0)]
        ),
        files.jsonl(tmp_path / "c.jsonl", tiny.labelled_rows(5)),
    ]


@pytest.fixture
def theirs():
    return pytest.importorskip("nemo_automodel.components.datasets.llm.retrieval_dataset_normalized")


def test_a_bundle_reads_as_its_sources_do(tmp_path, sources):
    bundle = tmp_path / "bundle"
    assert normalize(bundle, *sources) == 0
    assert groups(bundle) == groups(bundle / "metadata.json") == groups(sources)
    assert groups([bundle / "sources/source-00001", sources[0]]) == groups(sources[1::-1])
    data = read_training_set(bundle)
    assert data.instructions["c"].query == "Ask:" and "p11" not in data.passages
    assert main(["data", "convert", str(bundle), str(tmp_path / "back.json")]) == 0
    assert groups(tmp_path / "back.json") == groups(sources)
    assert normalize(tmp_path / "whole", sources[0], flags="--whole-corpus --max-samples 2") == 0
    assert read_training_set(tmp_path / "whole").passages == PASSAGES
    assert groups(tmp_path / "whole") == groups(sources[0])[:2]


def test_automodel_loads_our_bundle_and_samples_the_same_rows(tmp_path, sources, theirs):
    pages = [{"text": f"page {n}", "image": f"{n}.img"} for n in range(2)]
    for number, kind in enumerate(("PNG", "JPEG")):
        (tmp_path / f"{number}.img").write_bytes(picture(number, kind))
    sources.append(
        files.jsonl(tmp_path / "d.jsonl", [{"query": "q", "pos_doc": pages[0], "neg_doc": pages[1]}])
    )
    bundle = tmp_path / "bundle"
    assert normalize(bundle, *sources) == 0

    def loaded(path):
        return theirs.NormalizedRetrievalDatasetConfig(
            data_path=path, n_passages=2, use_text_in_document=True, use_dataset_instruction=True
        ).build()

    rows = list(loaded(str(bundle)))
    wanted = [
        (text, [positives[0], negatives[0]]) for _, text, _, positives, negatives in groups(sources[:3])
    ]
    assert [(each["question"], each["doc_text"]) for each in rows] == [*wanted, ("q", ["page 0", "page 1"])]
    assert rows[0]["query_instruction"] == "Ask:"
    colour = Image.open(io.BytesIO(picture(0))).getpixel((0, 0))
    assert rows[-1]["doc_image"][0].getpixel((0, 0)) == pytest.approx(colour, abs=3)
    assert groups(bundle)[-1][4][0].read() == picture(1, "JPEG")
    entry = {"path": str(bundle), "num_samples": 6}
    assert [each["question"] for each in loaded([entry])] == [each[1] for each in groups(entry)]


def test_shards_from_hugging_faces_writer(tmp_path):
    from datasets import Features, Value
    from datasets.arrow_writer import ArrowWriter

    def shard(name, rows, features):
        with ArrowWriter(
            features=Features(features), path=str(tmp_path / name), writer_batch_size=2
        ) as writer:
            for each in rows:
                writer.write(each)
            writer.finalize()
        return [name]

    text, listed = Value("string"), [{"id": Value("string")}]
    rows = [row(f"q{n}", f"why {n}", ["a"], ["b", "c"][:n]) for n in (0, 0, 1, 2)]
    documents = [("a", "A", b""), ("b", None, picture(0, "JPEG")), ("c", "C", None)]
    columns = {"id": text, "text": text, "image_jpeg": Value("binary")}
    corpus = shard("c.arrow", [dict(zip(columns, each, strict=True)) for each in documents], columns)
    metadata = {
        "format": "nemo_automodel_normalized_vl_retrieval_arrow",
        "version": 1,
        "train_shards": shard(
            "t.arrow", rows, dict.fromkeys(rows[0], text) | {"pos_doc": listed, "neg_doc": listed}
        ),
        "corpora": [{"corpus_id": "c", "shards": corpus}],
    }
    (tmp_path / "metadata.json").write_text(json.dumps(metadata))
    data = read_training_set(tmp_path)
    assert [question.negatives for question in data.questions] == [[], [], ["b"], ["b", "c"]]
    first, image, last = data.passages.values()
    assert (first, image.text, image.read(), last) == ("A", "", picture(0, "JPEG"), "C")
    shard("c.arrow", [dict(zip(columns, each, strict=True)) for each in documents[:2]], columns)
    with pytest.raises(UserError, match="question 'q2': the corpus 'c' has no passage 'c'"):
        read_training_set(tmp_path)


def test_every_route_gives_the_same_files(tmp_path, sources, monkeypatch):
    assert normalize(tmp_path / "plain", *sources) == 0
    assert normalize(tmp_path / "workers", *sources, flags="--workers 2") == 0
    for index in (2, 0, 1):
        assert normalize(tmp_path / "jobs", *sources, flags="--finalize-sources") == 2
        assert normalize(tmp_path / "jobs", *sources, flags=f"--source-index {index}") == 0
    assert normalize(tmp_path / "jobs", *sources, flags="--finalize-sources") == 0
    assert normalize(tmp_path / "appended", sources[0]) == 0
    for _ in range(2):
        assert normalize(tmp_path / "appended", *sources[1:], flags="--append") == 0

    def interrupted(passage):
        if passage == PASSAGES["p6"]:
            raise KeyboardInterrupt
        return passage

    with monkeypatch.context() as patch:
        patch.setattr(module, "text_of", interrupted)
        resumed = tmp_path / "resumed"
        assert normalize(resumed, *sources) == 130
    with pytest.raises(UserError, match="unfinished"):
        read_training_set(resumed)
    kept = {path: path.stat().st_ino for path in resumed.rglob("*.arrow")}
    assert normalize(resumed, *sources, flags="--resume") == 0
    assert len(kept) == 4 and kept == {path: path.stat().st_ino for path in kept}
    for name in ("workers", "jobs", "appended", "resumed"):
        assert tree(tmp_path / name) == tree(tmp_path / "plain"), name


def test_nothing_is_replaced(tmp_path, sources, capsys):
    bundle = tmp_path / "bundle"
    assert normalize(bundle, *sources[:2]) == 0
    before = tree(bundle)
    assert normalize(bundle, *sources[:2]) == 2
    assert normalize(bundle, sources[0], flags="--resume") == 2
    assert normalize(tmp_path / "a", sources[2], flags="--append") == 2
    files.corpus(tmp_path / "a/corpus", PASSAGES | {"p0": "edited"})
    assert normalize(bundle, *sources[:2], flags="--resume") == 2
    assert "other data" in capsys.readouterr().err
    clashing = shutil.copytree(tmp_path / "a", tmp_path / "clash") / "train.json"
    assert normalize(bundle, clashing, flags="--append") == 2
    assert "differ on the passage 'p0'" in capsys.readouterr().err
    assert tree(bundle) == before
    assert normalize(bundle, sources[2], flags="--append") == 0


def test_sources_from_a_config(tmp_path, sources):
    entry = {"path": str(sources[0]), "num_samples": 3}
    (tmp_path / "c.yaml").write_text(json.dumps({"dataloader": {"dataset": {"data_dir_list": [entry]}}}))
    assert main(["data", "normalize", "--config", str(tmp_path / "c.yaml"), "-o", str(tmp_path / "out")]) == 0
    assert groups(tmp_path / "out") == groups(entry)


@pytest.mark.parametrize(("size", "message"), [(None, "lacks"), (500, "damaged"), (0, "damaged")])
def test_a_damaged_bundle(tmp_path, sources, size, message):
    bundle = tmp_path / "bundle"
    assert normalize(bundle, sources[0]) == 0
    before, shard = source_digest(bundle), next(bundle.rglob("corpus-00001.arrow"))
    if size is None:
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:size])
        assert source_digest(bundle) != before
    with pytest.raises(UserError, match=message):
        read_training_set(bundle)
    if size is None:
        assert normalize(bundle, sources[0], flags="--resume") == 0
        assert source_digest(bundle) == before
