"""The libraries' versions. They are read without importing any, so that they show even if an import fails."""

import platform
import re
from importlib import metadata

from rlhf.doctor.findings import Finding, Status, Visit

# From the oldest release that is supported to the first that is not, as in requirements/trainer.txt.
SUPPORTED = {"torch": ("2.11", "2.15"), "transformers": ("5.17", "5.28"), "deepspeed": ("0.20.3", "0.21")}
_ALSO_SHOWN = ("triton", "peft", "vllm")


def installed() -> dict[str, str]:
    versions = {"Python": platform.python_version()}
    for name in (*SUPPORTED, *_ALSO_SHOWN):
        if found := next(iter(metadata.distributions(name=name)), None):
            versions[name] = found.version
    return versions


def check_versions(visit: Visit) -> Finding:
    versions = installed()
    listing = ", ".join(f"{name} {version}" for name, version in versions.items())
    findings = [Finding(Status.OK, listing)]
    for name, (oldest, beyond) in SUPPORTED.items():
        way_out = f'Run `pip install "{name}>={oldest},<{beyond}"`.'
        if name not in versions:
            findings.append(Finding(Status.FAILED, f"{name} is not installed ({listing})", way_out))
        elif _release(versions[name]) < _release(oldest):
            findings.append(Finding(Status.FAILED, f"{name} is too old ({listing})", way_out))
        elif _release(versions[name]) >= _release(beyond):
            findings.append(Finding(Status.WARNING, f"{name} is newer than any that was tested ({listing})", way_out))
    return max(findings, key=lambda finding: finding.status)


def _release(version: str) -> list[int]:
    """A vendor's build, such as 2.11.0a0+eb65b36, counts as its release."""
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
