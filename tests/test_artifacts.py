import shutil

import pytest

from embedsmith.artifacts import Output
from embedsmith.errors import UserError
from embedsmith.storage import exclusive


def produce(folder, inputs, files=("model/a", "notes"), overwrite=False):
    """Returns whether the files had to be built."""
    built = []

    def build(scratch):
        for name in files:
            (scratch / name).parent.mkdir(exist_ok=True)
            (scratch / name).write_text(f"{inputs}")
        built.append(True)
        return {"from": inputs}

    assert Output(folder, "stage", ["model", "notes"], overwrite).produce(inputs, build) == {"from": inputs}
    return bool(built)


def test_only_the_same_inputs_are_reused(tmp_path):
    assert [produce(tmp_path, inputs) for inputs in (1, 1, 2, 1)] == [True, False, True, True]
    (tmp_path / "notes").unlink()
    assert produce(tmp_path, 1)


@pytest.mark.parametrize("name", ["notes", "model/theirs"])
def test_files_of_others_are_not_replaced(tmp_path, name):
    (tmp_path / "model").mkdir()
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match="is already there"):
        produce(tmp_path, 1)
    assert (tmp_path / name).read_text() == "mine"
    assert produce(tmp_path, 1, overwrite=True)


def test_edits_and_additions_survive(tmp_path):
    produce(tmp_path, 1)
    (tmp_path / "model" / "added").write_text("mine")
    produce(tmp_path, 2, files=["model/b", "notes"])
    assert sorted(path.name for path in (tmp_path / "model").iterdir()) == ["added", "b"]
    with pytest.raises(UserError, match="is already there"):
        produce(tmp_path, 3, files=["model/added"])
    (tmp_path / "notes").write_text("edited")
    with pytest.raises(UserError, match="has changed"):
        produce(tmp_path, 2)
    assert (tmp_path / "notes").read_text() == "edited"


def test_a_half_published_output_is_not_taken_for_finished(tmp_path, monkeypatch):
    produce(tmp_path, 1)
    move = shutil.move
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "move", lambda source, target: move(source, target) and 1 / 0)
        with pytest.raises(ZeroDivisionError):
            produce(tmp_path, 2)
    assert produce(tmp_path, 1)
    assert (tmp_path / "model" / "a").read_text() == "1"


def test_two_runs_do_not_share_a_folder(tmp_path):
    with exclusive(tmp_path, "stage"), pytest.raises(UserError, match="Another run"):
        produce(tmp_path, 1)
