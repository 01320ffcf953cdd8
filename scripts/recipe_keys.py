"""Rewrites the table of keys at the end of docs/reference/recipes.md from the recipe's types."""

from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from pydantic import BaseModel

from rlhf.config.recipe import OfflineRecipe
from rlhf.config.validation import recipe_keys

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "recipes.md"
MARKER = "<!-- `make docs` writes everything below from rlhf/config. -->\n"
REPEATED = ("data.eval.", "data.train.environment.")  # their keys are those of data.train and rollout.environment


def choices(annotation: Any) -> list[str]:
    """Return the values that the `Literal`s in a type annotation allow."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in choices(inner)]


def page() -> str:
    """Return the page's text, with its tables of keys written anew."""
    sections: dict[str, list[str]] = {}
    shared = {key: (field.description, field.default) for key, field in recipe_keys()}
    own = [(key, f) for key, f in recipe_keys(OfflineRecipe) if shared.get(key) != (f.description, f.default)]
    for number, (key, field) in enumerate([*recipe_keys(), *own]):
        if not field.description or key.startswith(REPEATED):
            continue
        default = "required" if field.is_required() else field.get_default(call_default_factory=True)
        if isinstance(default, BaseModel):
            default = {}
        shown = yaml.safe_dump([default], default_flow_style=True, width=999).strip()[1:-1]
        meaning = " ".join(field.description.split()).replace("|", r"\|")
        if len(options := choices(field.annotation)) > 1 and options != default:
            meaning += f" Values: {', '.join(f'`{option}`' for option in options)}."
        heading = f"`{key.partition('.')[0]}`" if "." in key else "Top level"
        heading = heading if number < len(shared) else "Keys of SFT, reward models and DPO"
        sections.setdefault(heading, []).append(f"| `{key}` | `{shown}` | {meaning} |\n")
    tables = (
        f"\n### {heading}\n\n| Key | Default | Meaning |\n|---|---|---|\n{''.join(rows)}"
        for heading, rows in sections.items()
    )
    return PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER + "".join(tables)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
