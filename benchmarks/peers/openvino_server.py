"""Streams greedy chat completions from OpenVINO GenAI's continuous batching.

It runs in OpenVINO's environment, and `openvino.server_command` starts it with telemetry off.
"""

import argparse
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
import openvino  # type: ignore[import-not-found]
import openvino_genai as genai  # type: ignore[import-not-found]
from tokenizers import Tokenizer

_BLOCK_TOKENS = 32  # in a block of the KV cache on a CPU

Stream = SimpleQueue[list[int] | None]


class Batcher:
    def __init__(self, options: argparse.Namespace) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = False
        scheduler.max_num_batched_tokens = options.tokens
        scheduler.num_kv_blocks = options.tokens // _BLOCK_TOKENS
        settings = {"INFERENCE_NUM_THREADS": options.threads, "PERFORMANCE_HINT": "LATENCY"}
        if options.draft_model:
            settings["draft_model"] = genai.draft_model(options.draft_model, "CPU", **settings)
        if options.ngram:
            settings["prompt_lookup"] = True
        self._pipeline = genai.ContinuousBatchingPipeline(options.model, scheduler, "CPU", settings)
        self._options, self._waiting = options, SimpleQueue[tuple[list[int], int, Stream]]()
        self.template = self._pipeline.get_tokenizer().apply_chat_template

    def submit(self, prompt: list[int], max_tokens: int) -> Stream:
        """The stream gets each step's tokens, and then None."""
        stream = Stream()
        self._waiting.put((prompt, max_tokens, stream))
        return stream

    def run(self) -> None:
        """It sleeps while there is no request."""
        active, numbers = dict[Stream, Any](), itertools.count()
        while True:
            while not active or not self._waiting.empty():
                prompt, max_tokens, stream = self._waiting.get()
                ids = openvino.Tensor(np.array([prompt], np.int64))
                config = self._pipeline.get_config()
                config.do_sample, config.max_new_tokens = False, max_tokens
                config.num_assistant_tokens = self._options.drafts
                config.max_ngram_size = self._options.ngram
                active[stream] = self._pipeline.add_request(next(numbers), ids, config)
            self._pipeline.step()
            for stream, handle in list(active.items()):
                while handle.can_read():
                    for output in handle.read().values():
                        stream.put(output.generated_ids)
                if handle.get_status() != genai.GenerationStatus.RUNNING:
                    stream.put(None)
                    del active[stream]


class Handler(BaseHTTPRequestHandler):
    batcher: Batcher
    tokenizer: Tokenizer
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        rendered = self.batcher.template(body["messages"], add_generation_prompt=True)
        prompt = self.tokenizer.encode(rendered, add_special_tokens=False).ids
        stream, ids, sent = self.batcher.submit(prompt, body["max_tokens"]), list[int](), 0
        self.do_GET()
        for tokens in iter(stream.get, None):
            ids += tokens
            text = self.tokenizer.decode(ids).rstrip("\N{REPLACEMENT CHARACTER}")
            self._send(choices=[{"delta": {"content": text[sent:]}}])
            sent = len(text)
        self._send(choices=[], usage={"prompt_tokens": len(prompt), "completion_tokens": len(ids)})

    def _send(self, **chunk: Any) -> None:
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--tokens", type=int, required=True, help="in the KV cache and in a pass")
    parser.add_argument("--draft-model")
    parser.add_argument("--drafts", type=int, default=0, help="tokens in a draft")
    parser.add_argument("--ngram", type=int, default=0, help="the longest that lookup matches")
    options = parser.parse_args()
    Handler.batcher = Batcher(options)
    Handler.tokenizer = Tokenizer.from_file(str(options.model / "tokenizer.json"))
    ThreadingHTTPServer.request_queue_size = (
        64  # Beyond it, a connection is retried a second later.
    )
    server = ThreadingHTTPServer((options.host, options.port), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    Handler.batcher.run()


if __name__ == "__main__":
    main()
