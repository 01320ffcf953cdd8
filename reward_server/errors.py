"""The faults that are not a response's."""


class InvalidReference(Exception):
    """Raised by a verifier when an item's data, not its response, is at fault."""


class SetupError(Exception):
    """The service cannot start as asked. The message says why, and is all that the user sees."""


class ServiceFault(Exception):
    """The service cannot judge an item now, as it lacks processes, memory, disk or cores. The item is an `error`."""
