"""Tiny real image-text models with random weights, and pages with words drawn on them."""

import io
import json
import random
from pathlib import Path

import pytest

import tiny
from embedsmith.records import ImagePassage

FAMILIES = ("llava", "mistral3", "idefics3", "gemma3", "qwen2_vl", "clip", "siglip")
WORDS = ("moon", "oven", "pawn", "rail", "hive", "bow", "wax", "salt", "king", "tune", "wave", "peg")

_LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_TOKENS = {
    "llava": {"image_token": "<image>"},
    "mistral3": {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
    "idefics3": {"image_token": "<image>", "fake": "<fake_token_around_image>", "whole": "<global-img>"},
    "qwen2_vl": {"image_token": "<|image_pad|>", "start": "<|vision_start|>", "end": "<|vision_end|>"},
    "nemotron": {"image_token": "<IMG_CONTEXT>", "start": "<img>", "end": "</img>"},
    "gemma3": {"image_token": "<soft>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
}


def page(words, size=(32, 32), text=""):
    """One word on each line."""
    from PIL import Image, ImageDraw

    image, file = Image.new("RGB", size, "white"), io.BytesIO()
    for line, word in enumerate(words):
        ImageDraw.Draw(image).text((1, line * size[1] // len(words) - 2), word, "black")
    image.save(file, "PNG")
    return ImagePassage.of(file.getvalue(), text)


def word_lists(count, seed=0):
    """Different choices of three words, each word always on the same line."""
    choices = [(a, b, c) for a in WORDS[:4] for b in WORDS[4:8] for c in WORDS[8:]]
    return random.Random(seed).sample(choices, count)


def make_model(folder, family="llava"):
    """Save a model of `family` with its processor, and return the folder."""
    import torch
    import transformers as hf

    if family in ("mistral3", "qwen2_vl", "nemotron"):
        pytest.importorskip("torchvision")
    tokenizer = tiny.make_tokenizer("llama" if family in _TOKENS else "bert")
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    names = _TOKENS.get(family, {})
    tokenizer.add_special_tokens({"extra_special_tokens": list(names.values())})
    tokenizer._set_model_specific_special_tokens(names)
    text = {**_LAYERS, "vocab_size": len(tokenizer), "max_position_embeddings": 128, "initializer_range": 0.1}
    text |= {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    decoder = {**text, "num_key_value_heads": 2, "head_dim": 8}
    vision = {**_LAYERS, "image_size": 32, "patch_size": 8}
    square = hf.SiglipImageProcessorPil(size={"height": 32, "width": 32})
    image_id = getattr(tokenizer, "image_token_id", None)

    torch.manual_seed(0)
    if family == "nemotron":
        return _make_nemotron(folder, tokenizer, decoder, vision)
    if family == "llava":
        config = hf.LlavaConfig(
            vision_config={**vision, "model_type": "siglip_vision_model", "vision_use_head": False},
            text_config={**decoder, "model_type": "llama"},
            image_token_index=image_id,
            vision_feature_layer=-1,
            vision_feature_select_strategy="full",
        )
        processor = hf.LlavaProcessor(square, tokenizer, patch_size=8, vision_feature_select_strategy="full")
    elif family == "mistral3":
        config = hf.Mistral3Config(
            vision_config={**vision, "model_type": "pixtral", "image_size": 64},
            text_config={**decoder, "model_type": "ministral3"},
            image_token_index=image_id,
        )
        images = hf.PixtralImageProcessorPil(size={"longest_edge": 64}, patch_size=8)
        processor = hf.PixtralProcessor(images, tokenizer, patch_size=8, spatial_merge_size=2)
    elif family == "idefics3":
        config = hf.Idefics3Config(
            vision_config=vision, text_config=decoder, image_token_id=image_id, pad_token_id=1
        )
        images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=4)
    elif family == "gemma3":
        config = hf.Gemma3Config(
            vision_config=vision, text_config=decoder, image_token_index=image_id, mm_tokens_per_image=4
        )
        images = hf.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
        processor = hf.Gemma3Processor(images, tokenizer, image_seq_length=4)
    elif family == "qwen2_vl":
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
        config = hf.Qwen2VLConfig(
            vision_config={"depth": 2, "embed_dim": 32, "hidden_size": 32, "num_heads": 4, "patch_size": 8},
            text_config={**decoder, "rope_parameters": rope},
            image_token_id=image_id,
            vision_start_token_id=tokenizer.convert_tokens_to_ids(names["start"]),
            vision_end_token_id=tokenizer.convert_tokens_to_ids(names["end"]),
        )
        images = hf.Qwen2VLImageProcessorPil(patch_size=8, min_pixels=256, max_pixels=4096)
        processor = hf.Qwen2VLProcessor(images, tokenizer, hf.Qwen2VLVideoProcessor())
    elif family == "clip":
        config = hf.CLIPConfig(
            text_config=text | {"eos_token_id": 2}, vision_config=vision, projection_dim=24
        )
        images = hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
        processor = hf.CLIPProcessor(images, tokenizer)
    else:
        config = hf.SiglipConfig(text_config=text, vision_config=vision)
        processor = hf.SiglipProcessor(square, tokenizer)
    model = hf.AutoModel.from_config(config)
    if family == "gemma3":  # it starts at zero, which would hide the image
        torch.nn.init.normal_(model.multi_modal_projector.mm_input_projection_weight)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _make_nemotron(folder, tokenizer, decoder, vision):
    """AutoModel's two source files stand in for the code that comes with NVIDIA's checkpoint."""
    from transformers import AutoConfig, AutoModel

    source = (
        Path(pytest.importorskip("nemo_automodel").__file__).parent / "components/models/llama_nemotron_vl"
    )
    tokenizer.save_pretrained(folder)
    for name in ("model.py", "processor.py"):
        code = (source / name).read_text().replace("\n_register_with_hf_auto_classes()", "")
        (folder / name).write_text(code)
    processor = {"auto_map": {"AutoProcessor": "processor.LlamaNemotronVLProcessor"}, "image_size": 32}
    processor |= {"processor_class": "LlamaNemotronVLProcessor", "num_image_token": 4, "max_input_tiles": 4}
    (folder / "processor_config.json").write_text(json.dumps(processor))
    config = {
        "model_type": "llama_nemotron_vl",
        "auto_map": {"AutoConfig": "model.LlamaNemotronVLConfig", "AutoModel": "model.LlamaNemotronVLModel"},
        "llm_config": {
            **decoder,
            "model_type": "llama_bidirec",
            "architectures": ["LlamaBidirectionalModel"],
        },
        "vision_config": {**vision, "model_type": "siglip_vision_model"},
        "img_context_token_id": tokenizer.image_token_id,
        "pooling": "avg",
    }
    (folder / "config.json").write_text(json.dumps(config))
    loaded = AutoConfig.from_pretrained(folder, trust_remote_code=True)
    AutoModel.from_config(loaded, trust_remote_code=True).save_pretrained(folder)
    return folder
