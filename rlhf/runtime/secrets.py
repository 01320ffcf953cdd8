"""The trainer's handle on secrets. The reward service stands alone and masks the same ones, so the code is there."""

from reward_server.secrets import MASK, REFERENCE, for_sharing, is_secret, masked, masked_arguments, redact, remember

__all__ = ["MASK", "REFERENCE", "for_sharing", "is_secret", "masked", "masked_arguments", "redact", "remember"]
