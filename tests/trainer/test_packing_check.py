import pytest

import rlhf
from rlhf.trainer import packing_check
from tests.support.models import update_error
from tests.support.oracle import Oracle
from tests.support.runs import live_settings, make_rollouts, merge, replay_settings, train, write_rows

UNLISTED = {"model": {"unlisted": True}}
SIZES = {"hidden_size": 36, "head_dim": ..., "pad_token_id": None}


def replay(model, folder, rows):
    return merge(replay_settings(model, write_rows(folder / "rollouts.jsonl", rows), folder / "run"), UNLISTED)


@pytest.mark.integration
def test_one_that_matches_eager_attention_gets_the_oracles_update(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(packing_check, "TOKENS_AT_ONCE", 7)
    model, rows = tiny("starcoder2", sliding_window=5, **SIZES), make_rollouts(shared=True)
    train(settings := replay(model, tmp_path, rows))
    assert update_error(model, Oracle(settings).run(rows).policy, tmp_path / "run/model") < 1e-4


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1.001), ("bfloat16", 1.1)])
def test_the_local_engine_samples_from_one_with_other_names_for_everything(tiny, tmp_path, dtype, limit):
    keys = merge(UNLISTED, {"model": {"dtype": dtype}, "train": {"steps": 2}})
    metrics = train(merge(live_settings(tiny("gpt2", **SIZES), tmp_path), keys))
    assert max(row["max_seq_mult_prob_error"] for row in metrics) < limit


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("architecture", "config"),
    [("cohere", {"logit_scale": 0.5}), ("lfm2", {"full_attn_idxs": [1]}), ("bloom", {}), ("mamba", {})],
)
def test_one_that_packing_gets_wrong_stops_before_any_step(tiny, tmp_path, architecture, config, dtype):
    settings = replay(tiny(architecture, **SIZES | config), tmp_path, make_rollouts())
    with pytest.raises(rlhf.InputError, match=r"logprobs differ|packed"):
        train(merge(settings, {"model": {"dtype": dtype}}))
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_window_that_only_the_mask_applies_shows_on_the_first_batch(tiny, tmp_path):
    model = tiny("phimoe", sliding_window=14, num_local_experts=2, **SIZES)  # longer than the samples at loading
    with pytest.raises(rlhf.InputError, match="on the first batch, its packed and eager logprobs differ"):
        train(replay(model, tmp_path, make_rollouts()))
