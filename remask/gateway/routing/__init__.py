"""Chooses the model, and the replica of it, that answers a request."""
