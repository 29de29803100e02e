"""What each release stored opens whole, and what a later version stores is refused in clear words."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import released
import tiny
from embedsmith import Embedder, Search, UserError, artifacts
from embedsmith.cli.main import main
from embedsmith.formats.training import read_training_set
from embedsmith.generate.endpoint import Endpoint
from embedsmith.report.history import read_history
from embedsmith.search import words
from embedsmith.search.vectors import VectorCache
from embedsmith.serve.backends import locate
from embedsmith.serve.stage import DeployConfig
from embedsmith.storage import read_log
from embedsmith.train import stage
from exported import backend_of
from faulty import contents
from released import QUESTION

TRAIN = "train train.yaml --device cpu"
EVAL = "embed eval -o run eval_compact=false k_values=[1,3]"


@pytest.fixture(params=[path.parent.name for path in sorted(released.SAMPLES.glob("*/expected.json"))])
def release(request):
    return request.param


@pytest.fixture(autouse=True)
def expected(release, tmp_path, monkeypatch):
    """Work among the samples as a later version, which can reach no LLM."""
    values = released.unpack(release, tmp_path / "samples")
    monkeypatch.chdir(tmp_path / "samples")
    for module in (artifacts, stage):
        monkeypatch.setattr(module, "__version__", "9.0.0")
    monkeypatch.setattr(Endpoint, "_send", lambda *_: pytest.fail("a paid call was made again"))
    return values


def run(command):
    return main(command.split())


def load(path):
    return json.loads(Path(path).read_bytes())


def steps(folder):
    return read_log(Path(folder, "training.jsonl"))


@pytest.mark.parametrize(("name", "version"), [("run", 1), ("towers", 1), ("late", 2)])
def test_models_give_the_same_vectors(expected, name, version):
    assert {load(path)["version"] for path in Path(name).rglob("embedsmith.json")} == {version}
    found = Embedder.load(name, "cpu").encode_queries([QUESTION])[0]
    np.testing.assert_allclose(found, expected["vectors"][name], atol=1e-5)


def test_a_run_is_searched_and_evaluated_as_before(expected, release):
    hits = Search("run", device="cpu").hits(QUESTION, 3)
    assert {name: [hit.id for hit in found] for name, found in hits.items()} == expected["hits"]
    before = load("run/eval_results.json")
    assert run(EVAL) == 0
    after = load("run/eval_results.json")
    assert all(after[name] == before[name] for name in ("base", "finetuned", "bm25"))
    assert before.keys() <= after.keys() and before["_metadata"].keys() <= after["_metadata"].keys()
    history = read_history(Path("run"), load("run/.embedsmith/finetune.json")["summary"])
    assert history.settings["finetune"]["max_steps"] == len(history.training) == 2
    assert history.sdg["origin"] == "llm" and history.prep and history.origin["embedsmith"] == release


@pytest.mark.parametrize(("name", "version"), [("run", 1), ("towers", 2)])
def test_an_export_still_belongs_to_its_model(name, version):
    """Serving replays the probes that the export has stored."""
    assert load(f"{name}/onnx/export.json")["version"] == version
    assert locate(DeployConfig(model_dir=name)).export == Path(name, "onnx")
    assert backend_of(name, backend="torch").two_towers == (version == 2)


def test_a_run_is_exported_again():
    probes = load("run/onnx/export.json")["probes"]
    assert run("embed export -o run cpu_int8=false check_tokens=200") == 0
    np.testing.assert_allclose(load("run/onnx/export.json")["probes"], probes, atol=1e-5)
    assert backend_of("run", backend="onnx").name == "onnx-fp32"


def test_paid_replies_are_reused_and_old_outputs_may_be_replaced(expected, capsys):
    before = contents(Path("run/stage0_sdg"))
    assert run(expected["sdg"]) == 0
    assert re.search(r"(\d+) of \1 replies came from the journal", capsys.readouterr().err)
    assert contents(Path("run/stage0_sdg"))["corpus.jsonl"] == before["corpus.jsonl"]
    assert run("embed run -o run --from prep --to finetune base_model=base max_steps=1 keep_best=false") == 0


@pytest.mark.parametrize(("name", "form"), [("run", "v1"), ("late", "tokens-v1")])
def test_cached_vectors_are_read(expected, monkeypatch, name, form):
    model = Embedder.load(name, "cpu")
    # An identity holds transformers' own settings, so it may change with that library.
    next(Path("cache").glob(f"{form}-*")).rename(f"cache/{form}-{model.identity}-query")
    monkeypatch.setattr(model, "encode", lambda *_: pytest.fail("the cache was missed"))
    found = VectorCache(Path("cache")).encode(model, [QUESTION], "query")[0]
    np.testing.assert_allclose(found, expected["vectors"][name], atol=1e-6)


def test_a_stored_word_index_gives_the_same_hits(monkeypatch, caplog):
    """If this fails after a change to how words are found or weighed, the index needs a new version."""
    monkeypatch.setattr(words, "_FEWEST_STORED", 0)
    passages = {str(number): text for number, text in enumerate(tiny.texts(8))}
    fresh = words.Words(passages, Path("words")).hits([QUESTION, *passages.values()], 3)
    shutil.copyfile(released.SAMPLES / "bm25-v1.npz", next(Path("words").glob("bm25-v1-*")))
    found = words.Words(passages, Path("words")).hits([QUESTION, *passages.values()], 3)
    assert found == [pytest.approx(hits) for hits in fresh] and "damaged" not in caplog.text


def test_a_bundle_is_read_and_resumed():
    bundle, rows = read_training_set("bundle"), read_training_set("pairs.jsonl")
    assert [each.text for each in bundle.questions] == [each.text for each in rows.questions]
    assert run("data normalize --data-dir-list pairs.jsonl -o bundle --resume") == 0


def test_interrupted_training_goes_on(capsys, release):
    before = steps("trained")
    assert run(f"{TRAIN} --optimizer.lr 0.01") == 2
    assert "(learning_rate was 0.001)" in capsys.readouterr().err
    assert run(TRAIN) == 0
    assert f"written by embedsmith {release}" in capsys.readouterr().err
    assert (len(before), steps("trained")[:2], len(steps("trained"))) == (2, before, 4)
    assert run(TRAIN) == 0 and "nothing is left to train" in capsys.readouterr().err


@pytest.mark.parametrize("command", [TRAIN + " --optimizer.lr 0.01 --checkpoint.", "finetune"])
def test_a_checkpoint_is_restored_under_other_settings(command):
    folder = "trained"
    if command == "finetune":
        folder = "run/stage2_finetune/checkpoints"
        command = "embed finetune -o run base_model=base max_steps=3 keep_best=false --"
    before = steps(folder)
    assert run(f"{command}restore_from LATEST") == 0
    assert steps(folder)[:2] == before and len(steps(folder)) > 2


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("run/.embedsmith/finetune.json", "search run hive"),
        ("run/.embedsmith/eval.json", f"{EVAL} overwrite=true"),
        ("run/.embedsmith/finetune.settings.json", EVAL),
        ("run/model/embedsmith.json", "search run hive"),
        ("run/stage0_sdg/corpus.jsonl", "embed prep -o run base_model=base"),
        ("trained/.embedsmith/run.json", TRAIN),
        ("trained/LATEST/progress.json", f"{TRAIN} --overwrite"),
        ("bundle/metadata.json", "data check bundle"),
    ],
)
def test_a_later_versions_file_is_refused_and_left_alone(capsys, file, command):
    text, count = re.subn(r'version": ?1\b', 'version": 99', Path(file).read_text())
    Path(file).write_text(text)
    before = contents(Path(), ())
    assert count and run(command) == 2
    assert re.search(r"newer embedsmith|has version 99", capsys.readouterr().err)
    assert (contents(Path(), ()), Path(file).read_text()) == (before, text)


def test_a_later_export_or_journal_is_refused(expected, capsys):
    Path("run/onnx/export.json").write_text('{"version": 99}')
    with pytest.raises(UserError, match="newer embedsmith"):
        backend_of("run")
    Path("run/stage0_sdg/.embedsmith/llm-journal-v2.jsonl").touch()
    assert run(expected["sdg"]) == 2 and "newer embedsmith" in capsys.readouterr().err


def test_no_weights_are_among_the_samples():
    files = [path for path in released.SAMPLES.rglob("*") if path.is_file()]
    assert not [path for path in files if path.suffix in (".safetensors", ".onnx", ".pt", ".bin")]
