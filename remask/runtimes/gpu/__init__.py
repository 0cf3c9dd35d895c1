"""The runtimes that keep their buffers and their KV cache on a GPU."""
