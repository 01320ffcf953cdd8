"""A task for the whole pipeline: thank-you notes. Its writers are careless, and its rule asks for a careful note."""

import itertools
import json
import random
import re
from pathlib import Path

NAMES = (  # noqa: SIM905
    "Ada Ben Cora Dan Eva Finn Gina Hugo Iris Jack Kate Leo Mia Noah Olga Paul Rosa Sam Tina Victor "
    "Wendy Adam Bella Carl Dora Eric Fiona Greg Helen Ivan Julia Ken Lucy Max Nina Oscar Pam Ray Sara Tom"
).split()
GIFTS = (  # noqa: SIM905
    "book scarf lamp mug plant cake clock kite pen hat vase quilt radio map bowl flute candle basket teapot ring "
    "camera puzzle mirror blanket wallet poster guitar jacket compass bicycle"
).split()
CARE = 0.3  # how often a writer gets one of a note's three parts right
HELD_OUT = 8  # the last names and gifts, which no stage trains on


def rule(completions: list[str], name: list[str], gift: list[str], **_: object) -> list[float]:
    """Score 1 for a note that names the person and the gift, and ends with good wishes. Only evaluation uses it."""
    return [float(all(_parts(*one))) for one in zip(completions, name, gift, strict=True)]


def _parts(note: str, name: str, gift: str) -> list[bool]:
    return [bool(re.search(pattern, note)) for pattern in (rf"\b{name}\b", rf"\b{gift}\b", r"Best wishes!\s*$")]


def write_data(folder: Path) -> None:
    rng = random.Random(0)

    def task(held_out: bool) -> dict[str, str]:
        name, gift = (rng.choice(words[-HELD_OUT:] if held_out else words[:-HELD_OUT]) for words in (NAMES, GIFTS))
        return {"prompt": f"Thank {name} for the {gift}.", "name": name, "gift": gift}

    def note(row: dict[str, str], careful: tuple[bool, ...]) -> str:
        good = row["name"], row["gift"], "Best wishes!"
        careless = rng.choice(["friend", "you"]), rng.choice(["thing", "stuff"]), rng.choice(["Bye.", "That is all."])
        parts = (
            right if is_careful else wrong for right, wrong, is_careful in zip(good, careless, careful, strict=True)
        )
        return "Dear {}, thanks for the {}. {}".format(*parts)

    def demonstration(row: dict[str, str]) -> dict[str, str]:
        return {"prompt": row["prompt"], "completion": note(row, tuple(rng.random() < CARE for _ in range(3)))}

    def pair(row: dict[str, str]) -> dict[str, str]:
        """Make a preference pair, whose chosen note gets more of the three parts right."""
        kinds = itertools.permutations(itertools.product([True, False], repeat=3), 2)
        better, worse = rng.choice([(one, other) for one, other in kinds if sum(one) > sum(other)])
        return {"prompt": row["prompt"], "chosen": note(row, better), "rejected": note(row, worse)}

    folder.mkdir(parents=True, exist_ok=True)
    for file, make, count in (
        ("demonstrations", demonstration, 256),
        ("pairs", pair, 256),
        ("prompts", lambda row: {"prompt": row["prompt"]}, 256),
        ("held_out_pairs", pair, 100),
        ("held_out_prompts", dict, 32),
    ):
        rows = (make(task(file.startswith("held_out"))) for _ in range(count))
        (folder / f"{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
