"""Remask against llama-server: speed over HTTP, and the error of their quantised weights."""
