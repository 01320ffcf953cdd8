"""The two faults that are not the service's own."""


class InvalidReference(Exception):
    """Raised by a verifier when an item's data, not its response, is at fault."""


class SetupError(Exception):
    """The service cannot start as asked. The message says why, and is all that the user sees."""
