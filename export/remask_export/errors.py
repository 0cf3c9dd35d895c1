"""The one error that this package raises."""


class ModelError(Exception):
    """A checkpoint, adapter or bundle can't be used. The message names the cause."""
