"""The operators that a model is traced into, and that each runtime implements."""
