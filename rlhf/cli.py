"""The `rlhf` command. Each subcommand imports what it needs, so `--help` and `check` start at once."""

import argparse
import gc
import io
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from rlhf.config import dump_recipe, load_recipe
from rlhf.errors import describe_failure


def main(arguments: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if arguments is None else arguments
    options = _parse([word for word in words if not word.startswith("--local_rank=")])  # the launcher adds that
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the terminal cannot encode
    try:
        return options.command(options) or 0
    except (Exception, KeyboardInterrupt) as error:
        status, message = describe_failure(error)
    if message:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(3)  # if the first rank has the same to say, the launcher ends this one meanwhile
        print(message, file=sys.stderr)
    return status


def _train(options: argparse.Namespace) -> None:
    recipe = load_recipe(options.recipe, options.overrides)
    _import_jobs().run_training(recipe)


def _eval(options: argparse.Namespace) -> None:
    recipe = load_recipe(options.recipe, options.overrides)
    _import_jobs().run_evaluation(recipe)


def _import_jobs() -> ModuleType:
    """The libraries make a million objects that never become garbage, and looking through them costs seconds."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large CPU tensors; PyTorch reads it once
    gc.disable()
    from rlhf import jobs

    gc.freeze()
    gc.enable()
    return jobs


def _check(options: argparse.Namespace) -> None:
    recipe = load_recipe(options.recipe, options.overrides)
    output = dump_recipe(recipe)
    if options.memory:
        from rlhf.memory import describe_memory

        estimate = describe_memory(recipe, options.gpus or recipe.train.sequence_parallel)
        output += "".join(f"# {line}\n" for line in estimate.splitlines())  # the output stays a recipe
    print(output, end="")


def _verify(options: argparse.Namespace) -> int:
    recipe = load_recipe(options.recipe, options.overrides)
    from rlhf.rewards.verify import verify

    return verify(recipe)


def _algorithms(options: argparse.Namespace) -> None:
    from rlhf.reporting.algorithm_table import algorithm_table
    from rlhf.user_code import load_module

    if options.plugin:
        load_module(options.plugin, "--plugin")
    print(algorithm_table())


def _report(options: argparse.Namespace) -> None:
    from rlhf.reporting.report import write_report

    write_report(options.runs, options.out)
    print(f"Wrote {options.out}")


def _export(options: argparse.Namespace) -> None:
    from rlhf.reporting.console import silence_libraries
    from rlhf.run.export import export

    silence_libraries()
    print(f"Wrote the weights of step {export(options.checkpoint, options.folder)} to {options.folder}")


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="rlhf", description="Reinforcement learning for language models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    parsers = {}
    for command, summary in (
        (_train, "train in one process, or resume"),
        (_eval, "score model.name on data.eval"),
        (_check, "validate a recipe and print it resolved"),
        (_verify, "list the rows that the verifiers could never score"),
        (_report, "write one page that shows or compares runs"),
        (_export, "write a checkpoint's weights as a Hugging Face model"),
        (_algorithms, "list the algorithms"),
    ):
        parsers[command] = commands.add_parser(command.__name__[1:], help=summary, description=summary.capitalize())
        parsers[command].set_defaults(command=command)
    for command in (_train, _eval, _check, _verify):
        parsers[command].add_argument(
            "recipe", metavar="RECIPE", help="a YAML file, or a shipped recipe such as quickstart"
        )
        parsers[command].add_argument(
            "overrides", metavar="key=value", nargs="*", default=[], help="such as train.steps=10"
        )
    parsers[_check].add_argument(
        "--memory", action="store_true", help="estimate each GPU's memory from the model's config"
    )
    parsers[_check].add_argument("--gpus", type=int, metavar="N", help="the trainer's GPUs, for --memory")
    parsers[_report].add_argument("runs", metavar="RUN", nargs="+", type=Path, help="a run folder")
    parsers[_report].add_argument("--out", type=Path, default=Path("report.html"), metavar="FILE.html")
    parsers[_export].add_argument("checkpoint", metavar="CHECKPOINT", type=Path, help="or a run folder, for its newest")
    parsers[_export].add_argument("folder", metavar="FOLDER", type=Path)
    parsers[_algorithms].add_argument("--plugin", metavar="FILE.py", help="also list those that this file registers")

    options, rest = parser.parse_known_args(arguments)
    if rest and ("overrides" not in options or any(word.startswith("-") for word in rest)):
        parser.error(
            f"unrecognized arguments: {' '.join(rest)}" + " (write recipe keys as key=value)" * ("overrides" in options)
        )
    if rest:
        options.overrides += rest  # those that stand after a flag
    if "gpus" in options and options.gpus is not None and (options.gpus < 1 or not options.memory):
        parser.error("--gpus takes a number of at least 1, and goes with --memory")
    return options
