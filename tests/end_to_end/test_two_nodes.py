"""Two network namespaces joined by a veth pair stand for two machines."""

import os
import shutil
import subprocess

import pytest

from tests.support.models import update_error
from tests.support.runs import PROGRAMS, finish, live_settings, merge, start, train, write_recipe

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


@pytest.mark.slow
def test_two_nodes_give_the_weights_of_one(tiny, tmp_path, nodes):
    rewards = [{"function": "tests.support.rewards:low_words"}, {"verifier": "math"}]
    settings = live_settings(
        tiny(), tmp_path, rewards=rewards, optimizer={"name": "sgd", "lr": 0.1}, train={"steps": 3}
    )
    path = write_recipe(tmp_path / "recipe.yaml", merge(settings, {"train": {"sequence_parallel": 2}}))
    (tmp_path / "hostfile").write_text("".join(f"{address} slots=1\n" for address in ADDRESSES))
    launcher = [
        str(PROGRAMS / "deepspeed"),
        f"--hostfile={tmp_path}/hostfile",
        "--no_ssh",
        f"--master_addr={ADDRESSES[0]}",
    ]
    processes = [
        start(
            ["ip", "netns", "exec", name, *launcher, f"--node_rank={rank}", "--module", "rlhf.train", path],
            env={"GLOO_SOCKET_IFNAME": "wire", "HF_HUB_OFFLINE": "1"},
        )
        for rank, name in enumerate(nodes)
    ]
    for status, output in [finish(process) for process in processes]:
        assert status == 0, output
    train(merge(settings, {"output_dir": str(tmp_path / "alone")}))
    assert update_error(tiny(), tmp_path / "alone/model", tmp_path / "run/model") < 1e-4
