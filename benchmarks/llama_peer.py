"""llama.cpp as a contestant, through its C API, on a GGUF file of the checkpoint's own weights."""

import time
from collections.abc import Sequence
from pathlib import Path

import gguf
import llama_cpp as lib
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from benchmarks.contest import CONTEXT, STREAMS, Run
from remask_export import Checkpoint

_NAMES = {"attention_norm": "attn_norm", "mlp_norm": "ffn_norm"}
_MATRICES = {
    "qkv": ["attn_q", "attn_k", "attn_v"],
    "out": ["attn_output"],
    "gate_up": ["ffn_gate", "ffn_up"],
    "down": ["ffn_down"],
}


def write_gguf(checkpoint: Checkpoint, kind: str, path: Path) -> None:
    """For a plain Llama body. It has no tokenizer, since both sides are given the same ids."""
    a, weights, stored = (
        checkpoint.architecture,
        checkpoint.weights,
        gguf.GGMLQuantizationType[kind],
    )
    if a.rope["rope_type"] != "default" or any(
        "bias" in n or "q_norm" in n for n in weights.shapes
    ):
        raise SystemExit("this benchmark takes a plain Llama model")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    sizes = {"vocab_size": a.vocab, "context_length": a.max_positions, "block_count": a.layers}
    sizes |= {"embedding_length": a.hidden, "feed_forward_length": a.mlp, "head_count": a.heads}
    for key, size in (sizes | {"head_count_kv": a.kv_heads}).items():
        getattr(writer, f"add_{key}")(size)
    writer.add_layer_norm_rms_eps(a.eps)
    writer.add_rope_freq_base(a.rope["rope_theta"])

    def add(name: str, array: np.ndarray) -> None:
        if name.endswith(("attn_q", "attn_k")):  # llama.cpp rotates neighbours, and not halves
            array = (
                array.reshape(-1, 2, a.head_dim // 2, a.hidden).swapaxes(1, 2).reshape(array.shape)
            )
        if array.ndim == 1:
            writer.add_tensor(f"{name}.weight", array)
        else:
            writer.add_tensor(f"{name}.weight", gguf.quantize(array, stored), raw_dtype=stored)

    for ours, theirs in (("embedding", "token_embd"), ("norm", "output_norm"), ("head", "output")):
        if f"{ours}.weight" in weights:
            add(theirs, weights.read(f"{ours}.weight"))
    for layer in range(a.layers):
        for ours, theirs in _NAMES.items():
            add(f"blk.{layer}.{theirs}", weights.read(f"layers.{layer}.{ours}.weight"))
        for ours, names in _MATRICES.items():
            whole = weights.read(name := f"layers.{layer}.{ours}.weight")
            for theirs, rows in zip(names, weights.parts(name).values(), strict=True):
                add(f"blk.{layer}.{theirs}", whole[rows])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Llama:
    """Greedy, with the library's defaults but for threads and context."""

    def __init__(self, path: Path, threads: int, stop_ids: Sequence[int]) -> None:
        self._quiet = lib.llama_log_callback(lambda *_: None)
        lib.llama_log_set(self._quiet, None)
        lib.llama_backend_init()
        model = lib.llama_model_load_from_file(bytes(path), lib.llama_model_default_params())
        options = lib.llama_context_default_params()
        options.n_ctx, options.n_seq_max = STREAMS * CONTEXT, STREAMS
        options.n_threads = options.n_threads_batch = threads
        self._context, self._stop_ids = lib.llama_init_from_model(model, options), stop_ids
        self._memory = lib.llama_get_memory(self._context)
        self._vocab = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))
        self._batch = lib.llama_batch_init(options.n_batch, 0, 1)

    def generate(self, prompts: Sequence[list[int]], most: int, looks_up: bool = False) -> Run:
        """All prompts together. With `looks_up`, drafts are copied from earlier text."""
        lib.llama_memory_clear(self._memory, False)
        began, texts = time.perf_counter(), [list(prompt) for prompt in prompts]
        for row, text in enumerate(texts):
            text += self._decode([(row, 0, text, 1)])[0]
        first, lookup = time.perf_counter() - began, LlamaPromptLookupDecoding()
        while live := [
            row
            for row, text in enumerate(texts)
            if text[-1] not in self._stop_ids and len(text) - len(prompts[row]) < most
        ]:
            drafts: list[list[int]] = [
                lookup(np.array(texts[r])).tolist() if looks_up else [] for r in live
            ]
            fed = [
                (row, len(texts[row]) - 1, [texts[row][-1], *draft], 1 + len(draft))
                for row, draft in zip(live, drafts, strict=True)
            ]
            for row, draft, tops in zip(live, drafts, self._decode(fed), strict=True):
                for token, drafted in zip(tops, [*draft, None], strict=True):
                    texts[row].append(token)
                    if token != drafted or token in self._stop_ids:
                        break
                if draft:
                    lib.llama_memory_seq_rm(self._memory, row, len(texts[row]) - 1, -1)
        answers = [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]
        answers = [[id_ for id_ in answer if id_ not in self._stop_ids] for answer in answers]
        return Run(answers, first, time.perf_counter() - began)

    def top_tokens(self, text: list[int], count: int) -> list[int]:
        lib.llama_memory_clear(self._memory, False)
        return self._decode([(0, 0, text, count)])[0]

    def _decode(self, fed: Sequence[tuple[int, int, list[int], int]]) -> list[list[int]]:
        """Each is a row, a position, tokens, and after how many of the last to choose."""
        batch, at, reads = self._batch, 0, []
        for row, start, tokens, count in fed:
            for offset, token in enumerate(tokens):
                batch.token[at], batch.pos[at] = token, start + offset
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, row
                batch.logits[at], at = offset >= len(tokens) - count, at + 1
            reads.append(range(at - count, at))
        batch.n_tokens = at
        if status := lib.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode gave {status}")

        def top(read: int) -> int:
            logits = lib.llama_get_logits_ith(self._context, read)
            return int(np.ctypeslib.as_array(logits, (self._vocab,)).argmax())

        return [list(map(top, each)) for each in reads]
