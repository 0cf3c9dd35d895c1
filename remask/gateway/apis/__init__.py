"""Translates each HTTP API to and from the engine's requests and updates."""
