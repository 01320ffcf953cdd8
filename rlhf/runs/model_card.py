"""The model card of an export: a README.md with the hub's metadata, the recipe and the held-out results.

A card gets published, so it holds no secret, no address and no path outside the working folder.
"""

import logging
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reward_server.secrets import for_sharing, redact
from rlhf.config.stored import DERIVED, as_yaml
from rlhf.models.hub import hub_origin
from rlhf.models.pretrained import ADAPTER_CONFIG, base_of
from rlhf.runs.logs import EvaluationRow
from rlhf.runtime.fingerprints import checksum
from rlhf.runtime.text import printable

log = logging.getLogger(__name__)

CARD = "README.md"

_SIGNATURE = "<!-- rlhf model card "  # starts the last line, which has the checksum of all before it
_MACHINE_KEYS = {DERIVED, "output_dir", "trackers", "log", "rollout.urls", "rollout.vllm", "rollout.weight_sync"}
_URL = re.compile(r"\b[a-zA-Z][\w+.-]{0,30}://\S+")
# One folder is required, so that a prompt's `/no_think` stays. Only a path that is a whole value may hold spaces.
_ROOT = r"(?:~[\w.-]*|(?:\./)?\.\.|/+[\w.@+-]+)/"
_WHOLE_PATH = re.compile(rf"\A([\w.-]+=)?{_ROOT}(?:[^/\n]*/)*([^/\n]+)/*\Z")
_PATH_IN_TEXT = re.compile(rf"(?<![\w./<-]){_ROOT}(?:[^/\s]*/)*([^/\s]+)/*")
_FIGURE = re.compile(r"loss|accuracy|token_accuracy|margin|reward(/.+)?|(pass|maj)@\d+|response_len|truncated_fraction")


@dataclass(frozen=True)
class Training:
    """How the weights of an export were trained."""

    settings: dict[str, Any]  # the recipe, with its variables unexpanded
    step: int
    evaluations: Sequence[EvaluationRow] = ()
    first_step: int = 0  # the step at which the run was forked from another
    is_own_loop: bool = False  # a program trained them through a `Policy`, so the recipe's algorithm did not


def write_cards(draft: Path, base: str, training: Training | None, replaces: Path | None = None) -> None:
    """Write the card of the model in `draft`, and that of its `adapter/`, if it has one.

    `base` is the folder or hub name that it started from, and `training` is None for a model that was only merged or
    dequantized. A README.md that the user wrote or edited in the folder that the draft `replaces` is taken instead.
    """
    for part in ("", "adapter"):
        if not (draft / part).is_dir():
            continue
        if replaces and (old := replaces / part / CARD).is_file() and not _is_unedited(old):
            shutil.copyfile(old, draft / part / CARD)
            log.warning("%s is yours, so it is not updated. Delete it to get a new model card.", old)
        else:
            text = _card(base, training, is_adapter=bool(part)).encode()
            (draft / part / CARD).write_bytes(text + _signature(text))


def _signature(text: bytes) -> bytes:
    return f"{_SIGNATURE}{checksum(text)} -->\n".encode()


def _is_unedited(card: Path) -> bool:
    text, start, rest = card.read_bytes().rpartition(_SIGNATURE.encode())
    return start + rest == _signature(text)


def _card(base: str, training: Training | None, is_adapter: bool) -> str:
    with suppress(OSError, ValueError):
        base = base_of(base) if Path(base, ADAPTER_CONFIG).exists() else base
    hub_name = origin.name if (origin := hub_origin(base)) else None
    # An adapter fits only its own base, and not the model from which that one was trained.
    ancestor = hub_name or (None if is_adapter else _base_in_card(base))
    method = _plain(training.settings["algorithm"]["name"]) if training and not training.is_own_loop else None
    metadata = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-classification" if method == "reward_model" else "text-generation",
        "base_model": ancestor,
        "base_model_relation": ancestor and ("adapter" if is_adapter else "finetune" if training else None),
        "tags": [tag for tag in ("rlhf", method, "lora" if is_adapter else None) if tag],
    }
    named = _link(hub_name) if hub_name else f"the local model `{_plain(_shared_text(base))}`"
    if ancestor and not hub_name:
        named += f", which comes from {_link(ancestor)}"
    parts = [f"---\n{as_yaml(_without_nulls(metadata))}---", f"# {'LoRA adapter' if is_adapter else 'Model'} card"]
    if not training:
        parts.append(f"These are the weights of {named}, merged or dequantized by `rlhf export`.")
        return "\n\n".join(parts) + "\n\n"
    how = f"with `{method}`" if method else "in a custom loop, through `rlhf.Policy`"
    parts.append(f"Trained {how} up to step {training.step}, starting from {named}. See that model's licence too.")
    if training.first_step:
        parts.append(f"The first {training.first_step} steps are those of a parent run, whose recipe may differ.")
    if is_adapter and method != "reward_model":
        parts.append("PEFT keeps the base's stop tokens, so give `generate` this folder's `GenerationConfig`.")
    if is_adapter and not hub_name:
        parts.append(
            f"The adapter fits only that model. To share it, publish the base too, and put the base's hub name in "
            f"`base_model_name_or_path` of `{ADAPTER_CONFIG}`."
        )
    parts += ["## Results", _results(training), "## Recipe", _recipe(training)]
    return "\n\n".join(parts) + "\n\n"


def _base_in_card(folder: str) -> str | None:
    """Return the hub model that an earlier export's card names as its base, or None."""
    with suppress(OSError, ValueError):
        text = Path(folder, CARD).read_text(encoding="utf-8")
        if _SIGNATURE in text and (found := re.search(r"^base_model: ([\w.-]+(/[\w.-]+)?)$", text, re.MULTILINE)):
            return found[1]
    return None


def _results(training: Training) -> str:
    """Return a table of the held-out figures at the export's step, beside the run's first if those are comparable."""
    if not (last := next((row for row in training.evaluations if row.step == training.step), None)):
        return "These weights were not evaluated during training."
    first = training.evaluations[0]
    rows = [first, last] if first is not last and first.fingerprint == last.fingerprint else [last]
    columns = [_figures(row) for row in rows]
    table = [["Held-out set", "Figure", *(f"Step {row.step}" for row in rows)], ["---"] * (2 + len(rows))]
    for key in columns[-1]:
        values = (f"{column[key]:.4g}" if key in column else "" for column in columns)
        table.append([key[0], f"`{_plain(key[1])}`", *values])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in table)


def _figures(row: EvaluationRow) -> dict[tuple[str, str], float]:
    """Return an evaluation's main figures, by the label of their set and their own name."""
    figures: dict[tuple[str, str], float] = {}
    for name, result in row.sets.items():
        unit = "rows" if "rows" in result else "prompts"
        label = f"`{_plain(_shared_text(name))}`, {result.get(unit, 0):,} {unit}"
        modes = {f"{mode} ": own for mode, own in result.items() if isinstance(own, dict)} | {"": result}
        for mode, own in modes.items():
            figures |= {(label, mode + key): value for key, value in own.items() if _FIGURE.fullmatch(key)}
    return figures


def _recipe(training: Training) -> str:
    """Return the recipe as a block of YAML, without the keys that describe the machine."""
    left_out = _MACHINE_KEYS | ({"algorithm"} if training.is_own_loop else set())
    text = printable(as_yaml(_shared(for_sharing(training.settings), "", left_out)))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])  # which no text inside can close
    return f"Secrets and addresses are masked, and paths are shortened.\n\n{fence}yaml\n{text}{fence}"


def _shared(value: Any, key: str, left_out: set[str]) -> Any:
    """Return the settings at the dotted `key` without nulls and the `left_out` keys, with each text fit to share."""
    if isinstance(value, dict):
        keys = {name: f"{key}.{name}".lstrip(".") for name in _without_nulls(value)}
        kept = (name for name in keys if keys[name] not in left_out)
        return {_shared_text(str(name)): _shared(value[name], keys[name], left_out) for name in kept}
    if isinstance(value, list):
        return [_shared(item, key, left_out) for item in value]
    if not isinstance(value, str):
        return value
    origin = hub_origin(value) if "/snapshots/" in value else None
    return origin.name if origin else _shared_text(value)


def _shared_text(text: str) -> str:
    """Mask the secrets and URLs in `text`, and cut each path that leaves the working folder down to its last name."""
    text = _URL.sub("***", redact(text))
    return _PATH_IN_TEXT.sub(r"\1", _WHOLE_PATH.sub(r"\1\2", text))


def _plain(text: str) -> str:
    """Replace each character that could end a code span, a table's cell or a line, or be taken for markup."""
    return re.sub(r"[^\w ./@:+-]", "_", text)


def _link(hub_name: str) -> str:
    return f"[`{hub_name}`](https://huggingface.co/{hub_name})"


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}
