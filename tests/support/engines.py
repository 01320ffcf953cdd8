"""Asks an engine for single completions."""

import dataclasses


def generate(engine, *requests, count=1):
    """`count` completions of each request, by consecutive seeds, in one list."""
    copies = [dataclasses.replace(one, seed=one.seed + number) for one in requests for number in range(count)]
    return engine.play([lambda sampler, one=one: sampler.sample(one) for one in copies])()
