"""The signature of a user's function, on every supported Python."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """Like `inspect.signature`, but accepts annotations that name what is only imported under TYPE_CHECKING."""
    if sys.version_info >= (3, 14):  # annotations are evaluated on first use, which this would be
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)
