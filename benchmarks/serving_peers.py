"""The peers of serving.py. It runs this file with the Python that each peer is installed for.

    PYTHON benchmarks/serving_peers.py prepare|sentence-transformers|fastembed WORK

WORK holds workload.json and the peers' converted models. Each timing is printed as a line of JSON.
"""

import json
import os
import shutil
import statistics
import sys
import time
from pathlib import Path

BATCH_SIZES = (1, 8, 32)


def measure(name, load, run, batch_sizes=BATCH_SIZES):
    """`run(items, batch size)` on the bulk items at its best batch size, then on single queries."""

    def seconds(items, size):
        start = time.perf_counter()
        run(items, size)
        return time.perf_counter() - start

    bulk = load["bulk"]
    seconds(bulk[:4], 4)
    rates = {size: len(bulk) / seconds(bulk, size) for size in batch_sizes}
    single = statistics.median(seconds([query], 1) for query in load["single"])
    print(json.dumps({"name": name, "rates": rates, "single_ms": 1000 * single}), flush=True)


def model_class(load):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    return SentenceTransformer if load["kind"] == "embedder" else CrossEncoder


def prepare(work, load):
    """ONNX and OpenVINO files, in fp32 and int8, as sentence-transformers' manual makes them."""
    import nncf
    import openvino
    from sentence_transformers import export_dynamic_quantized_onnx_model, export_optimized_onnx_model

    folder = work / "peer"
    model = model_class(load)(load["model"], backend="onnx")
    model.save_pretrained(str(folder))
    export_optimized_onnx_model(model, "O3", str(folder))
    export_dynamic_quantized_onnx_model(model, _avx2_int8(), str(folder), file_suffix="int8")
    fused_int8(folder)
    model_class(load)(load["model"], backend="openvino").save_pretrained(str(folder))
    # Its own helper would download a calibration set, so this makes the same call on the corpus.
    graph = openvino.Core().read_model(folder / "openvino/openvino_model.xml")
    texts = [[item] if isinstance(item, str) else item for item in load["bulk"][:32]]
    inputs = [dict(model.tokenizer(*text, return_tensors="np")) for text in texts]
    quantized = nncf.quantize(graph, nncf.Dataset(inputs), model_type=nncf.ModelType.TRANSFORMER)
    openvino.save_model(quantized, folder / "openvino/openvino_model_int8.xml")
    # Infinity takes the last ONNX file that it finds, so each gets a folder of its own.
    for file in folder.glob("onnx/model_*int8.onnx"):
        alone = work / f"peer-{file.stem}"
        shutil.copytree(load["model"], alone, dirs_exist_ok=True)
        shutil.copyfile(file, alone / "model_quantized.onnx")


def fused_int8(folder):
    """sentence-transformers cannot quantize its fused graph, and ONNX Runtime can."""
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic

    files = folder / "onnx/model_O3.onnx", folder / "onnx/model_O3_int8.onnx"
    options = {"DefaultTensorType": TensorProto.FLOAT}
    quantize_dynamic(*files, per_channel=True, reduce_range=True, extra_options=options)


def _avx2_int8():
    from optimum.onnxruntime import AutoQuantizationConfig

    # Signed weights, which are faster on x86 than the unsigned ones of the "avx2" preset.
    return AutoQuantizationConfig.avx512(is_static=False, reduce_range=True)


def sentence_transformers(work, load):
    folder = work / "peer"
    contenders = {
        "torch fp32": ("torch", None),
        "ONNX fp32": ("onnx", "onnx/model_O3.onnx"),
        "ONNX int8": ("onnx", "onnx/model_int8.onnx"),
        "ONNX fused int8": ("onnx", "onnx/model_O3_int8.onnx"),
        "OpenVINO fp32": ("openvino", "openvino/openvino_model.xml"),
        "OpenVINO int8": ("openvino", "openvino/openvino_model_int8.xml"),
    }
    for name, (backend, file) in contenders.items():
        source, options = (str(folder), {"file_name": file}) if file else (load["model"], {})
        model = model_class(load)(source, backend=backend, device="cpu", model_kwargs=options)
        call = model.encode if load["kind"] == "embedder" else model.predict
        sizes = BATCH_SIZES if backend == "torch" else BATCH_SIZES[:2]
        measure(
            f"sentence-transformers, {name}",
            load,
            lambda items, size, call=call: call(items, batch_size=size),
            sizes,
        )


def fastembed(work, load):
    from fastembed import TextEmbedding
    from fastembed.rerank.cross_encoder import TextCrossEncoder

    # The names only choose the pooling; the files are the ones that `prepare` made.
    options = {
        "specific_model_path": str(work / "peer"),
        "cache_dir": str(work / "cache"),
        "local_files_only": True,
    }
    # fastembed would cut texts at a max_length that is left over in some tokenizers' settings.
    settings = json.loads((work / "peer/tokenizer_config.json").read_bytes())
    settings["max_length"] = settings["model_max_length"]
    (work / "peer/tokenizer_config.json").write_text(json.dumps(settings))
    if load["kind"] == "embedder":
        shutil.copyfile(work / "peer/onnx/model_O3.onnx", work / "peer/model.onnx")
        model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", **options)
        call = model.embed
    else:
        call = TextCrossEncoder("Xenova/ms-marco-MiniLM-L-6-v2", **options).rerank_pairs
    measure("fastembed", load, lambda items, size: list(call(items, batch_size=size)), BATCH_SIZES[:2])


if __name__ == "__main__":
    os.environ |= {"CI": "true", "DO_NOT_TRACK": "1"}  # no usage reports
    work = Path(sys.argv[2])
    actions = {"prepare": prepare, "sentence-transformers": sentence_transformers, "fastembed": fastembed}
    actions[sys.argv[1]](work, json.loads((work / "workload.json").read_bytes()))
