"""Writes, compiles and enforces the grammars of structured output."""
