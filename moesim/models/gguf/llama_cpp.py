"""A GGUF file running in llama.cpp, which shows each router's choice to an evaluation callback. It needs no torch."""

import ctypes
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
import psutil
from llama_cpp._ctypes_extensions import load_shared_library
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from moesim.errors import InputError
from moesim.models.prompts import with_fixed_date

BATCH = 128  # tokens. Each asks for logits, or else the last layer would not route it
_CHOICE = re.compile(rb"ffn_moe_topk-(\d+)")
_GGML = {
    "ggml_get_name": (ctypes.c_char_p,),
    "ggml_nbytes": (ctypes.c_size_t,),
    "ggml_backend_tensor_get": (None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t),
}


@contextmanager
def loaded(path: Path) -> Iterator["Gguf"]:
    """On the CPU, and mapped from the file."""
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama.llama_backend_init()
    settings = llama.llama_model_default_params()
    settings.n_gpu_layers = 0
    if not (model := llama.llama_model_load_from_file(os.fsencode(path), settings)):
        raise InputError(f"{path}: llama.cpp cannot load it. If the model is recent, upgrade llama-cpp-python.")
    with ExitStack() as resources:
        resources.callback(llama.llama_model_free, model)
        yield Gguf(model, resources)


class Gguf:
    def __init__(self, model: Any, resources: ExitStack) -> None:
        self._model, self._resources, self._vocabulary = model, resources, llama.llama_model_get_vocab(model)
        self.trained_context: int = llama.llama_model_n_ctx_train(model)
        self._ggml = load_shared_library("ggml-base", llama.llama_cpp._base_path)
        for name, (result, *arguments) in _GGML.items():
            function = getattr(self._ggml, name)
            function.restype, function.argtypes = result, [ctypes.c_void_p, *arguments]
        self._callback = llama.ggml_backend_sched_eval_callback(self._observe)
        self._chosen: dict[int, np.ndarray] = {}

    def chat(self, messages: list[dict[str, str]]) -> str | None:
        """The messages in the file's template, if it has one."""
        if not (template := llama.llama_model_chat_template(self._model, None)):
            return None
        ends = (llama.llama_vocab_eos(self._vocabulary), llama.llama_vocab_bos(self._vocabulary))
        words = (llama.llama_vocab_get_text(self._vocabulary, each).decode() if each >= 0 else "" for each in ends)
        return Jinja2ChatFormatter(with_fixed_date(template.decode()), *words)(messages=messages).prompt

    def encode(self, text: str, templated: bool) -> list[int]:
        """A template writes the special tokens itself."""
        data = text.encode()
        tokens = (llama.llama_token * (len(data) + 8))()
        return tokens[
            : llama.llama_tokenize(self._vocabulary, data, len(data), tokens, len(tokens), not templated, True)
        ]

    def start(self, context: int, top_k: int) -> None:
        settings, threads = llama.llama_context_default_params(), os.environ.get("OMP_NUM_THREADS", "")
        settings.n_ctx, settings.n_batch, settings.n_ubatch = max(context, BATCH), BATCH, BATCH
        settings.n_threads = settings.n_threads_batch = (
            int(threads) if threads.isdecimal() else psutil.cpu_count(False) or 1
        )
        settings.cb_eval, self._top_k = self._callback, top_k
        self._context, self._batch = (
            llama.llama_init_from_model(self._model, settings),
            llama.llama_batch_init(BATCH, 0, 1),
        )
        if not self._context:
            raise InputError(f"llama.cpp cannot make a context of {context:,} tokens. Shorten the longest prompt.")
        self._resources.callback(llama.llama_free, self._context)
        self._resources.callback(llama.llama_batch_free, self._batch)

    def generate(
        self, prompt: list[int], new_tokens: int, temperature: float, seed: int
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        """Each batch that is fed to the model, and its `[tokens, layers, k]` experts. It samples as llama.cpp does."""
        llama.llama_memory_clear(llama.llama_get_memory(self._context), True)
        for start in range(0, len(prompt), BATCH):
            yield prompt[start : start + BATCH], self._route(prompt[start : start + BATCH], start)
        sampler = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        self._resources.callback(llama.llama_sampler_free, sampler)
        for name, *settings in (("top_k", 40), ("top_p", 0.95, 1), ("temp", temperature), ("dist", seed)):
            llama.llama_sampler_chain_add(sampler, getattr(llama, f"llama_sampler_init_{name}")(*settings))
        for position in range(len(prompt), len(prompt) + new_tokens - 1):
            if llama.llama_vocab_is_eog(
                self._vocabulary, token := llama.llama_sampler_sample(sampler, self._context, -1)
            ):
                return
            yield [token], self._route([token], position)

    def _route(self, tokens: Sequence[int], position: int) -> np.ndarray:
        batch, self._chosen = self._batch, {}
        batch.n_tokens = len(tokens)
        for index, token in enumerate(tokens):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position + index, True
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
        if status := llama.llama_decode(self._context, batch):
            raise InputError(f"llama.cpp failed with status {status} at token {position:,} of a request.")
        if not self._chosen:
            raise InputError("llama.cpp showed no router's choice. Capture the model's Hugging Face weights instead.")
        # The top k are a view into each token's ranking of all the experts.
        layers = [each for _, each in sorted(self._chosen.items())]
        strides = [(len(each) - self._top_k) // max(len(tokens) - 1, 1) for each in layers]
        places = [np.arange(len(tokens))[:, None] * stride + np.arange(self._top_k) for stride in strides]
        return np.stack([each[at] for each, at in zip(layers, places, strict=True)], axis=1)

    def _observe(self, tensor: int, asking: bool, _: Any) -> bool:
        """llama.cpp asks whether a tensor is wanted, and calls again once it is computed."""
        choice = _CHOICE.fullmatch(self._ggml.ggml_get_name(tensor))
        if choice and not asking:
            values = np.empty(self._ggml.ggml_nbytes(tensor) // 4, np.int32)
            self._ggml.ggml_backend_tensor_get(tensor, values.ctypes.data, 0, values.nbytes)
            self._chosen.setdefault(int(choice[1]), values)
        return bool(choice) or not asking
