from remask.errors import ModelError


class BuildError(ModelError):
    """An engine could not be built, or was rejected."""
