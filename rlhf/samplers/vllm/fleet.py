"""The vLLM servers that a run starts on one machine: their commands and their processes."""

import json
import os
import re
import shutil
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import httpx

from rlhf.config.files import read_yaml
from rlhf.config.recipe import Recipe, split_credentials
from rlhf.memory.vllm_budget import OWN_GPU_UTILIZATION
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.network import LOOPBACK
from rlhf.runtime.processes import ChildProcess

PLUGIN = Path(__file__).parent / "plugin"
LONGEST_SOCKET_FOLDER = 70  # a Unix socket's path has at most 107 bytes, and vLLM adds a slash and a UUID
ADAPTER_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # what --max-lora-rank accepts
# vLLM would take these for its own ranks. The allocator's settings are the trainer's too.
LAUNCHER_PREFIXES = ("MASTER_", "LOCAL_", "CROSS_", "GROUP_", "ROLE_", "TORCHELASTIC_")
LAUNCHER_NAMES = ("RANK", "WORLD_SIZE", "NODE_RANK", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_RAISED = re.compile(r"(?:^|[])] )([\w.]+Error: .*)")  # the last line of a traceback, after any log prefix


def _which(program: str) -> str | None:
    # pip's folder for programs is not always Python's own, as with a system Python or `pip install --user`.
    scripts = [sysconfig.get_path("scripts"), *os.get_exec_path(), sysconfig.get_path("scripts", "posix_user")]
    search = os.pathsep.join([str(Path(sys.executable).parent), *scripts])
    return shutil.which(Path(program).expanduser() if program.startswith("~") else program, path=search)


def is_installed(program: str) -> bool:
    """True if `program` is the path of an executable, or the name of one in this Python environment or on PATH."""
    return _which(program) is not None


def find_program(name: str) -> Path:
    found = _which(name)
    if found is None:
        raise InputError(
            f"rollout.vllm.program={name} is not a program. Install vLLM (the `vllm` extra), name the `vllm` of "
            "another environment, or give running servers in rollout.urls."
        )
    return Path(found).absolute()


def serve_command(
    recipe: Recipe, dtype: str, on_gpu: bool, shared: bool, utilization: float = OWN_GPU_UTILIZATION
) -> list[str]:
    config, lora = recipe.rollout.vllm, recipe.model.lora
    command = [str(find_program(config.program)), "serve", recipe.model.name, f"--dtype={dtype}"]
    command += [f"--tensor-parallel-size={config.tensor_parallel}", "--logprobs-mode=processed_logprobs"]
    command += ["--generation-config=vllm", "--skip-tokenizer-init", "--disable-uvicorn-access-log"]
    command += ["--middleware=rlhf_guard.Guard"]
    sizes: dict[str, float] = {"max-model-len": -1}  # the model's context, or as much of it as the cache holds
    # Even for folders: without a backend vLLM reloads layer by layer, which never reaches gpt-oss's experts.
    backend = "gloo" if not on_gpu else "ipc" if shared else "nccl"
    command += [f"--weight-transfer-config={json.dumps({'backend': backend})}"]
    if not on_gpu:
        command += ["--worker-extension-cls=rlhf_gloo.Extension", "--enforce-eager"]
        sizes["kv-cache-memory-bytes"] = 2**30
    else:  # left to itself, vLLM takes all the memory, and NCCL and the buckets of weights find none
        command += ["--enable-sleep-mode"] * shared
        sizes["gpu-memory-utilization"] = utilization
    given = keys_of_config_file(config.args)
    command += [f"--{name}={value}" for name, value in sizes.items() if name not in given]
    # The GPU kernels for adapters exist in 16 bits only. Without these flags a server gets merged weights.
    if lora and lora.rank <= ADAPTER_RANKS[-1] and not (on_gpu and dtype == "float32"):
        command += ["--enable-lora", f"--max-lora-rank={min(rank for rank in ADAPTER_RANKS if rank >= lora.rank)}"]
    return command + split_credentials(config.args)[1]


def keys_of_config_file(args: list[str]) -> set[str]:
    """Of two flags vLLM takes the later, but it ranks any flag above its --config file."""
    if "--config" not in args[:-1]:
        return set()
    path = args[args.index("--config") + 1]
    try:
        return {key.replace("_", "-").replace("device-memory", "gpu-memory") for key in read_yaml(Path(path)) or {}}
    except (InputError, TypeError, AttributeError) as error:
        raise InputError(f"rollout.vllm.args: --config {path} cannot be read as vLLM's settings: {error}") from None


def serve_environment(program: str, gpus: list[str], shared: bool, dtype: str = "auto") -> dict[str, str]:
    environment = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": LOOPBACK, "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    for name, value in os.environ.items():
        if name not in LAUNCHER_NAMES and not name.startswith(LAUNCHER_PREFIXES):
            environment[name] = value
    environment |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    environment["PATH"] = os.pathsep.join([str(Path(program).parent), *os.get_exec_path()])  # vLLM runs its `ninja`
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(PLUGIN), os.environ.get("PYTHONPATH")]))
    environment["VLLM_USE_RUST_FRONTEND"] = "0"  # it runs no Python middleware, and so no guard
    if len(os.fsencode(tempfile.gettempdir())) > LONGEST_SOCKET_FOLDER:
        environment.setdefault("VLLM_RPC_BASE_PATH", "/tmp")
    if dtype == "float32":  # Triton would round attention's products to TF32, which has 10 bits of mantissa
        environment.setdefault("TRITON_F32_DEFAULT", "ieee")
    if not gpus:
        environment["VLLM_TARGET_DEVICE"] = "cpu"
    elif shared:
        environment["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # IPC handles are pickled
    return environment


class ServerProcess:
    """A server, with all the processes that it starts."""

    def __init__(
        self, command: list[str], environment: dict[str, str], log: Path, port: int, host: str = LOOPBACK
    ) -> None:
        self.url, self.log = str(httpx.URL(scheme="http", host=host, port=port)), log
        self._was_up = False
        with log.open("wb") as output:
            try:
                command = [*command, f"--host={host}", f"--port={port}"]
                self._child = ChildProcess(command, env=environment, stdout=output, stderr=output)
            except OSError as error:
                raise RunError(f"{command[0]} cannot be run: {error.strerror}.") from None
        self.process = self._child.process

    def is_up(self) -> bool:
        if self.process.poll() is not None:
            raise self.failure(f"exited with status {self.process.returncode} as it started")
        self._was_up = self._was_up or self._status("/health", 1) == httpx.codes.OK
        return self._was_up

    def asks_for_a_key(self) -> bool:
        return self._status("/weight_info", 60) == httpx.codes.UNAUTHORIZED

    def _status(self, route: str, timeout: float) -> int | None:
        try:
            return httpx.get(self.url + route, timeout=timeout, trust_env=False, verify=False).status_code
        except httpx.TransportError:
            return None

    def failure(self, what: str) -> RunError:
        # The cause is often raised in a worker, far above the tracebacks of the processes that waited for it.
        lines = self.log.read_text(encoding="utf-8", errors="replace").splitlines()
        raised = (match[1] for line in lines[:-10] if (match := _RAISED.search(line)))
        causes = list(dict.fromkeys(raised))[-6:]  # each process first logs the same harmless failed imports
        return RunError("\n  ".join([f"A vLLM server {what}. From {self.log}:", *causes, *lines[-10:]]))

    def stop(self) -> None:
        self._child.stop(grace_seconds=10)  # lets it remove its sockets and shared memory


def still_starting(servers: list[ServerProcess], began: float, timeout: float) -> bool:
    late = [server for server in servers if not server.is_up()]
    if late and time.monotonic() > began + timeout:
        raise late[0].failure(f"did not start within rollout.vllm.start_timeout={timeout:g} seconds")
    return bool(late)
