"""Runtimes run one forward pass, and hold the cache that it writes to."""
