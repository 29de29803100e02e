"""A Hugging Face language model run in this process. Calls that wait together run as one batch."""

import asyncio
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from embedsmith.errors import UserError
from embedsmith.generate.llm import Reply, Request
from embedsmith.models.device import compute_dtype, pick_device
from embedsmith.models.source import resolve_model


class LocalModel:
    def __init__(self, name: str, device: str | None, trust_remote_code: bool) -> None:
        self.name, self.device = name, pick_device(device)
        folder, trust = resolve_model(name), {"trust_remote_code": trust_remote_code}
        try:
            config = AutoConfig.from_pretrained(folder, **trust)
            self._seq2seq = config.is_encoder_decoder
            auto = AutoModelForSeq2SeqLM if self._seq2seq else AutoModelForCausalLM
            side = "right" if self._seq2seq else "left"
            self.tokenizer = AutoTokenizer.from_pretrained(folder, padding_side=side, **trust)
            model, loading = auto.from_pretrained(
                folder,
                dtype=compute_dtype(self.device),
                use_safetensors=True,
                output_loading_info=True,
                **trust,
            )
        except (OSError, ValueError, SafetensorError) as error:
            raise UserError(f"Cannot load {name} as a language model: {str(error).splitlines()[0]}") from None
        if loading["missing_keys"]:
            raise UserError(
                f"{name} has no weights for writing text. Name an instruction-tuned language model."
            )
        self.model = model.to(self.device).eval()
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self._context = getattr(config.get_text_config(), "max_position_embeddings", None) or 1 << 30
        self._waiting: list[tuple[Request, asyncio.Future[Reply]]] = []

    async def chat(self, model: str, request: Request) -> Reply:
        future: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._waiting.append((request, future))
        for _ in range(3):  # let the other workers add theirs
            await asyncio.sleep(0)
        while not future.done():
            alike = _sampling(self._waiting[0][0])
            batch = [entry for entry in self._waiting if _sampling(entry[0]) == alike]
            replies = self.generate([each for each, _ in batch])
            self._waiting = [entry for entry in self._waiting if _sampling(entry[0]) != alike]
            for (_, waiter), reply in zip(batch, replies, strict=True):
                waiter.set_result(reply)
        return future.result()

    def generate(self, requests: list[Request]) -> list[Reply]:
        """Replies to requests of one temperature and length."""
        first = requests[0]
        inputs = self.tokenizer.pad(
            {"input_ids": [self._ids(request.prompt) for request in requests]}, return_tensors="pt"
        ).to(self.device)
        width = inputs["input_ids"].shape[1]
        if (room := min(first.max_tokens, self._context - width)) < min(first.max_tokens, 16):
            raise UserError(
                f"{self.name} reads {self._context} tokens, and a prompt has {width}. "
                "Lower llm_context_tokens, or set prompt_style=simple."
            )
        sampling: dict[str, Any] = {"do_sample": first.temperature > 0}
        if first.temperature > 0:
            sampling |= {"temperature": first.temperature, "top_p": 0.95}
        torch.manual_seed(first.seed + first.attempt)
        pad = self.tokenizer.pad_token_id
        try:
            with torch.inference_mode():
                output = self.model.generate(**inputs, max_new_tokens=room, pad_token_id=pad, **sampling)
        except torch.OutOfMemoryError:
            raise UserError(f"{self.name} ran out of memory. Lower max_parallel_requests_for_gen.") from None
        ends = self.model.generation_config.eos_token_id
        ends = {*ends} if isinstance(ends, list) else {ends}
        replies = []
        written = output[:, 1 if self._seq2seq else width :].tolist()
        for ids, read in zip(written, inputs["attention_mask"].sum(1).tolist(), strict=True):
            end = next((at for at, token in enumerate(ids) if token in ends), None)
            text = self.tokenizer.decode(ids[:end], skip_special_tokens=True)
            replies.append(Reply(text, "", end is None, read, len(ids) if end is None else end + 1))
        return replies

    def _ids(self, prompt: str) -> list[int]:
        if not self.tokenizer.chat_template:
            return self.tokenizer(prompt, split_special_tokens=True)["input_ids"]
        for token in self.tokenizer.all_special_tokens:  # a document cannot end the user's turn
            prompt = prompt.replace(token, f"{token[0]} {token[1:]}")
        messages = [{"role": "user", "content": prompt}]
        text = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, enable_thinking=False
        )
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]


def _sampling(request: Request) -> tuple[float, int]:
    return request.temperature, request.max_tokens
