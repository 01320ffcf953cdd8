"""Measures the time and memory to the first prompts of a million-row file, beside only parsing that file.

python benchmarks/large_data.py [ROWS]
"""

import csv
import json
import multiprocessing
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from resource import RUSAGE_SELF, getrusage
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from transformers import AutoTokenizer

from rlhf.chat.template import ChatFormat
from rlhf.config.data import DataConfig
from rlhf.data.prompts import PromptFormat, PromptStream

FILLER = "A shop sells apples and pears by the box. " * 12  # makes a row as long as one of GSM8K


def write(path: Path, count: int) -> None:
    rows = ({"prompt": f"{FILLER}What is {index} + 1?", "answer": str(index + 1)} for index in range(count))
    if path.suffix == ".parquet":  # in verl's layout
        nested = [
            {
                "data_source": "sums",
                "prompt": [{"role": "user", "content": row["prompt"]}],
                "reward_model": {"style": "rule", "ground_truth": row["answer"]},
                "extra_info": {"split": "train", "index": index},
            }
            for index, row in zip(range(min(count, 10_000)), rows, strict=False)
        ]
        pq.write_table(pa.concat_tables([pa.Table.from_pylist(nested)] * (count // len(nested))), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([["prompt", "answer"]])
            csv.writer(file).writerows(row.values() for row in rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def parse_only(path: Path) -> None:
    with path.open() as file:
        if path.suffix == ".parquet":
            deque((batch.to_pylist() for batch in pq.ParquetFile(path).iter_batches(128)), 0)
        else:
            deque(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file), 0)


def seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def measure(path: Path) -> str:
    config = DataConfig.model_validate({"train": str(path)})
    chat = ChatFormat(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), config)
    before = getrusage(RUSAGE_SELF).ru_maxrss
    ours = seconds(lambda: PromptStream(config, lambda _: PromptFormat(chat), 0, True).draw(8))
    megabytes = (getrusage(RUSAGE_SELF).ru_maxrss - before) // 1024
    return f"{ours:.1f} CPU s, {ours / seconds(lambda: parse_only(path)):.1f}× a bare pass, {megabytes} MB more"


if __name__ == "__main__":
    for suffix in ("jsonl", "csv", "parquet"):
        # Each in a fresh process, as peak memory never falls.
        fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as folder, fresh:
            path = Path(folder, f"rows.{suffix}")
            write(path, int(sys.argv[1]) if sys.argv[1:] else 10**6)
            print(f"{suffix}: {fresh.submit(measure, path).result()}", flush=True)
