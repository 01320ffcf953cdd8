"""ZeRO-3 with thresholds to the scale of a tiny model. At DeepSpeed's own, it would never release or prefetch."""

from rlhf.trainer import zero
from tests.support.runs import merge

THRESHOLDS = {
    "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 20_000,
    "stage3_max_live_parameters": 60_000, "reduce_bucket_size": 5000, "sub_group_size": 10_000,
}  # fmt: skip
usual_settings = zero.deepspeed_settings


def shrink_thresholds(set_attribute=setattr):
    def small(*arguments):
        usual = usual_settings(*arguments)
        return merge(usual, {"zero_optimization": THRESHOLDS}) if usual["zero_optimization"]["stage"] == 3 else usual

    set_attribute(zero, "deepspeed_settings", small)
