"""Reads JSON Schemas, and fits them for the grammar compiler."""
