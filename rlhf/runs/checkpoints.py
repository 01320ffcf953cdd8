"""Checkpoints: folders that appear whole or not at all. docs/reference/checkpoints.md describes the format."""

import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import TypeAdapter
from safetensors.numpy import load_file, save_file

from rlhf.config.offline import AnyRecipe
from rlhf.config.stored import CONFIG, VARIABLES, recipe_files
from rlhf.data.order import PromptRecord
from rlhf.methods.offline.objective import Sums
from rlhf.methods.rl.learner import LearnerState
from rlhf.methods.rl.source import DataState
from rlhf.models.precision import rounding_key
from rlhf.models.pretrained import Pretrained
from rlhf.models.weight_io import default_permissions
from rlhf.runs.folder import RunFolder, saved_steps
from rlhf.runs.inputs import Inputs
from rlhf.runs.integrity import FORMAT_VERSION, read_manifest, reporting_damage, with_checksum
from rlhf.runs.writing import discard, drafting, publish, set_aside
from rlhf.runtime.errors import InputError
from rlhf.runtime.fingerprints import file_checksum
from rlhf.trainer.model_set import Models
from rlhf.trainer.snapshot import load_snapshot, save_snapshot

log = logging.getLogger(__name__)

REFERENCE = "reference.safetensors"
PROMPTS = "prompts.parquet"
_CONTENTS = {"state.json", CONFIG, VARIABLES, "policy", "critic", REFERENCE, PROMPTS}


@dataclass
class RunState:
    """With the models, all that the next step depends on. Sampling seeds follow from the place in the data."""

    step: int = 0
    data: DataState = field(default_factory=DataState)
    learner: LearnerState = field(default_factory=LearnerState)
    bases: dict[str, str] = field(default_factory=dict)  # each pretrained model's fingerprint, by its recipe key
    base_checksums: dict[str, str] = field(default_factory=dict)  # of all their bytes; format 3 has none
    inputs: Inputs = field(default_factory=dict)  # the fingerprints of the code and files that the recipe names
    rounding_key: str | None = None  # of float32 weights to bfloat16; formats 1 and 2 have none
    micro_batch_tokens: int | None = None  # what `auto` chose on a GPU, which a resume keeps

    def __post_init__(self) -> None:
        # On rank 0. They are no fields, as each has a file of its own.
        self.reference: Sums = {}
        self.prompts = PromptRecord()

    def settle_rounding_key(self, seed: int) -> str:
        """Return the run's key, made at the first call. SFT and the RL after it get different ones from one seed."""
        self.rounding_key = self.rounding_key or rounding_key(seed, self.bases.get("model.name"))
        return self.rounding_key


def checkpoint_path(folder: RunFolder, step: int) -> Path:
    return folder.checkpoints / f"step-{step:06}"


def list_checkpoints(folder: RunFolder) -> list[Path]:
    """Oldest first."""
    return list(saved_steps(folder.checkpoints).values())


def read_state(checkpoint: Path) -> RunState:
    stored = read_manifest(checkpoint)
    with reporting_damage(checkpoint, "state.json"):
        return TypeAdapter(RunState).validate_python(stored)


def save_checkpoint(folder: RunFolder, recipe: AnyRecipe, state: RunState, models: Models, policy: Pretrained) -> None:
    topology, checkpoint = models.policy.topology, checkpoint_path(folder, state.step)
    with drafting(checkpoint, "Earlier checkpoints are whole.") as draft:
        own: dict[str, str] = {}
        for name, model in models.trained.items():
            (draft / name).mkdir(parents=True, exist_ok=True)
            own |= {f"{name}/{file}": value for file, value in save_snapshot(model, draft / name).items()}
        checksums = dict(sorted(item for share in topology.gather(own) for item in share.items()))
        if topology.is_lead:
            policy.save_description(draft / "policy", models.policy.dtype)
            if state.reference:
                with default_permissions(draft / REFERENCE) as path:
                    save_file(state.reference, path)
            if state.prompts:
                state.prompts.save(draft / PROMPTS)
            _write_state(draft, recipe, state, list(models.trained), checksums)
            folder.flush_logs()
            publish(checkpoint)
            folder.note_saved(state.step)


def discard_checkpoints(folder: RunFolder, keep: int, spared: Iterable[Path]) -> None:
    """Delete all but the newest `keep` checkpoints and the `spared`. What the user has put into one is set aside."""
    for old in set(list_checkpoints(folder)[:-keep]).difference(spared):
        if not old.is_symlink() and (foreign := _foreign_files(old)):
            log.warning("%s is deleted. Your files from it are in %s.", old, set_aside(folder.path, foreign, old))
        discard(old)


def _foreign_files(checkpoint: Path) -> list[Path]:
    found = [path for path in checkpoint.glob("[!.]*") if path.name not in _CONTENTS]
    with suppress(OSError, ValueError, KeyError, TypeError):  # format 1 does not list its files
        stored = json.loads((checkpoint / "state.json").read_bytes())
        own = {checkpoint.joinpath(*Path(name).parts[:2]) for name in stored["checksums"]}
        found += [path for model in stored["models"] for path in (checkpoint / model).glob("[!.]*") if path not in own]
    return found


def last_healthy(folder: RunFolder, learner: LearnerState) -> Path | None:
    """Return the newest checkpoint whose weights have given a finite gradient, as a later update shows."""
    for checkpoint in reversed(list_checkpoints(folder)):
        with suppress(InputError):
            then = read_state(checkpoint).learner.updates
            if all(then.get(model, 0) < count for model, count in learner.updates.items()):
                return checkpoint
    return None


def load_checkpoint(folder: RunFolder, state: RunState, models: Models) -> None:
    checkpoint = checkpoint_path(folder, state.step)
    for name, model in models.trained.items():
        load_snapshot(model, checkpoint / name, state.learner.updates.get(name, 0))
    if not models.policy.topology.is_lead:
        return
    # Before format 4, fewer of a row's masks were obeyed, so those logprobs may be of other tokens.
    if (checkpoint / REFERENCE).exists() and read_manifest(checkpoint)["format_version"] >= 4:
        state.reference = load_file(checkpoint / REFERENCE)
    if (checkpoint / PROMPTS).exists():
        state.prompts.load(checkpoint / PROMPTS)


def _write_state(draft: Path, recipe: AnyRecipe, state: RunState, models: list[str], tensors: dict[str, str]) -> None:
    """`tensors` has the checksums of the large files, from the ranks that wrote them."""
    for model in models:
        (draft / model / "step").write_text(str(state.step))
    for name, text in recipe_files(recipe).items():
        (draft / name).write_text(text, encoding="utf-8")
    # Hidden files are the file system's, or a file browser's.
    names = sorted(path.relative_to(draft).as_posix() for path in draft.rglob("[!.]*") if path.is_file())
    stored = {
        "format_version": FORMAT_VERSION,
        **asdict(state),
        "models": models,
        "files": {name: (draft / name).stat().st_size for name in tensors},
        "checksums": {name: file_checksum(draft / name) for name in names if name not in tensors} | tensors,
    }
    (draft / "state.json").write_text(json.dumps(with_checksum(stored), indent=1))
