"""The errors of the reward service. None of them is the fault of the response that is being scored."""


class InvalidReference(Exception):
    """Raised by a verifier when an item's reference or metadata is unusable. The item gets no reward."""


class SetupError(Exception):
    """Raised when the service cannot start as configured. The user sees only the message, with no traceback."""


class ServiceFault(Exception):
    """Raised when the service lacks the processes, memory, disk or cores to score an item. The item gets no reward."""
