"""NCCL, CUDA IPC and sleep: what a CPU vLLM can check of them, and the whole of them wherever a GPU exists."""

import json
import subprocess

import psutil
import pytest
import torch
from safetensors.torch import load_file

from rlhf import plan
from rlhf.memory import vllm_budget
from rlhf.memory.vllm_budget import BOTH_MOVE, GpuMemory, Sharing
from rlhf.samplers.vllm import engine as engine_module
from rlhf.samplers.vllm import launch, transports
from rlhf.samplers.vllm.http_client import Server
from rlhf.samplers.vllm.launch import Placement
from rlhf.samplers.vllm.serve_command import find_program, serve_command, serve_environment
from rlhf.samplers.vllm.transports import NcclChannel
from rlhf.samplers.vllm.weight_update import describe
from rlhf.trainer.weights import PolicyWeights
from tests.support.device_memory import bytes_on_device
from tests.support.runs import REWARDS, live_settings, merge, train, write_rows
from tests.support.vllm_servers import PROGRAM, SMALL, PlainWeights, is_asleep, recipe_for, vllm_engine, write_model

pytestmark = pytest.mark.vllm

READ_AS_VLLM = """
import json, sys, torch
from vllm.distributed.device_communicators.pynccl_wrapper import ncclDataTypeEnum
from vllm.distributed.weight_transfer import packed_tensor
from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferUpdateInfo
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

case = torch.load(sys.argv[1])
consumer = packed_tensor.PackedIpcConsumer(0, "uuid")
for buffer, fields, tensors in case["buckets"]:
    packed_tensor.rebuild_cuda_tensor = lambda *arguments: buffer  # the one step that needs a GPU
    info = IPCWeightTransferUpdateInfo(**fields)
    received = consumer.receive(
        info.ipc_handles, info.names, info.shapes, info.dtype_names, info.chunk_capacity, info.last
    )
    torch.testing.assert_close(dict(received), tensors, rtol=0, atol=0)
consumer.close()
assert all(ncclDataTypeEnum.from_torch(dtype) == code for dtype, code in case["nccl_dtypes"].items())
parser = FlexibleArgumentParser()
make_arg_parser(parser.add_subparsers().add_parser("serve"))
parsed = [parser.parse_args(command) for command in case["commands"]]
print(json.dumps([
    [each.weight_transfer_config.backend, each.enable_sleep_mode, each.gpu_memory_utilization, each.max_model_len]
    + each.middleware
    for each in parsed
]))
"""


def test_vllm_reads_our_ipc_buckets_nccl_types_and_gpu_flags(tmp_path):
    torch.manual_seed(0)
    buckets = []
    for count in (1, 2, 7, 20):
        dtypes = [(torch.bfloat16, torch.float32)[index % 2] for index in range(count)]
        shapes = torch.randint(1, 9, (count, 2)).tolist()
        tensors = {str(index): torch.randn(shapes[index]).to(dtypes[index]).T for index in range(count)}
        fields = describe(list(tensors.items()))
        fields |= transports.ipc_update_fields(list(tensors.values()), [transports.IpcHandle("uuid", (0,) * 15)])
        buckets.append((transports.pack_for_ipc(list(tensors.values()), torch.device("cpu")), fields, tensors))
    recipe = recipe_for("model", tmp_path, lora={"rank": 20}, vllm={"program": PROGRAM, "tensor_parallel": 2})
    places = ([False], [True, 0.7], [True, 0.3, False])  # whether shared, the share, and whether it sleeps
    commands = [serve_command(recipe, "bfloat16", True, *shared)[1:] for shared in places]
    (tmp_path / "own.yaml").write_text("max_model_len: 300\ngpu-memory-utilization: 0.3\n")
    flags = ["--max_model_len", "500", "--gpu-memory-utilization=0.5", "--middleware=own.Own"]
    for args in (flags, ["--config", str(tmp_path / "own.yaml")]):
        recipe = recipe_for("model", tmp_path, weight_sync="folder", vllm={"program": PROGRAM, "args": args})
        commands.append(serve_command(recipe, "bfloat16", on_gpu=True, shared=False)[1:])
    torch.save({"buckets": buckets, "nccl_dtypes": NcclChannel._DTYPES, "commands": commands}, tmp_path / "case.pt")

    program = find_program(PROGRAM)
    result = subprocess.run(
        [program.with_name("python"), "-c", READ_AS_VLLM, tmp_path / "case.pt"],
        env=serve_environment(str(program), [], shared=False) | {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"},
        capture_output=True,
        text=True,
        cwd=tmp_path,
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == [
        ["nccl", False, 0.9, -1, "rlhf_guard.Guard"],
        ["ipc", True, 0.7, -1, "rlhf_guard.Guard"],
        ["ipc", False, 0.3, -1, "rlhf_guard.Guard"],
        ["nccl", False, 0.5, 500, "rlhf_guard.Guard", "own.Own"],
        ["nccl", False, 0.3, 300, "rlhf_guard.Guard"],
    ]


def test_servers_sleep_whenever_the_trainer_holds_its_memory(tmp_path, monkeypatch):
    """The order of the calls on shared GPUs. A CPU server keeps track of sleep, though it frees nothing."""
    monkeypatch.setattr(launch, "place", lambda recipe, trainer: Placement([[]], shared=True))
    model = write_model(tmp_path / "model", "qwen2", tie_word_embeddings=False)
    recipe = recipe_for(model, tmp_path, lora={"rank": 4}, vllm={"program": PROGRAM, "args": SMALL})

    def asleep():
        return is_asleep(urls[0], "key")

    class Watched(list):
        def append(self, call):
            assert self == [] or asleep()  # the first offload comes before the server starts
            super().append(call)

    post, levels, urls = Server.post, [], []

    async def noting_levels(server, route, **body):
        if route.startswith("/sleep?level="):
            levels.append(int(route[-1]))
            urls.append(server.url)
        await post(server, route, **body)

    monkeypatch.setattr(Server, "post", noting_levels)
    monkeypatch.setenv("VLLM_API_KEY", "key")
    weights = PlainWeights(recipe)
    weights.calls = Watched()
    children = psutil.Process().children(recursive=True)
    with vllm_engine(recipe, weights) as engine:
        for version in range(3):
            engine.load(version)
            assert not asleep()
            assert weights.worst_gap(engine) < 1e-3
            if version == 0:  # `load` must also cope without it
                engine.release()
            weights.update()
    first = ["offload optimizer", "save adapter", "stream base", "offload"]
    step = ["reload", "offload optimizer", "save adapter", "offload"]
    assert weights.calls == ["offload", "reload", *first, "reload", "predict", *step[1:], *step, *step]
    assert levels == [2, 1, 1, 1]  # the base is sent once, so no sleep after the first may forget it
    assert psutil.Process().children(recursive=True) == children


@pytest.fixture
def routes(monkeypatch):
    """The routes by which servers are paused, put to sleep and woken, in the order of their use."""
    post, used = Server.post, []

    async def noting(server, route, **body):
        if route.startswith(("/pause", "/resume", "/sleep", "/wake_up")):
            used.append(route.partition("?")[0])
        await post(server, route, **body)

    monkeypatch.setattr(Server, "post", noting)
    return used


@pytest.mark.parametrize(
    ("sleeps", "each_step"), [(False, ["/pause", "/resume"]), (True, ["/wake_up", "/wake_up", "/sleep"])]
)
def test_a_trainer_that_fits_stays_and_no_prompt_is_cached_from_old_weights(
    tmp_path, monkeypatch, routes, sleeps, each_step
):
    monkeypatch.setattr(launch, "place", lambda recipe, trainer: Placement([[]], shared=True))
    recipe = recipe_for(write_model(tmp_path / "model"), tmp_path, vllm={"program": PROGRAM, "args": SMALL})
    weights = PlainWeights(recipe)
    with vllm_engine(recipe, weights, sharing=Sharing(sleeps, trainer_offloads=False, server_bytes=2**30)) as engine:
        for version in range(3):
            routes.clear()
            engine.load(version)
            assert weights.worst_gap(engine) < 1e-3
            engine.release()
            assert version == 0 or routes == each_step
            weights.update()
    assert not {"offload", "offload optimizer", "reload"} & set(weights.calls)


@pytest.mark.slow
def test_a_run_moves_nothing_on_a_large_gpu_and_both_sides_once_others_fill_it(
    model, tmp_path, monkeypatch, capsys, routes
):
    monkeypatch.setattr(launch, "place", lambda recipe, trainer: Placement([[]], shared=True))
    monkeypatch.setattr(plan, "gpu_memory", lambda device: 80 * 2**30)
    offload, offloads = PolicyWeights.offload, []
    monkeypatch.setattr(PolicyWeights, "offload", lambda *call: offloads.append(offload(*call)))
    rollout = {"engine": "vllm", "vllm": {"program": PROGRAM, "args": SMALL}, "max_new_tokens": 12}
    settings = live_settings(model, tmp_path, rollout=rollout, rewards=[{"function": f"{REWARDS}:low_tokens"}])
    held_out = write_rows(tmp_path / "held_out.jsonl", [{"prompt": "w30 w31", "answer": "0"}])
    settings = merge(settings, {"data": {"eval": {"test": held_out}}, "eval": {"every": 1}})  # two syncs a step
    for steps, free_gib, moves in ((2, 79, False), (3, 6, True)):  # the second resumes the first
        monkeypatch.setattr(vllm_budget, "measure", lambda device, gib=free_gib: GpuMemory(gib * 2**30, 80 * 2**30))
        sections = {"model": {"dtype": "bfloat16"}, "train": {"steps": steps}, "optimizer": {"lr": 0.01}}
        metrics = train(merge(settings, sections))
        trained = [row for row in metrics if "grad_norm" in row]
        assert [row["grad_norm"] > 0 and row["token_mult_prob_error"] < 1.03 for row in trained] == [True] * steps
        assert (bool(offloads), "/sleep" in routes, "neither moves" not in capsys.readouterr().out) == (moves,) * 3


@pytest.mark.parametrize("zero_stage", [0, 3])
def test_servers_wake_beside_the_compute_weights_alone_or_take_folders_if_both_do_not_fit(
    model, tmp_path, monkeypatch, zero_stage
):
    """A real trainer shares a pretended GPU, which another process fills after the first step."""
    monkeypatch.setattr(launch, "place", lambda recipe, trainer: Placement([[]], shared=True))
    trainers, held = [], []
    create, post = PolicyWeights.__init__, Server.post

    def noting_the_trainer(weights, policy, *others):
        trainers.append(policy)
        create(weights, policy, *others)

    async def noting_memory(server, route, **body):
        if route == "/wake_up?tags=weights":
            held.append(bytes_on_device(trainers[0]))
        await post(server, route, **body)

    monkeypatch.setattr(PolicyWeights, "__init__", noting_the_trainer)
    monkeypatch.setattr(Server, "post", noting_memory)
    monkeypatch.setattr(vllm_budget, "measure", lambda device: GpuMemory(2**32 if len(held) < 3 else 2**16, 2**33))
    rollout = {"engine": "vllm", "vllm": {"program": PROGRAM, "args": SMALL}, "max_new_tokens": 12}
    sections = {"model": {"dtype": "bfloat16"}, "optimizer": {"lr": 0.01}}
    sections["train"] = {"steps": 4, "zero_stage": zero_stage}
    settings = live_settings(model, tmp_path, rollout=rollout, rewards=[{"function": f"{REWARDS}:low_tokens"}])
    metrics = train(merge(settings, sections))
    assert all(row["grad_norm"] > 0 and row["token_mult_prob_error"] < 1.03 for row in metrics)
    compute_weights = sum(2 * tensor.numel() for tensor in load_file(model / "model.safetensors").values())
    assert held == pytest.approx([compute_weights] * 3 + [0] * 2, abs=1024)  # the probe costs one update more


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("gpus", "settings"),
    [
        ([0], {}),  # CUDA IPC
        ([0], {"weight_sync": "folder"}),
        ([0], {"lora": {"rank": 8}}),
        ([0], {"sharing": Sharing(vllm_sleeps=True, trainer_offloads=False, server_bytes=2**32)}),
        ([0], {"sharing": Sharing(vllm_sleeps=False, trainer_offloads=False, server_bytes=2**32)}),
        ([0], {"sharing": Sharing(vllm_sleeps=False, trainer_offloads=False, server_bytes=2**32), "lora": {"rank": 8}}),
        ([1], {}),  # NCCL
        ([1], {"lora": {"rank": 8}}),
        ([1, 2], {}),  # NCCL to two tensor-parallel workers
    ],
)
def test_logprobs_match_on_gpus(tmp_path, monkeypatch, gpus, settings):
    if torch.cuda.device_count() <= max(gpus):
        pytest.skip(f"needs {max(gpus) + 1} CUDA devices")
    if (find_program(PROGRAM).parents[1] / "needs.txt").exists():
        pytest.skip("RLHF_VLLM names the CPU build of scripts/build-cpu-vllm.sh")
    monkeypatch.setattr(engine_module, "BUCKET_BYTES", 20_000)
    model = write_model(tmp_path / "model", num_key_value_heads=2, head_dim=64)
    servers = {"program": PROGRAM, "gpus": gpus, "tensor_parallel": len(gpus), "args": [*SMALL, "--enforce-eager"]}
    settings = dict(settings)
    sharing = settings.pop("sharing", BOTH_MOVE)
    recipe = recipe_for(model, tmp_path, dtype="bfloat16", vllm=servers, **settings)
    weights = PlainWeights(recipe, "cuda:0")
    with vllm_engine(recipe, weights, "a:cuda:0", sharing) as engine:
        for version in range(3):
            engine.load(version)
            assert weights.worst_gap(engine) < 0.15
            weights.update()
            assert weights.worst_gap(engine) > 0.3
            engine.release()
