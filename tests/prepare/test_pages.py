"""From PDFs to page images, and with those through sdg, prep and mining."""

import json

import numpy as np
import pytest

import sample_files
import tiny_images
from embedsmith.cli.main import main
from embedsmith.documents import pages
from embedsmith.formats.beir import read_collection, read_corpus
from embedsmith.formats.images import decode_image
from embedsmith.formats.training import read_training_set
from embedsmith.generate.stage import SdgConfig, sdg
from embedsmith.models.embedder import Embedder
from embedsmith.prepare.mine import MineConfig, mine
from embedsmith.prepare.stage import PrepConfig, prep
from retrieval_files import prose, row, rows_of


@pytest.fixture
def render(tmp_path):
    (tmp_path / "pdfs").mkdir()
    for number in range(8):
        outline = [(f"Part {number}", prose(number))]
        (tmp_path / f"pdfs/{number}.PDF").write_bytes(sample_files.pdf(outline))
    (tmp_path / "pdfs/broken.pdf").write_text("not a PDF")

    def run(*flags):
        assert main(["data", "render", str(tmp_path / "pdfs"), "-o", str(tmp_path / "pages"), *flags]) == 0
        return tmp_path / "pages"

    return run


def test_pages_have_ink_and_text_and_stay_within_the_limit(render, monkeypatch, capsys):
    monkeypatch.setattr(pages, "MAX_IMAGE_PIXELS", 90_000)
    corpus = list(read_corpus(render("--dpi", "9000")))
    assert "broken.pdf (a damaged PDF)" in capsys.readouterr().err
    assert [entry.id for entry in corpus] == [f"{number}.PDF#1" for number in range(8)]
    assert prose(3) in " ".join(corpus[3].text.split())
    image = decode_image(corpus[3].embedded.read())
    assert 80_000 < image.width * image.height <= 90_000
    assert np.min(image) < 200 < np.median(image)


def test_images_pass_through_sdg_and_prep(tmp_path, render, tiny_embedder):
    folder, settings = render("--dpi", "20"), {"artifact_root": tmp_path / "out", "base_model": tiny_embedder}
    corpus = {entry.id: entry.embedded for entry in read_corpus(folder)}
    summary = sdg(SdgConfig.of({"corpus_dir": folder, "num_cutouts": 40, **settings}))
    assert (summary["chunks"], summary["skipped"]) == (8, 0)
    prep(PrepConfig.of(settings))
    prepared = tmp_path / "out/stage1_data_prep"
    train = read_training_set(prepared / "train_mined.automodel.json")
    assert train.passages == corpus == read_collection(prepared / "eval_beir").passages
    assert train.questions and train.passages["2.PDF#1"].read() == corpus["2.PDF#1"].read()


def test_mining_looks_at_the_images(tmp_path, render):
    folder = render("--dpi", "20", "--no-text", "--corpus-id", "c")
    source = tmp_path / "train.json"
    source.write_text(json.dumps({"corpus": {"path": folder.name}, "data": [row("q", "moon", ["0.PDF#1"])]}))
    model, output = tiny_images.make_model(tmp_path / "model", "clip"), tmp_path / "mined.json"
    paths = {"train_qa_file_path": source, "train_file_output_path": output, "model_name_or_path": model}
    mine(MineConfig.of(paths | {"hard_neg_margin": None, "multimodal_encoder": {"_target_": "theirs"}}))
    passages, embedder = read_training_set(output).passages, Embedder.load(model)
    assert {passage.text for passage in passages.values()} == {""}
    scores = embedder.encode_passages(list(passages.values())) @ embedder.encode_queries(["moon"])[0]
    wanted = dict(list(zip(passages, scores.tolist(), strict=True))[1:])
    assert {item["id"]: item["score"] for item in rows_of(output)[0]["neg_doc"]} == pytest.approx(
        wanted, abs=1e-5
    )
    assert len(set(wanted.values())) > 1
