"""Two network namespaces joined by a veth pair, which stand for two machines."""

import os
import shutil
import subprocess

import pytest

ADDRESSES = ("10.213.0.1", "10.213.0.2")  # they exist only inside the namespaces


@pytest.fixture
def nodes():
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("needs root and iproute2")
    names = [f"rlhf{os.getpid()}-{index}" for index in range(2)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
    for name, address in zip(names, ADDRESSES, strict=True):
        commands += [
            f"-n {name} {words}" for words in (f"addr add {address}/24 dev wire", "link set wire up", "link set lo up")
        ]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)
