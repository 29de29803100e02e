"""Engine profiles on any machine, and real engines where there is a GPU."""

import numpy as np
import pytest
import torch

import exported
from embedsmith.export.engine import Profile, profiled_batches, profiled_inputs
from embedsmith.export.runtime import OnnxRunner
from embedsmith.export.stage import ExportConfig, export
from exported import PAIRS, TEXTS

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_the_profile_covers_the_trained_length():
    spec = exported.checkpoint("reranker").spec
    assert Profile.covering(ExportConfig(trt_max_seq_len=32), spec) == ((1, 3), (16, 128), (64, 128))
    assert Profile.covering(ExportConfig(trt_max_seq_len=999, trt_opt_seq_len=256), spec).usual == (16, 160)


@pytest.mark.parametrize("seed", range(4))
def test_batches_fit_the_profile_and_their_filling_changes_nothing(seed):
    rng, model = np.random.default_rng(seed), exported.checkpoint("embedder")
    least, most = sorted(rng.integers(1, 6, 2).tolist())
    profile = Profile((least, int(rng.integers(1, 30))), (least, 32), (most, 64))
    runner = OnnxRunner(exported.run_folder("embedder") / "onnx/model_fp16.onnx", model.tokenizer.pad_id, 1)
    texts = model.tokenizer.texts(TEXTS, "passage")
    batches = profiled_batches(texts, profile)
    assert sorted(index for batch in batches for index in batch) == list(range(len(texts)))
    for batch in batches:
        some = [texts[index] for index in batch]
        inputs = profiled_inputs(some, [*runner.names, "dimensions"], runner.pad_id, profile)
        assert np.all(
            np.clip(inputs["input_ids"].shape, profile.least, profile.most) == inputs["input_ids"].shape
        )
        np.testing.assert_allclose(
            runner.session.run(None, inputs)[0][: len(some)], model.run(some), atol=5e-3
        )


@needs_gpu
@pytest.mark.parametrize("kind", ["embedder", "reranker"])
@pytest.mark.parametrize("quant_cfg", [None, "int8_sq", "fp8"])
def test_an_engine_passes_its_check_and_is_served(tmp_path, kind, quant_cfg):
    pytest.importorskip("tensorrt")
    if quant_cfg == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    root, model = exported.copy(kind, tmp_path), exported.checkpoint(kind)
    config = ExportConfig(
        artifact_root=root, export_to_trt=True, quant_cfg=quant_cfg, trt_model_path=tmp_path / "trt"
    )
    assert export(config)["variants"]["tensorrt"]["problems"] == []
    assert (tmp_path / "trt/model.plan").is_file()
    texts = (
        model.tokenizer.pairs(PAIRS * 20)
        if kind == "reranker"
        else model.tokenizer.texts(TEXTS * 20, "query")
    )
    found = exported.backend_of(root, backend="tensorrt", device="cuda").run(texts)
    np.testing.assert_allclose(found, model.run(texts), atol=0.05 if quant_cfg else 0.005)


@needs_gpu
def test_a_gpu_is_preferred_to_the_cpu_export():
    assert exported.backend_of(exported.run_folder("embedder"), device=None).name == "torch-cuda"
