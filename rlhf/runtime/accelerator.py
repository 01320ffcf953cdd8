"""DeepSpeed, imported quietly and set up for this machine. Everything else imports it from here."""

import logging
import os
import warnings

import torch

os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")
# oneDNN keeps compiled code for each shape that it has met, and nearly every micro-batch has a new one.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "128")
logging.disable(logging.WARNING)  # it logs as it is imported
import deepspeed  # noqa: E402

logging.disable(logging.NOTSET)
deepspeed.utils.logger.setLevel(logging.ERROR)
warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch\.distributed|deepspeed")  # not ours to fix
# DeepSpeed reads this table only to decide on its shared-memory collectives, which would compile for minutes. Left to
# fill the table itself, it runs the linker for every op, and prints such failures as "cannot find -laio".
deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}

ON_GPU = os.environ["DS_ACCELERATOR"] == "cuda"

__all__ = ["ON_GPU", "deepspeed"]
