"""The formats in which models call tools, and their parsers."""
