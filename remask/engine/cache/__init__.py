"""Decides which page of the KV cache holds what. A runtime owns the pages' memory."""
