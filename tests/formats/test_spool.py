import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embedsmith.formats import spool
from embedsmith.lazy import Chain, pick
from embedsmith.records import ImagePassage, text_of, texts_of


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.text("abc", max_size=2), st.text(max_size=9), st.none() | st.binary(max_size=30)))
)
def test_a_spool_acts_as_a_dict_in_memory_and_on_disk(entries):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spool, "_BYTES_IN_MEMORY", 12)
        ours, plain = spool.PassageSpool(), {}
        for key, text, image in entries:
            passage = text if image is None else ImagePassage.of(image, text)
            assert ours.add(key, passage) == (plain.setdefault(key, passage) == passage)
    assert list(ours.items()) == list(plain.items())
    for found, wanted in zip(texts_of(ours), plain.values(), strict=True):
        assert text_of(found) == text_of(wanted)
        assert not isinstance(wanted, ImagePassage) or found.read() == wanted.read()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(), max_size=3)), st.slices(8))
def test_views_act_as_lists(parts, cut):
    plain, view = [item for part in parts for item in part], Chain(map(spool.Shelf, parts))
    assert list(view) == plain and list(view[cut]) == plain[cut]
    assert list(pick(view, range(-len(plain), 0))) == plain
    with pytest.raises(IndexError):
        view[len(plain)]
