"""The `rlhf` command. Each subcommand imports what it needs, so `--help` and `check` start at once."""

import argparse
import gc
import io
import json
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from reward_server.secrets import masked_arguments, redact, rewrite_arguments
from rlhf.api import import_heavy
from rlhf.config import dump_recipe, load_recipe
from rlhf.config.recipe import AnyRecipe, OfflineRecipe, Recipe
from rlhf.config.registry import load_plugin
from rlhf.config.rewards import by_name
from rlhf.runtime.errors import InputError, report_failure
from rlhf.runtime.launcher import Nodes, follow_launcher, holding_signals, is_supervised, launch, supervisor_arguments
from rlhf.runtime.network import GLOO_INTERFACE, LOOPBACK, NCCL_INTERFACE, on_loopback
from rlhf.runtime.text import printable

_EXIT_SECONDS = 10
_MAX_GPU_GIB = 2000


def main(arguments: Sequence[str] | None = None) -> int:
    """Run an `rlhf` command, and return its exit status.

    Without `arguments` it reads `sys.argv`, and assumes that the process exits when it returns.
    """
    if arguments is None:
        rewrite_arguments(masked_arguments)
    words = (supervisor_arguments() or sys.argv[1:]) if arguments is None else arguments
    options = _parse([word for word in words if not word.startswith("--local_rank=")])  # the launcher adds that
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the terminal cannot encode
    try:
        follow_launcher()
        if options.command in _MULTI_RANK_COMMANDS and options.gpus and not is_supervised():
            return _launch(options, words)
        return options.command(options) or 0
    except (Exception, KeyboardInterrupt) as error:
        status = report_failure(error)
    if arguments is None:
        # Python would wait for ever for a thread that hangs in a user's function.
        deadline = threading.Timer(_EXIT_SECONDS, os._exit, [status])
        deadline.daemon = True
        deadline.start()
    return status


def _load_recipe(options: argparse.Namespace) -> AnyRecipe:
    """Load the command's recipe with its overrides. Raise InputError if it names no data and replays no rollouts."""
    recipe = load_recipe(options.recipe, options.overrides)
    is_replay = not isinstance(recipe, OfflineRecipe) and recipe.rollout.engine == "replay"
    if not (recipe.data.train or recipe.data.eval or is_replay):
        raise InputError("data.train is missing. Name a file of rows.")
    return recipe


def _launch(options: argparse.Namespace, words: Sequence[str]) -> int:
    """Start this command's ranks, and return their exit status. It checks the recipe first, to report errors once."""
    ranks = options.gpus * options.nodes
    with holding_signals():  # a recipe's plugin may start threads, as importing torch does
        width = _load_recipe(options).train.sequence_parallel if options.recipe else 1
    if ranks % width:
        raise InputError(
            f"train.sequence_parallel={width} does not divide the number of ranks, {ranks}. Change --gpus."
        )
    nodes = Nodes(options.nodes, options.node_rank, options.master_addr or LOOPBACK, options.master_port)
    return launch(words, options.gpus, nodes)


def _train(options: argparse.Namespace) -> None:
    recipe = _load_recipe(options)
    with _on_loopback(recipe):
        _import_heavy("rlhf.jobs").run_training(recipe)


def _eval(options: argparse.Namespace) -> None:
    recipe = _load_recipe(options)
    with _on_loopback(recipe):
        _import_heavy("rlhf.jobs").run_evaluation(recipe)


def _doctor(options: argparse.Namespace) -> int:
    recipe = _load_recipe(options) if options.recipe else None
    with _on_loopback(recipe):
        return _import_heavy("rlhf.doctor").run_doctor(recipe)


_MULTI_RANK_COMMANDS = (_train, _eval, _doctor)


def _on_loopback(recipe: AnyRecipe | None) -> AbstractContextManager[None]:
    """Return a context in which one machine's collectives listen on loopback only.

    With `rollout.urls` NCCL is left alone: it has one interface per process, and remote servers need it for weights.
    """
    if isinstance(recipe, Recipe) and recipe.rollout.urls:
        return on_loopback(GLOO_INTERFACE)
    return on_loopback(GLOO_INTERFACE, NCCL_INTERFACE)


def _import_heavy(name: str) -> ModuleType:
    """Import a module that imports PyTorch, and exempt the libraries' objects from garbage collection for good."""
    module = import_heavy(name)
    gc.freeze()
    return module


def _check(options: argparse.Namespace) -> int:
    recipe = _load_recipe(options)
    if isinstance(recipe, Recipe):
        recipe.eval.require_known_metric(by_name(recipe.rewards), recipe.has_rewards)
    output = _preview(recipe, options.show) if options.show else dump_recipe(recipe)
    fits = True
    if options.memory:
        from rlhf.memory.report import describe_memory

        lines, fits = describe_memory(recipe, options.gpus, options.nodes, options.gpu_memory)
        output += "".join(f"# {line}\n" for line in lines)  # the output stays a recipe
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # as a recipe is read, whatever the locale
    print(output, end="")
    return 0 if fits else 1


def _preview(recipe: AnyRecipe, count: int) -> str:
    """Return `count` rows as the model sees them, for `rlhf check --show`."""
    if isinstance(recipe, Recipe) and recipe.eval.endpoint:
        raise InputError("--show needs the model's tokenizer and template, which eval.endpoint keeps to itself.")
    from rlhf.reporting.console import silenced_libraries

    with silenced_libraries():
        _import_heavy("rlhf.runs.forks").require_parent(recipe)
        return "\n".join(_import_heavy("rlhf.reporting.preview").preview(recipe, count))


def _verify(options: argparse.Namespace) -> int:
    recipe = _load_recipe(options)
    if isinstance(recipe, OfflineRecipe):
        raise InputError(
            f"algorithm.name={recipe.algorithm.name} has no verifiers. `rlhf check --show 3` checks its rows."
        )
    from rlhf.audit.verify import verify

    if not options.out:
        return verify(recipe, options.audit)
    try:
        findings = options.out.open("x", encoding="utf-8")
    except OSError as error:
        raise InputError(f"--out {options.out}: {error.strerror}") from None
    with findings:
        return verify(recipe, options.audit, findings)


def _vllm(options: argparse.Namespace) -> None:
    module = _import_heavy("rlhf.samplers.vllm.serve_command")
    server = module.StandaloneServer(options.recipe, options.overrides, options.host, options.port)
    if options.print:
        print(server.as_shell())
    else:
        server.run()


def _algorithms(options: argparse.Namespace) -> None:
    from rlhf.reporting.algorithm_table import algorithm_table

    if options.plugin:
        load_plugin(options.plugin, "--plugin")
    print(algorithm_table())


def _report(options: argparse.Namespace) -> None:
    from rlhf.reporting.report.page import write_report
    from rlhf.reporting.report.watch import watch_report

    if options.watch:
        watch_report(options.runs, options.out, lambda line: print(printable(line), flush=True))
    else:
        write_report(options.runs, options.out)
        print(f"Wrote {options.out}")


def _compare(options: argparse.Namespace) -> None:
    from rlhf.evaluation.compare import compare
    from rlhf.reporting.console import describe_comparison

    groups = [options.runs, options.vs] if options.vs else [[run] for run in options.runs]
    comparison = compare(groups, options.steps, options.metric, options.worst)
    print(json.dumps(comparison, indent=1) if options.json else describe_comparison(comparison))


def _export(options: argparse.Namespace) -> None:
    from rlhf.reporting.console import silenced_libraries
    from rlhf.runs.export import export

    with silenced_libraries():
        step = export(options.checkpoint, options.folder, options.base, options.dtype)
    print(f"Wrote the {'plain weights' if step is None else f'weights of step {step}'} to {options.folder}")


class _Parser(argparse.ArgumentParser):
    """An argument parser that masks secrets in its error messages."""

    def error(self, message: str) -> NoReturn:
        super().error(redact(message))


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Parse the command line, or exit with status 2. The result's `command` is the function to call with it."""
    parser = _Parser(prog="rlhf", description="Reinforcement learning for language models.")
    parser.add_argument("--version", action="version", version=f"rlhf {_version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    parsers = {}
    for command, summary in (
        (_train, "train, or resume"),
        (_eval, "score a model on data.eval: model.name, or the one that rollout.urls serve"),
        (_doctor, "check that training is numerically correct on this machine"),
        (_check, "validate a recipe, and print it with every default filled in"),
        (_verify, "list the rows that the verifiers could never score"),
        (_report, "write one page that shows or compares runs"),
        (_compare, "compare the held-out results of two runs, or of two groups of seeds"),
        (_export, "write a checkpoint's weights as a Hugging Face model"),
        (_vllm, "start a vLLM server for a recipe to train against"),
        (_algorithms, "list the algorithms"),
    ):
        name, description = command.__name__.removeprefix("_"), summary[0].upper() + summary[1:]
        parsers[command] = commands.add_parser(name, help=summary, description=description)
        parsers[command].set_defaults(command=command)
    for command in (*_MULTI_RANK_COMMANDS, _check, _verify, _vllm):
        parsers[command].add_argument(
            "recipe",
            metavar="RECIPE",
            nargs="?" if command is _doctor else None,
            help="a YAML file, or a shipped recipe such as quickstart",
        )
        parsers[command].add_argument(
            "overrides", metavar="key=value", nargs="*", default=[], help="such as train.steps=10"
        )
    for command in _MULTI_RANK_COMMANDS:
        _add_launch_flags(parsers[command])
    parsers[_check].add_argument(
        "--show",
        type=_positive,
        metavar="N",
        help="print N rows as the model sees them, with the trained tokens marked",
    )
    _add_memory_flags(parsers[_check])
    parsers[_verify].add_argument("--audit", action="store_true", help="also try simple exploits on every reward")
    parsers[_verify].add_argument(
        "--out", type=Path, metavar="FILE.jsonl", help="save what --audit finds, in a new file"
    )
    parsers[_report].add_argument("runs", metavar="RUN", nargs="+", type=Path, help="a run folder")
    parsers[_report].add_argument("--out", type=Path, default=Path("report.html"), metavar="FILE.html")
    parsers[_report].add_argument("--watch", action="store_true", help="keep the page current until the runs finish")
    _add_compare_flags(parsers[_compare])
    parsers[_export].add_argument(
        "checkpoint",
        metavar="CHECKPOINT",
        type=Path,
        help="a checkpoint; a run folder, for its newest; a quantized model, to dequantize; or an adapter, to merge",
    )
    parsers[_export].add_argument("folder", metavar="FOLDER", type=Path)
    parsers[_export].add_argument("--base", metavar="MODEL", help="the run's base model, if it has moved")
    parsers[_export].add_argument("--dtype", choices=["float32", "bfloat16"], help="the run's own by default")
    _add_vllm_flags(parsers[_vllm])
    parsers[_algorithms].add_argument("--plugin", metavar="FILE.py", help="also list those that this file registers")

    options, rest = parser.parse_known_args(arguments)
    if rest and ("overrides" not in options or any(word.startswith("-") for word in rest)):
        advice = " (write recipe keys as key=value)" if "overrides" in options else ""
        parser.error(f"unrecognized arguments: {' '.join(masked_arguments(rest))}{advice}")
    if rest and options.recipe is None:
        options.recipe = rest.pop(0)
    if rest:
        options.overrides += rest  # overrides that come after a flag
    if options.command is _check and (mistake := _memory_flags_error(options)):
        parser.error(mistake)
    if options.command is _compare and not options.vs and len(options.runs) != 2:
        parser.error("compare takes two runs, or two groups with --vs between them: runs/a-* --vs runs/b-*")
    if options.command is _verify and options.out and not options.audit:
        parser.error("--out goes with --audit")
    if options.command in _MULTI_RANK_COMMANDS and (mistake := _launch_flags_error(options)):
        parser.error(mistake)
    return options


def _version() -> str:
    try:
        return metadata.version("rlhf")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _add_launch_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--gpus", type=_positive, metavar="N", help="run N ranks on this machine; on its CPU if it has no GPU")
    add = parser.add_argument_group("several machines, each of which runs this command").add_argument
    add("--nodes", type=_positive, default=1, metavar="N", help="the number of machines")
    add("--node-rank", type=int, default=0, metavar="K", help="this machine's index, from 0")
    add("--master-addr", metavar="HOST", help="the address of machine 0")
    add("--master-port", type=_positive, metavar="PORT", help="a free port there (default: 29500)")


def _add_memory_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("whether the job fits").add_argument
    add("--memory", action="store_true", help="estimate each GPU's memory, and the host's, from the model's config")
    add("--gpus", type=_positive, metavar="N", help="the trainer's GPUs; with --nodes, those of each machine")
    add("--nodes", type=_positive, metavar="N", help="the machines that train")
    add("--gpu-memory", type=_gibibytes, metavar="GIB", help="one GPU's memory; exit with 1 if the job does not fit")


def _memory_flags_error(options: argparse.Namespace) -> str | None:
    """Return what is wrong with the memory flags of `rlhf check`, or None."""
    given = {"--gpus": options.gpus, "--nodes": options.nodes, "--gpu-memory": options.gpu_memory}
    if not options.memory and (flags := [flag for flag, value in given.items() if value]):
        return f"{flags[0]} goes with --memory"
    if options.nodes and not options.gpus:
        return "--nodes goes with --gpus"
    return None


def _add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default=LOOPBACK, help=f"the address to listen on (default: {LOOPBACK})")
    add("--port", type=_positive, default=8000, help="the port to listen on (default: 8000)")
    add("--print", action="store_true", help="print the server's variables and command line for a shell, and exit")


def _add_compare_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", metavar="RUN", nargs="+", type=Path, help="the output_dir of a training run or of `rlhf eval`")
    add(
        "--vs",
        metavar="RUN",
        nargs="+",
        type=Path,
        action="extend",
        help="the second group, to compare with those before it",
    )
    add(
        "--steps",
        nargs=2,
        type=_step_or_last,
        default=[None, None],
        metavar="STEP",
        help="one for each run or group; `last` by default",
    )
    add("--metric", metavar="NAME", help="accuracy, reward or reward/NAME; the runs' own headline by default")
    add("--worst", type=_non_negative, default=3, metavar="N", help="show the N prompts that fell most (default: 3)")
    add("--json", action="store_true", help="print JSON")


def _launch_flags_error(options: argparse.Namespace) -> str | None:
    """Return what is wrong with the flags that start ranks, or None."""
    if not options.gpus and (options.nodes > 1 or options.master_addr or options.master_port):
        return "--nodes, --master-addr and --master-port go with --gpus"
    if not 0 <= options.node_rank < options.nodes:
        return f"--node-rank must be below --nodes, which is {options.nodes}, and at least 0"
    if options.nodes > 1 and not options.master_addr:
        return "--nodes needs --master-addr"
    if (options.master_port or 0) > 65535:
        return "--master-port is at most 65535"
    return None


def _step_or_last(word: str) -> int | None:
    if word != "last" and not word.isdecimal():
        raise argparse.ArgumentTypeError("takes a step's number, or `last`")
    return None if word == "last" else int(word)


def _non_negative(word: str) -> int:
    if not word.isdecimal():
        raise argparse.ArgumentTypeError("takes a number of at least 0")
    return int(word)


def _positive(word: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise argparse.ArgumentTypeError("takes a number of at least 1")
    return int(word)


def _gibibytes(word: str) -> float:
    """Parse a GPU's memory in GiB. The upper limit catches a size in MiB, as nvidia-smi prints it."""
    if not word.replace(".", "", 1).isdecimal() or not 1 <= float(word) <= _MAX_GPU_GIB:
        raise argparse.ArgumentTypeError(f"takes one GPU's memory in GiB, from 1 to {_MAX_GPU_GIB}, such as 80")
    return float(word)
