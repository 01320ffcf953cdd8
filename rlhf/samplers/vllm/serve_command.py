"""The `vllm serve` command line and environment for a recipe, and `rlhf vllm`, which runs or prints them."""

import json
import os
import shlex
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import torch

from rlhf.config import load_recipe, with_values
from rlhf.config.files import read_yaml
from rlhf.config.recipe import Recipe, split_credentials
from rlhf.memory.vllm_budget import OWN_GPU_UTILIZATION, SLEEP_MODE
from rlhf.models.backbones import is_multimodal
from rlhf.models.hub import is_checkpoint
from rlhf.models.precision import compute_dtype
from rlhf.models.pretrained import Pretrained, open_pretrained
from rlhf.runtime.accelerator import ON_GPU
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.network import LOOPBACK

PLUGIN = Path(__file__).parent / "plugin"
LONGEST_SOCKET_FOLDER = 70  # a Unix socket's path has at most 107 bytes, and vLLM adds a slash and a UUID
ADAPTER_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # what --max-lora-rank accepts
# vLLM would take these for its own ranks. The allocator's settings are the trainer's too.
LAUNCHER_PREFIXES = ("MASTER_", "LOCAL_", "CROSS_", "GROUP_", "ROLE_", "TORCHELASTIC_")
LAUNCHER_NAMES = ("RANK", "WORLD_SIZE", "NODE_RANK", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def _which(program: str) -> str | None:
    # pip's folder for programs is not always Python's own, as with a system Python or `pip install --user`.
    scripts = [sysconfig.get_path("scripts"), *os.get_exec_path(), sysconfig.get_path("scripts", "posix_user")]
    search = os.pathsep.join([str(Path(sys.executable).parent), *scripts])
    return shutil.which(Path(program).expanduser() if program.startswith("~") else program, path=search)


def is_installed(program: str) -> bool:
    """True if `program` is the path of an executable, or the name of one in this Python environment or on PATH."""
    return _which(program) is not None


def find_program(name: str) -> Path:
    """Return the absolute path of the `vllm` program. Raise InputError if there is none."""
    found = _which(name)
    if found is None:
        raise InputError(
            f"rollout.vllm.program={name} is not a program. Install vLLM (the `vllm` extra), name the `vllm` of "
            "another environment, or give running servers in rollout.urls."
        )
    return Path(found).absolute()


def recipe_for_servers(recipe: Recipe, policy: Pretrained) -> Recipe:
    """Return a copy of the recipe to start vLLM from, whose `model.name` is where the policy's weights are.

    `model.lora` is removed if vLLM cannot serve this adapter, so that servers get merged weights.
    """
    values: dict[str, object] = {"model.name": policy.weights}
    trains_tokens = recipe.model.lora and recipe.model.lora.train_tokens  # vLLM's LoRA has no such rows
    if policy.has_adapter or trains_tokens or not policy.family.vllm_adapters:
        values["model.lora"] = None
    if is_multimodal(policy.config):  # the vision tower is never sent, and a sleeping server forgets it
        values["rollout.vllm.args"] = ["--language-model-only", *recipe.rollout.vllm.args]
    return with_values(recipe, values)


def serve_command(
    recipe: Recipe,
    dtype: str,
    on_gpu: bool,
    shared: bool,
    utilization: float = OWN_GPU_UTILIZATION,
    sleeps: bool = True,
) -> list[str]:
    """Return the `vllm serve` command, without its address or any secret.

    `shared` means on the trainer's GPUs, and `sleeps` that the server frees them while the trainer works.
    """
    config, lora = recipe.rollout.vllm, recipe.model.lora
    command = [str(find_program(config.program)), "serve", recipe.model.name, f"--dtype={dtype}"]
    command += [f"--tensor-parallel-size={config.tensor_parallel}", "--logprobs-mode=processed_logprobs"]
    command += ["--generation-config=vllm", "--skip-tokenizer-init", "--disable-uvicorn-access-log"]
    command += ["--middleware=rlhf_guard.Guard"]
    sizes: dict[str, float] = {"max-model-len": -1}  # the model's context, or as much of it as the cache holds
    # Even for folders: without a backend vLLM reloads layer by layer, which never reaches gpt-oss's experts.
    gpu_backend = "ipc" if shared else "nccl"
    backend = gpu_backend if on_gpu else "gloo"
    command += [f"--weight-transfer-config={json.dumps({'backend': backend})}"]
    if not on_gpu:
        command += ["--worker-extension-cls=rlhf_gloo.Extension", "--enforce-eager"]
        sizes["kv-cache-memory-bytes"] = 2**30
    else:  # left to itself, vLLM takes all the memory, and NCCL and the buckets of weights find none
        sizes["gpu-memory-utilization"] = utilization
        if shared and sleeps:
            command += [SLEEP_MODE]
    given = keys_of_config_file(config.args)
    command += [f"--{name}={value}" for name, value in sizes.items() if name not in given]
    # The GPU kernels for adapters exist in 16 bits only. Without these flags a server gets merged weights.
    if lora and lora.rank <= ADAPTER_RANKS[-1] and not (on_gpu and dtype == "float32"):
        command += ["--enable-lora", f"--max-lora-rank={min(rank for rank in ADAPTER_RANKS if rank >= lora.rank)}"]
    return command + split_credentials(config.args)[1]


def keys_of_config_file(args: list[str]) -> set[str]:
    """Return the names, without `--`, of the flags that a `--config FILE` in `args` sets. Without one it is empty.

    Raise InputError if the file cannot be read.
    """
    if "--config" not in args[:-1]:
        return set()
    path = args[args.index("--config") + 1]
    try:
        return {key.replace("_", "-").replace("device-memory", "gpu-memory") for key in read_yaml(Path(path)) or {}}
    except (InputError, TypeError, AttributeError) as error:
        raise InputError(f"rollout.vllm.args: --config {path} cannot be read as vLLM's settings: {error}") from None


def serve_environment(program: str, gpus: list[str], shared: bool, dtype: str = "auto") -> dict[str, str]:
    """Return a server's whole environment: this process's, without a launcher's variables and with vLLM's."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in LAUNCHER_NAMES and not name.startswith(LAUNCHER_PREFIXES)
    }
    environment.setdefault("PATH", os.defpath)
    for name, folder in _search_folders(program).items():
        environment[name] = os.pathsep.join(filter(None, [str(folder), environment.get(name)]))
    return environment | _server_variables(gpus, shared, dtype)


def _search_folders(program: str) -> dict[str, Path]:
    """Return the folder to put at the front of each of a server's search paths."""
    return {"PATH": Path(program).parent, "PYTHONPATH": PLUGIN}  # vLLM runs the `ninja` beside it


def _server_variables(gpus: list[str], shared: bool, dtype: str) -> dict[str, str]:
    """Return the variables that configure a server on `gpus`, or on the CPU if there are none."""
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": LOOPBACK, "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    if len(os.fsencode(tempfile.gettempdir())) > LONGEST_SOCKET_FOLDER:
        defaults["VLLM_RPC_BASE_PATH"] = "/tmp"
    if dtype == "float32":  # Triton would round attention's products to TF32, which has 10 bits of mantissa
        defaults["TRITON_F32_DEFAULT"] = "ieee"
    variables = {name: os.environ.get(name, value) for name, value in defaults.items()}
    variables |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    variables["VLLM_USE_RUST_FRONTEND"] = "0"  # it runs no Python middleware, and so no guard
    variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    if not gpus:
        variables["VLLM_TARGET_DEVICE"] = "cpu"
    elif shared:
        variables["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # IPC handles are pickled
    return variables


class StandaloneServer:
    """The command of `rlhf vllm`, for one server on this machine to name in `rollout.urls`. Only `run` starts it."""

    def __init__(self, source: str, overrides: Sequence[str], host: str, port: int) -> None:
        """`source` and `overrides` are what `load_recipe` takes. Raises InputError if no server can start for them."""
        if port > 65535:
            raise InputError("--port is at most 65535.")
        recipe = _load_for_serving(source, overrides)
        self._gpus = _standalone_gpus(recipe)
        self._dtype = dtype_name(recipe, torch.device("cuda" if self._gpus else "cpu"))
        self._credentials = split_credentials(recipe.rollout.vllm.args)[0]
        recipe = recipe_for_servers(recipe, _open_servable(recipe))
        command = serve_command(recipe, self._dtype, on_gpu=bool(self._gpus), shared=False)
        self._command = [*command, f"--host={host}", f"--port={port}"]

    def as_shell(self) -> str:
        """Return the variables and the command line as one command for a POSIX shell. Secrets are only named."""
        variables = _server_variables(self._gpus, False, self._dtype)
        lines = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
        for name, folder in _search_folders(self._command[0]).items():
            lines.append(f'{name}={shlex.quote(str(folder))}"${{{name}:+:${name}}}"')
        lines += [shlex.join(self._command[:3]), *(f"  {shlex.quote(word)}" for word in self._command[3:])]
        secrets = " and ".join(dict.fromkeys(["VLLM_API_KEY", *self._credentials]))
        return f"# Export {secrets} first. The trainer needs the same VLLM_API_KEY.\n" + " \\\n".join(lines)

    def run(self) -> NoReturn:
        """Replace this process by the server, which then gets its signals and gives its exit status."""
        environment = serve_environment(self._command[0], self._gpus, False, self._dtype) | self._credentials
        if not environment.get("VLLM_API_KEY"):
            raise InputError(
                "VLLM_API_KEY is not set, and the server's routes for weights can run code. Export a random key in "
                "it, here and for the trainer."
            )
        try:
            os.execve(self._command[0], self._command, environment)
        except OSError as error:
            raise RunError(f"{self._command[0]} cannot be run: {error.strerror}.") from None


def dtype_name(recipe: Recipe, device: torch.device) -> str:
    """Return the dtype in which the recipe computes on `device`, as vLLM spells it."""
    return str(compute_dtype(recipe, device)).removeprefix("torch.")


def _load_for_serving(source: str, overrides: Sequence[str]) -> Recipe:
    """Load a recipe without its `rollout.urls`, which may name this server and would rule out `rollout.vllm` keys."""
    try:
        is_for_rl = isinstance(load_recipe(source, overrides), Recipe)
    except InputError:  # it may be that very refusal. Any other is raised again below.
        is_for_rl = True
    if not is_for_rl:
        raise InputError("`rlhf vllm` needs a recipe for RL. SFT, DPO and reward models sample nothing.")
    recipe: Recipe = load_recipe(source, [*overrides, "rollout.engine=vllm", "rollout.urls=[]"])
    return recipe


def _standalone_gpus(recipe: Recipe) -> list[str]:
    """Return the GPUs for `rlhf vllm`: `rollout.vllm.gpus`, or else all that are visible. A CPU machine has none."""
    config = recipe.rollout.vllm
    if (count := config.servers or len(config.gpus or ()) // config.tensor_parallel) > 1:
        raise InputError(
            f"rollout.vllm describes {count} servers, and `rlhf vllm` starts one. Run it once for each, with "
            "rollout.vllm.servers=1 and that server's own rollout.vllm.gpus and --port."
        )
    if config.gpus:
        return [str(gpu) for gpu in config.gpus]
    if not ON_GPU:
        return []
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [gpu.strip() for gpu in visible.split(",")]
    return [str(index) for index in range(torch.cuda.device_count())]


def _open_servable(recipe: Recipe) -> Pretrained:
    """Open `model.name`. Raise InputError if vLLM could load it only from a copy that a run makes for itself."""
    name = recipe.model.name
    if not is_checkpoint(name):
        policy = open_pretrained(name, "model.name", recipe.model.unlisted)
        if policy.weights == policy.base_name:
            return policy
    raise InputError(
        f"model.name={name} is a checkpoint, or has an adapter beside its weights, so vLLM cannot start from it. Give "
        f"this command its base as model.name, or the result of `rlhf export {name} FOLDER`."
    )
