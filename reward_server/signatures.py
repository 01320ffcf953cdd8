"""Reads the signature of a user's function, on every supported Python version."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return `inspect.signature(function)`, even if annotations name things imported only under TYPE_CHECKING."""
    if sys.version_info >= (3, 14):  # from 3.14 on, `inspect.signature` evaluates annotations by default
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)
