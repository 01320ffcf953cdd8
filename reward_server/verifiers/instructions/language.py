"""Which language a text is in, with the same answer every time."""

from functools import cache
from pathlib import Path
from typing import Annotated

from langdetect import DetectorFactory, LangDetectException
from langdetect.detector_factory import PROFILES_DIRECTORY
from pydantic import AfterValidator


@cache
def detectors() -> DetectorFactory:
    factory = DetectorFactory()
    # In a fixed order, which the directory's own is not.
    factory.load_json_profile([file.read_text("utf-8") for file in sorted(Path(PROFILES_DIRECTORY).iterdir())])
    factory.set_seed(0)
    return factory


def _family(code: str) -> str:
    return code.partition("-")[0]


def _detectable(code: str) -> str:
    if _family(code) not in map(_family, detectors().get_lang_list()):
        raise ValueError(f"the language {code!r} cannot be detected")
    return code


LanguageCode = Annotated[str, AfterValidator(_detectable)]


def is_written_in(text: str, code: str) -> bool:
    """Of words in capitals the detector reads only the initials, so such a text gets a second reading."""
    return _language(text) == _family(code) or (text.isupper() and _language(text.lower()) == _family(code))


def _language(text: str) -> str | None:
    detector = detectors().create()
    detector.append(text)
    try:
        return _family(detector.detect())
    except LangDetectException:  # no letters
        return None
