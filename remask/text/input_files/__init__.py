"""Reads the files of prompts and examples that users bring."""
