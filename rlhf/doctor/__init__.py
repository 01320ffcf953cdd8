"""`rlhf doctor`: proves on this machine, with no download, that training is right."""

from rlhf.doctor.monitor import run_doctor

__all__ = ["run_doctor"]
