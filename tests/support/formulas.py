"""The objectives from their definitions, in float64, on whole responses. It shares no code."""

import statistics

import torch


def logprobs_and_entropy(logits, targets, temperature=1.0):
    everything = (logits / temperature).log_softmax(-1)
    chosen = everything.gather(-1, torch.as_tensor(targets, dtype=torch.long)[:, None])[:, 0]
    return chosen, -(everything.exp() * everything).sum(-1)


def advantages_of(rewards, groups):
    def among(reward, others):
        return (
            (reward - statistics.mean(others)) / (statistics.stdev(others) + 1e-6) if len(others) > 1 else 0.0
        )

    pairs = list(zip(rewards, groups, strict=True))
    return [among(reward, [r for r, g in pairs if g == group]) for reward, group in pairs]


def metrics_of(
    samples,
    objective="lm",
    reduction="token",
    clip_low=0.2,
    clip_high=0.2,
    dual_clip=None,
    kl_coef=0.0,
    kl_estimator="k3",
    entropy_coef=0.0,
):
    """A sample has `logprobs` and `entropy`, and may have the fields of a rollout."""
    parts = {name: [] for name in ("policy", "kl", "entropy", "clipped", "abs_log_ratio")}
    for sample in samples:
        kept = torch.as_tensor(sample.get("loss_mask", [1] * len(sample["logprobs"]))).bool()
        new = sample["logprobs"][kept]
        old, ref = (
            torch.as_tensor(sample[name], dtype=torch.float64)[kept] if name in sample else new.detach()
            for name in ("old_logprobs", "ref_logprobs")
        )
        policy = unclipped = -new
        if objective != "lm":
            advantage = torch.as_tensor(sample["advantage"], dtype=torch.float64).expand(len(kept))[kept]
            ratio = ((new - old).mean().expand(len(new)) if objective == "gspo" else new - old).exp()
            unclipped = -ratio * advantage
            policy = torch.maximum(unclipped, -ratio.clamp(1 - clip_low, 1 + clip_high) * advantage)
            if dual_clip:
                policy = torch.where(advantage < 0, torch.minimum(policy, -dual_clip * advantage), policy)
        k = new - ref
        parts["policy"].append(policy)
        parts["kl"].append({"k1": k, "k2": k**2 / 2, "k3": (-k).exp() - 1 + k}[kl_estimator])
        parts["entropy"].append(sample["entropy"][kept])
        parts["clipped"].append((policy != unclipped).double())
        parts["abs_log_ratio"].append((new - old).abs())

    def mean(values):
        if reduction == "token":
            return torch.cat(values).sum() / max(sum(map(len, values)), 1)
        return sum(each.sum() / max(len(each), 1) for each in values) / len(values)

    means = {name: mean(values) for name, values in parts.items()}
    return means | {"total": means["policy"] + kl_coef * means["kl"] - entropy_coef * means["entropy"]}
