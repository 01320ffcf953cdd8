"""Tool calls in the form in which a model writes them."""

from rlhf.chat.calls.form import CallForm
from rlhf.chat.calls.probe import call_form

__all__ = ["CallForm", "call_form"]
