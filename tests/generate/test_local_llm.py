import asyncio

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import tiny
from embedsmith.errors import UserError
from embedsmith.generate.llm import Request
from embedsmith.generate.local_llm import LocalModel


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("writer"), tiny.make_tokenizer("llama")
    tokenizer.chat_template = "<s>{{ messages[0].content }}</s>"
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=512, initializer_range=0.3, **sizes
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_waiting_calls_run_as_one_batch_and_equal_lone_ones(writer):
    model = LocalModel(writer, "cpu", False)
    requests = [Request(text, 8, 0.0, 1) for text in tiny.texts(5)]
    alone = [model.generate([request])[0] for request in requests]
    sizes, generate = [], model.generate
    model.generate = lambda batch: sizes.append(len(batch)) or generate(batch)

    async def together():
        return await asyncio.gather(*(model.chat(writer, request) for request in requests))

    assert asyncio.run(together()) == alone
    assert sizes == [5]
    assert len({reply.text for reply in alone}) > 1
    with pytest.raises(UserError, match="reads 512 tokens"):
        generate([Request("moon " * 600, 8, 0.0, 1)])


def test_the_stage_runs_a_local_model_and_reports_that_it_wrote_nothing(job, writer):
    with pytest.raises(UserError, match=r"No question by .* was kept \(.*unusable_reply"):
        job.run(qa_generation_model=writer, prompt_style="simple", num_pairs=1, similarity_threshold=1)


def test_an_embedding_model_is_refused_as_a_writer(tiny_embedder):
    with pytest.raises(UserError, match="instruction-tuned"):
        LocalModel(str(tiny_embedder), "cpu", False)
