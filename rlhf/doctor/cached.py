"""Whether a model is on this machine already."""

from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from rlhf.doctor.findings import Finding, Status


def not_downloaded(name: str) -> Finding | None:
    """A name that can be no hub model's is left for the trainer to refuse."""
    try:
        if Path(name).exists() or isinstance(try_to_load_from_cache(name, "config.json"), str):
            return None
    except HFValidationError:
        return None
    return Finding(
        Status.WARNING,
        f"{name} is not a folder or in the Hugging Face cache, and the doctor downloads nothing",
        f"Run `hf download {name}`, and then the doctor again.",
    )
