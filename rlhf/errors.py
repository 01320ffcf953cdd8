"""The two failures that are reported as a message, with no traceback."""


class InputError(ValueError):
    """A mistake in a recipe, a flag or a data file. Commands exit with 2."""


class RunError(RuntimeError):
    """A run cannot go on for a known reason, such as a service that stays down. Commands exit with 1."""
