"""KTO (Ethayarajh et al. 2024) on rows of prompt, completion and label: `python kto.py RECIPE [key=value ...]`."""

import json
import random
import sys
from pathlib import Path
from statistics import fmean

import rlhf

BETA, BATCH_SIZE = 0.1, 16


def kto_loss(sequence, outputs):
    reference, kl, label, batch_size = sequence.data
    margin = BETA * (outputs.logprobs.sum() - reference - kl)
    return (1 - (margin if label else -margin).sigmoid()) / batch_size


def total_logprobs(policy, prompts, completions):
    return [outputs.logprobs.sum().item() for outputs in policy.forward(map(rlhf.Sequence, prompts, completions))]


def train(policy, rows):
    """Make one pass over rows of (prompt tokens, completion tokens, label)."""
    batches = []
    for start in range(0, len(rows), BATCH_SIZE):
        prompts, completions, labels = zip(*rows[start : start + BATCH_SIZE], strict=True)
        others = completions[1:] + completions[:1]  # mismatched pairs estimate the KL from the reference
        references = [total_logprobs(policy, prompts, tokens) for tokens in (completions, others)]  # before any step
        batches.append((prompts, completions, others, labels, *references))
    for step, (prompts, completions, others, labels, references, of_others) in enumerate(batches, 1):
        kl = max(0.0, fmean(total_logprobs(policy, prompts, others)) - fmean(of_others))
        columns = zip(prompts, completions, references, labels, strict=True)
        items = [rlhf.Sequence(p, c, data=(reference, kl, label, len(labels))) for p, c, reference, label in columns]
        print(f"step {step}: loss {policy.forward_backward(items, kto_loss):.4f}, grad norm {policy.optim_step():.3g}")


def tokenize(tokenizer, row):
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": row["prompt"]}], add_generation_prompt=True)
    completion = tokenizer.encode(row["completion"], add_special_tokens=False)
    return prompt["input_ids"], [*completion, tokenizer.eos_token_id], row["label"]


if __name__ == "__main__":
    name, *overrides = [word for word in sys.argv[1:] if not word.startswith("--local_rank")]  # deepspeed adds that
    with rlhf.Policy(name, overrides) as policy:
        lines = Path(policy.recipe.data.train[0].path).read_bytes().splitlines()
        random.Random(policy.recipe.seed).shuffle(lines)
        train(policy, [tokenize(policy.tokenizer, json.loads(line)) for line in lines])
        print("The model is in", policy.export(Path(policy.recipe.output_dir, "model")))
