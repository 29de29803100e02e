import os

import pytest

import tiny

# Tiny models gain nothing from threads, and tests run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # some tests import onnxruntime before embedsmith does


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A function from a family and config changes to the folder of a tiny model."""
    made = {}

    def get(family="bert", **changes):
        key = repr((family, changes))
        if key not in made:
            made[key] = tiny.make_model(tmp_path_factory.mktemp(family), family, **changes)
        return made[key]

    return get


@pytest.fixture(scope="session")
def tiny_embedder(tiny_model):
    return tiny_model("bert")


@pytest.fixture(scope="session")
def tiny_reranker(tiny_model):
    return tiny_model("bert", classifier=True)
