"""Every algorithm from its formula: float64, one sequence at a time, and nothing imported from the product."""

import math
from statistics import fmean, pstdev, stdev

import torch

from tests.support.models import load

COMMON = {
    "norm_mean": "group", "norm_std": "group", "estimator": "broadcast", "whiten_advantages": False, "loss": "clip",
    "clip_low": 0.2, "clip_high": 0.2, "reduction": "sequence_mean", "kl_coef": 0, "entropy_coef": 0, "gamma": 1,
    "gae_lambda": 1, "kl_estimator": "k3", "sampler_correction": "tis", "sampler_clip_low": 0, "sampler_clip_high": 2,
    "value_clip": 0.2, "m2po_budget": 0.04,
}  # fmt: skip
RAW = {"norm_mean": "none", "norm_std": "none"}
PAPERS = {
    "grpo": {},
    "dr_grpo": {"norm_std": "none", "reduction": "token_budget"},
    "dapo": {"clip_high": 0.28, "reduction": "token_mean", "dynamic_sampling": True, "overlong_buffer": 4},
    "gspo": {"loss": "sequence", "clip_low": 3e-4, "clip_high": 4e-4},
    "sapo": {"loss": "sapo"},
    "cispo": {"loss": "cispo", "clip_low": 1, "clip_high": 5, "reduction": "token_mean"},
    "m2po": {"loss": "m2po", "clip_low": 0.3, "clip_high": 0.5, "reduction": "token_mean"},
    "rloo": {"estimator": "leave_one_out", "loss": "reinforce", "reduction": "token_mean"},
    "ppo": RAW | {"estimator": "gae", "whiten_advantages": True, "reduction": "token_mean", "kl_in_reward": True},
    "reinforce_plus_plus": RAW | {"estimator": "returns", "whiten_advantages": True, "kl_in_reward": True},
    "reinforce_plus_plus_baseline": {"norm_std": "none", "whiten_advantages": True},
    "opd": RAW | {"estimator": "distill", "clip_high": 0.28, "reduction": "token_mean"},
}


def sampled(row):
    return [index for index, _ in enumerate(row["response_tokens"]) if row.get("action_mask", [1] * (index + 1))[index]]


def differ(rewards):
    """By more than the rounding of a sum."""
    return len({round(reward, 12) for reward in rewards}) > 1


def token_outputs(model, row, temperature):
    """The logprob and the entropy at each sampled token."""
    logits = model(torch.tensor([row["prompt_tokens"] + row["response_tokens"]])).logits[0]
    distributions = (logits[len(row["prompt_tokens"]) - 1 : -1] / temperature).log_softmax(-1)
    logprobs = distributions[range(len(distributions)), row["response_tokens"]]
    return logprobs[sampled(row)], -(distributions.exp() * distributions).sum(-1)[sampled(row)]


class Oracle:
    def __init__(self, settings):
        algorithm = settings.get("algorithm", {})
        self.keys = COMMON | PAPERS[algorithm.get("name", "grpo")] | algorithm
        self.settings, self.temperature = settings, settings["rollout"].get("temperature", 1.0)
        self.policy, self.reference = load(settings["model"]["name"]), load(settings["model"]["name"])
        self.critic = load(settings["model"]["name"]).get_decoder()
        self.value_head = torch.zeros(self.critic.config.hidden_size, dtype=torch.float64, requires_grad=True)
        self.teachers = {alias: load(name) for alias, name in algorithm.get("teachers", {}).items()}
        self.optimizer = self.make_optimizer(list(self.policy.parameters()))
        self.critic_optimizer = self.make_optimizer([*self.critic.parameters(), self.value_head])
        self.seen_rewards, self.log = [], []

    def make_optimizer(self, parameters):
        keys = self.settings["optimizer"]
        if keys.get("name") == "sgd":
            return torch.optim.SGD(parameters, keys["lr"])
        return torch.optim.AdamW(
            parameters, keys["lr"], eps=keys.get("eps", 1e-8), weight_decay=keys.get("weight_decay", 0)
        )

    def run(self, rows):
        for step in range(1, self.settings["train"]["steps"] + 1):
            self.step(step, [dict(row) for row in rows if row["step"] == step])
        return self

    def step(self, step, rows):
        keys, count = self.keys, self.settings["train"].get("updates_per_step", 1)
        passes = self.settings["train"].get("passes_per_step", 1)
        if keys.get("dynamic_sampling"):
            rows = [row for row in rows if differ([other["reward"] for other in self.peers(row, rows)])]
        groups = list(dict.fromkeys(row["group"] for row in rows))
        scored = [row for row in rows if row["reward"] is not None]
        if buffer := keys.get("overlong_buffer"):
            for row in scored:
                row["reward"] -= (
                    max(0, len(sampled(row)) - self.settings["rollout"]["max_new_tokens"] + buffer) / buffer
                )
        self.seen_rewards += [row["reward"] for row in scored]
        with torch.no_grad():
            trained = [row for row in scored if self.prepare(row)]
            for row in trained:
                row["A"] = self.advantages(row, scored)
            self.finish_advantages(trained)

        sizes = [len(groups) // count + (index < len(groups) % count) for index in range(count)]
        chosen = [groups[sum(sizes[:index]) :][:size] for index, size in enumerate(sizes)]
        batches = [[row for row in trained if row["group"] in names] for names in chosen]
        batches = [batch for _ in range(passes) for batch in batches if batch]
        to_come = len(batches) + (self.settings["train"]["steps"] - step) * count * passes
        logged = []
        for batch in batches:
            for optimizer in (self.optimizer, self.critic_optimizer):
                self.set_rate(optimizer.param_groups[0], to_come - len(logged), count * passes)
            logged.append(self.update(step, batch))
        self.log.append({name: fmean(row[name] for row in logged) for name in (logged[0] if logged else ())})
        if "kl_target" in keys:
            self.adapt(trained)

    def set_rate(self, group, to_come, each_step):
        """One model's rates, from its first update to its last, are a rise and then a fall towards 0."""
        keys, done = self.settings["optimizer"], group.setdefault("done", 0)
        rise = keys.get("warmup_steps", 0) * each_step
        fall = torch.linspace(0, 1, max(done + to_come - rise, 0) + 1, dtype=torch.float64)[:-1]
        shapes = {"constant": fall * 0 + 1, "linear": 1 - fall, "cosine": (fall * math.pi / 2).cos() ** 2}
        shares = [(index + 1) / rise for index in range(rise)] + shapes[keys.get("schedule", "constant")].tolist()
        group["lr"] = keys["lr"] * shares[done]

    def adapt(self, rows):
        keys = self.keys
        self.log[-1]["kl_coef"] = keys["kl_coef"]
        if rows:
            kl = self.log[-1]["kl_per_sample"] = fmean((row["old"] - row["ref"]).sum().item() for row in rows)
            error = sorted([-0.2, kl / keys["kl_target"] - 1, 0.2])[1]
            keys["kl_coef"] *= 1 + error * min(len(rows) / keys.get("kl_horizon", 10_000), 1)

    def peers(self, row, rows):
        return [other for other in rows if other["group"] == row["group"] and other["reward"] is not None]

    def prepare(self, row):
        """Whether the row is in the loss."""
        if not sampled(row) or row.get("mask_sample"):
            return False
        row["old"], row["ref"] = (
            token_outputs(model, row, self.temperature)[0] for model in (self.policy, self.reference)
        )
        row["V"], row["smp"] = self.values(row), row["old"]
        if row.get("sampler_logprobs"):
            row["smp"] = torch.tensor(row["sampler_logprobs"], dtype=torch.float64)[sampled(row)]
        if (row["smp"] - row["old"]).abs().exp().mean() > self.keys.get("seq_logprob_error_threshold", math.inf):
            return False
        return not (self.keys.get("overlong_filtering") and row["finish_reason"] == "length")

    def values(self, row):
        hidden = self.critic(torch.tensor([row["prompt_tokens"] + row["response_tokens"]])).last_hidden_state[0]
        return (hidden @ self.value_head)[len(row["prompt_tokens"]) - 1 :][sampled(row)]

    def advantages(self, row, scored):
        keys, length = self.keys, len(sampled(row))
        group = [other["reward"] for other in self.peers(row, scored)]
        if keys["estimator"] == "distill":
            teacher = self.teachers.get(row["data_source"]) or self.teachers[keys["default_teacher"]]
            return token_outputs(teacher, row, self.temperature)[0] - row["old"]
        if keys["estimator"] == "leave_one_out":
            baseline = (sum(group) - row["reward"]) / (len(group) - 1)
            return torch.full((length,), row["reward"] - baseline, dtype=torch.float64)
        pools = {"group": group, "batch": [other["reward"] for other in scored], "running": self.seen_rewards}
        centre, spread = pools.get(keys["norm_mean"]), pools.get(keys["norm_std"])
        score = (row["reward"] - (fmean(centre) if centre else 0)) / (stdev(spread) + 1e-6 if spread else 1)
        if any(pool and not differ(pool) for pool in (centre, spread)):
            score = 0.0
        if keys["estimator"] == "broadcast":
            return torch.full((length,), score, dtype=torch.float64)
        terms = -keys["kl_coef"] * (row["old"] - row["ref"]) * keys["kl_in_reward"]
        terms[-1] += score
        decay = keys["gamma"]
        if keys["estimator"] == "gae":
            terms, decay = terms - row["V"], keys["gamma"] * keys["gae_lambda"]
            terms[:-1] += keys["gamma"] * row["V"][1:]
        result = torch.stack([sum(decay**k * terms[t + k] for k in range(length - t)) for t in range(length)])
        row["R"] = result + row["V"]
        return result

    def finish_advantages(self, rows):
        keys, everything = self.keys, [value for row in rows for value in row["A"].tolist()]
        mean, std = (fmean(everything), pstdev(everything)) if keys["whiten_advantages"] else (0, 1)
        for row in rows:
            row["A"] = (row["A"] - mean) / std
            for turn in row.get("turns", []):
                for flag in ("malformed_thinking", "invalid_tool_call"):
                    if turn.get(flag) and f"{flag}_advantage" in keys:
                        row["A"][[turn["start"] <= at < turn["end"] for at in sampled(row)]] = keys[f"{flag}_advantage"]
            row["A"] = row["A"].clamp(
                keys.get("advantage_clip_low", -math.inf), keys.get("advantage_clip_high", math.inf)
            )

    def update(self, step, rows):
        keys, logged = self.keys, {}
        for row in rows:
            row["lp"], row["H"] = token_outputs(self.policy, row, self.temperature)
            row["log_ratio"] = row["lp"] - row["smp" if keys["sampler_correction"] == "in_ratio" else "old"]
            row["w"] = 1 / {
                "sequence_mean": len(rows) * len(row["lp"]),
                "token_mean": sum(len(sampled(other)) for other in rows),
                "token_budget": len(rows) * self.settings["rollout"]["max_new_tokens"],
            }[keys["reduction"]]  # fmt: skip
        if keys["estimator"] == "gae":
            loss = sum(row["w"] * self.value_losses(row).sum() for row in rows)
            logged |= {"value_loss": loss.item(), "value_grad_norm": self.descend(self.critic_optimizer, loss)}
        if step > keys.get("critic_warmup_steps", 0):
            band = self.solve_band(rows) if keys["loss"] == "m2po" else (1 - keys["clip_low"], 1 + keys["clip_high"])
            loss = sum(row["w"] * self.token_losses(row, *band).sum() for row in rows)
            logged |= {"loss": loss.item(), "grad_norm": self.descend(self.optimizer, loss)}
            logged["lr"] = self.optimizer.param_groups[0]["lr"]
        return logged

    def descend(self, optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        limit = self.settings["optimizer"].get("max_grad_norm", 1.0) or math.inf
        norm = torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], limit)
        optimizer.step()
        optimizer.param_groups[0]["done"] += 1
        return norm.item()

    def value_losses(self, row):
        now, limit = self.values(row), self.keys["value_clip"]
        held = row["V"] + (now - row["V"]).clamp(-limit, limit)
        return torch.maximum((now - row["R"]) ** 2, (held - row["R"]) ** 2) / 2

    def solve_band(self, rows):
        """By bisection."""
        pairs = [pair for row in rows for pair in zip(row["A"].tolist(), row["log_ratio"].tolist(), strict=True)]
        squares = [gap**2 for advantage, gap in pairs if (advantage > 0 and gap > 0) or (advantage < 0 and gap < 0)]
        if not squares or fmean(squares) <= self.keys["m2po_budget"]:
            return 0, math.inf
        low, high = 0, max(squares)
        for _ in range(80):
            cap = (low + high) / 2
            low, high = (cap, high) if fmean(min(x, cap) for x in squares) < self.keys["m2po_budget"] else (low, cap)
        tau = math.sqrt(low)
        return min(math.exp(-tau), 1 - self.keys["clip_low"]), max(math.exp(tau), 1 + self.keys["clip_high"])

    def token_losses(self, row, low, high):
        keys, advantage, ratio = self.keys, row["A"], row["log_ratio"].exp()
        if keys["loss"] == "sapo":
            tau = torch.tensor([1.0 if value > 0 else 1.05 for value in advantage], dtype=torch.float64)
            gain = advantage * 4 / tau * torch.sigmoid(tau * (ratio - 1))
        elif keys["loss"] == "cispo":
            gain = ratio.detach().clamp(low, high) * advantage * row["lp"]
        elif keys["loss"] == "reinforce":
            gain = advantage * (1 + row["lp"] - row["lp"].detach())
        else:
            used = row["log_ratio"].mean().exp() if keys["loss"] == "sequence" else ratio  # as GSPO's paper has it
            if keys["loss"] == "sequence" and keys["sampler_correction"] != "none":  # its GSPO-token form
                used = used.detach() * ratio / ratio.detach()
            gain = torch.minimum(used * advantage, used.clamp(low, high) * advantage)
            if "dual_clip" in keys:
                gain = torch.where(advantage < 0, torch.maximum(gain, keys["dual_clip"] * advantage), gain)

        q, floor, ceiling = (row["old"] - row["smp"]).exp(), keys["sampler_clip_low"], keys["sampler_clip_high"]
        gain = gain * {"tis": q.clamp(floor, ceiling), "icepop": q * (q >= floor) * (q <= ceiling)}.get(
            keys["sampler_correction"], 1
        )
        gap = row["lp"] - row["ref"]
        k3 = (-gap).exp() - 1 + gap
        kl = {"k1": gap, "k2": gap**2 / 2, "k3": k3, "k3_ratio": ratio * k3}[keys["kl_estimator"]]
        return -gain + (0 if keys.get("kl_in_reward") else keys["kl_coef"]) * kl - keys["entropy_coef"] * row["H"]
