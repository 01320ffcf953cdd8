"""`rlhf doctor`: checks on this machine, with no download, that training is numerically correct."""

from rlhf.doctor.monitor import run_doctor

__all__ = ["run_doctor"]
