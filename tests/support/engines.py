"""Builds a local engine, and asks any engine for single completions."""

import dataclasses
import functools

import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from rlhf.models.networks import language_model
from rlhf.models.pretrained import open_pretrained
from rlhf.samplers.local.sampler import LocalEngine
from rlhf.trainer.weights import NetworkWeights
from tests.support.samples import recipe


def engine_of(folder, batch_size=64, device="cpu", dtype=torch.float32, **options):
    source = open_pretrained(str(folder), "model.name")
    weights = NetworkWeights(language_model(source, dtype).to(device), None, dtype)
    settings = recipe(rollout={"local_batch_size": batch_size}, train={"micro_batch_tokens": 13})
    engine = LocalEngine(settings, source.config, weights, torch.device(device), **options)
    engine.load(0)
    return engine


def generate(engine, *requests, count=1):
    """`count` completions of each request, by consecutive seeds, in one list."""
    copies = [dataclasses.replace(one, seed=one.seed + number) for one in requests for number in range(count)]
    return engine.play([lambda sampler, one=one: sampler.sample(one) for one in copies])()


def warped(logits, temperature, top_k, top_p):
    """Return the logprobs that transformers samples from, with -inf for what is cut off."""
    warpers = [TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 10**6), TopPLogitsWarper(top_p)]
    return functools.reduce(lambda scores, warper: warper(None, scores), warpers, logits).log_softmax(-1)
