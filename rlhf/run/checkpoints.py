"""Checkpoints: folders that appear whole or not at all. docs/checkpoints.md describes the format."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import TypeAdapter
from safetensors.numpy import load_file, save_file

from rlhf.config import dump_recipe
from rlhf.config.offline import AnyRecipe
from rlhf.data.record import PromptRecord
from rlhf.models.pretrained import Pretrained
from rlhf.models.rounding import rounding_key
from rlhf.offline.objective import Sums
from rlhf.rollout.source import DataState
from rlhf.run.folder import RunFolder, drafting, publish, saved_steps
from rlhf.run.integrity import FORMAT_VERSION, blaming, read_manifest, seal
from rlhf.runtime.checksums import file_checksum
from rlhf.training.learner import LearnerState
from rlhf.training.model_set import Models
from rlhf.training.snapshot import load_snapshot, save_snapshot

REFERENCE = "reference.safetensors"
PROMPTS = "prompts.parquet"


@dataclass
class RunState:
    """With the models, all that the next step depends on. Sampling seeds follow from the place in the data."""

    step: int = 0
    data: DataState = field(default_factory=DataState)
    learner: LearnerState = field(default_factory=LearnerState)
    bases: dict[str, str] = field(default_factory=dict)  # each pretrained model's fingerprint, by its recipe key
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
    with blaming(checkpoint, "state.json"):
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
                save_file(state.reference, draft / REFERENCE)
            if state.prompts:
                state.prompts.save(draft / PROMPTS)
            _write_state(draft, recipe, state, list(models.trained), checksums)
            folder.flush_logs()
            publish(checkpoint)


def load_checkpoint(folder: RunFolder, state: RunState, models: Models) -> None:
    for name, model in models.trained.items():
        load_snapshot(model, checkpoint_path(folder, state.step) / name, state.learner.updates.get(name, 0))
    if models.policy.topology.is_lead and (path := checkpoint_path(folder, state.step) / REFERENCE).exists():
        state.reference = load_file(path)
    if models.policy.topology.is_lead and (path := checkpoint_path(folder, state.step) / PROMPTS).exists():
        state.prompts.load(path)


def _write_state(draft: Path, recipe: AnyRecipe, state: RunState, models: list[str], tensors: dict[str, str]) -> None:
    """`tensors` has the checksums of the large files, from the ranks that wrote them."""
    for model in models:
        (draft / model / "step").write_text(str(state.step))
    (draft / "config.yaml").write_text(dump_recipe(recipe), encoding="utf-8")
    # Hidden files are the file system's, or a file browser's.
    names = sorted(path.relative_to(draft).as_posix() for path in draft.rglob("[!.]*") if path.is_file())
    stored = {
        "format_version": FORMAT_VERSION,
        **asdict(state),
        "models": models,
        "files": {name: (draft / name).stat().st_size for name in tensors},
        "checksums": {name: file_checksum(draft / name) for name in names if name not in tensors} | tensors,
    }
    (draft / "state.json").write_text(json.dumps(seal(stored), indent=1))
