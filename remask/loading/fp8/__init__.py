"""Decides whether FP8 weights and an FP8 KV cache are accurate enough for a model."""
