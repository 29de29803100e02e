"""Image corpora in every format, against the bytes put in and against AutoModel's own classes."""

import base64
import io
import json

import pytest
from PIL import Image

import retrieval_files as files
from embedsmith.cli.main import main
from embedsmith.errors import UserError
from embedsmith.formats import images
from embedsmith.formats.training import read_training_set, source_digest
from retrieval_files import picture, row

PICTURES = [picture(number) for number in range(3)]
CELLS = [{"bytes": data, "path": None} for data in PICTURES]
CLASSES = {
    "ColPaliDataset": [{"image_filename": f"{n}.png", "image": cell} for n, cell in enumerate(CELLS)],
    "WikiSSNQDataset": [{"docid": n, "text": f"page {n}", "image": cell} for n, cell in enumerate(CELLS)],
    "DocMatixDataset": [{"images": CELLS[:1]}, {"images": CELLS[1:]}],
}
IDS = dict(zip(CLASSES, (["0.png", "1.png", "2.png"], ["0", "1", "2"], ["0_0", "1_0", "1_1"]), strict=True))


def corpus_of(folder, kind="WikiSSNQDataset"):
    keys = IDS[kind]
    source = files.corpus_json(folder, {}, [row("q", "which?", keys[1:2], keys[::2])], **{"class": kind})
    files.parquet(folder / "corpus/train.parquet", CLASSES[kind])
    return source


def contents(source):
    data = read_training_set(source)
    [question] = data.questions
    passages = [data.passages[key] for key in question.positives + question.negatives]
    return [(passage.text, passage.read()) for passage in passages]


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize("output", ["copy.json", "copy.jsonl", "beir"])
def test_each_class_is_read_and_survives_conversion(tmp_path, kind, output):
    source = corpus_of(tmp_path, kind)
    wanted = [(f"page {n}" * (kind == "WikiSSNQDataset"), PICTURES[n]) for n in (1, 0, 2)]
    assert contents(source) == wanted
    assert main(["data", "convert", str(source), str(tmp_path / "inline.jsonl")]) == 0
    assert main(["data", "convert", str(tmp_path / "inline.jsonl"), str(tmp_path / output)]) == 0
    assert contents(tmp_path / output) == wanted


def test_automodel_reads_the_corpus_that_we_write(tmp_path, monkeypatch):
    theirs = pytest.importorskip("nemo_automodel.components.datasets.llm.retrieval_dataset")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    assert main(["data", "convert", str(corpus_of(tmp_path)), str(tmp_path / "beir")]) == 0
    assert main(["data", "convert", str(tmp_path / "beir"), str(tmp_path / "ours.json")]) == 0
    document = theirs.load_corpus(str(tmp_path / "ours_corpus"))[1].get_document_by_id("2")
    assert document["text"] == "page 2"
    assert document["image"].tobytes() == Image.open(io.BytesIO(PICTURES[2])).tobytes()


def test_docmatix_rows_come_from_the_images_config_alone(tmp_path):
    source = corpus_of(tmp_path, "DocMatixDataset")
    files.parquet(tmp_path / "corpus/a/train-0.parquet", [{"images": CELLS}])
    card = "---\nconfigs:\n- config_name: images\n  data_files:\n  - {split: train, path: 'train.*'}\n---\n"
    (tmp_path / "corpus/README.md").write_text(card)
    assert list(read_training_set(source).passages) == IDS["DocMatixDataset"]


@pytest.mark.parametrize("layout", ["inline", "table", "image folder", "beir"])
def test_image_files_are_read_and_count_in_the_digest(tmp_path, layout):
    image = tmp_path / "corpus/pages/a.png"
    if layout == "inline":
        source = files.jsonl(
            tmp_path / "a.jsonl", [{"query": "q", "pos_doc": {"image": "corpus/pages/a.png"}}]
        )
    elif layout == "table":
        (source := tmp_path / "a.csv").write_text("Query,Image\nq,corpus\\pages\\a.png\n")
    elif layout == "beir":
        source = files.beir(tmp_path / "corpus", {}, {"q": "q"}, train=[("q", "a", 1)])
        files.jsonl(source / "corpus.jsonl", [{"_id": "a", "image": "pages/a.png"}])
    else:
        source = files.corpus_json(tmp_path, {}, [row("q", "q", ["a"])], **{"class": "ColPaliDataset"})
        (tmp_path / "corpus/train.parquet").unlink()
        files.jsonl(image.with_name("metadata.jsonl"), [{"file_name": "a.png", "image_filename": "a"}])
    image.parent.mkdir(parents=True, exist_ok=True)
    digests = set()
    for data in PICTURES[:2]:
        image.write_bytes(data)
        assert contents(source) == [("", data)]
        digests.add(source_digest(source))
    assert len(digests) == 2


def test_a_stored_image_wins_over_an_answer_and_a_mere_file_name_does_not(tmp_path):
    asked = {"query": "q", "answer": "42"}
    assert contents(files.parquet(tmp_path / "a.parquet", [asked | {"image": CELLS[0]}])) == [
        ("", PICTURES[0])
    ]
    named = read_training_set(files.jsonl(tmp_path / "b.jsonl", [asked | {"image": "icon.png"}]))
    assert list(named.passages.values()) == ["42"]


def url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("https://images.invalid/a.png", "No address is fetched"),
        ("../a.png", "is outside"),
        ("data:image/png;base64,@@", "not valid base64"),
        (url(b"plain text"), "damaged, or not one of"),
        (url(picture(0, size=(40, 40))), "more than 1,000 pixels"),
        (url(bytes(5000)), "larger than"),
        (7, "must be a path or a data URL"),
    ],
    ids=range(7),
)
def test_bad_images_name_their_line(tmp_path, monkeypatch, image, message):
    monkeypatch.setattr(images, "MAX_IMAGE_PIXELS", 1000)
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", 4000)
    source = files.jsonl(tmp_path / "a.jsonl", [{"query": "q", "pos_doc": {"text": "t", "image": image}}])
    with pytest.raises(UserError, match=f"line 1: the image.*{message}"):
        read_training_set(source)


def test_a_text_corpus_that_links_to_pictures_stays_text(tmp_path):
    files.beir(tmp_path, {}, {"q": "q"}, train=[("q", "a", 1)])
    files.jsonl(
        tmp_path / "corpus.jsonl", [{"_id": "a", "text": "a lamp", "image": "https://shop.invalid/1"}]
    )
    assert read_training_set(tmp_path).passages == {"a": "a lamp"}


def test_check_audit_and_csv(tmp_path, capsys):
    def source(name, *pictures):
        first, *others = ({"text": "same", "image": url(data)} for data in pictures)
        (tmp_path / name).write_text(json.dumps({"query": "q", "pos_doc": first, "neg_doc": others}))
        return str(tmp_path / name)

    assert main(["data", "check", good := source("good.jsonl", *PICTURES)]) == 0
    assert "3 of them images" in capsys.readouterr().out
    assert main(["data", "audit", good, "--n-passages", "3"]) == 0
    assert main(["data", "audit", source("twice.jsonl", *PICTURES, PICTURES[0]), "--n-passages", "3"]) == 1
    assert "1 negatives are known positives" in capsys.readouterr().out
    assert main(["data", "check", source("cut.jsonl", picture(0, "BMP")[:-40])]) == 2
    assert main(["data", "convert", good, str(tmp_path / "a.csv")]) == 2
    assert "cannot hold images" in capsys.readouterr().err and not (tmp_path / "a.csv").exists()


def test_pixels_are_upright_and_transparency_is_white():
    exif = Image.Exif()
    exif[0x112] = 6
    Image.new("RGBA", (4, 2)).save(file := io.BytesIO(), "PNG", exif=exif)
    image = images.decode_image(file.getvalue())
    assert (image.mode, image.size, image.getpixel((0, 0))) == ("RGB", (2, 4), (255, 255, 255))
