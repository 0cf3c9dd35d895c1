"""Finds, downloads and reads checkpoints."""
