"""The error for a model that can't be served. `remask_client` has those of requests."""


class ModelError(Exception):
    """A checkpoint, adapter or bundle can't be used. The message names the cause."""
