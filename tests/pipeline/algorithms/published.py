"""Each algorithm's objective as its paper states it, negated, one token at a time.

A rollout has `new`, `old` and `ref` log-probs by token, a `reward` and a `group`.
"""

import operator

import torch

from tests.oracle import clipped, group_advantages, grpo_token_loss, mean, whitened


def groups_of(rollouts):
    return [[r for r in rollouts if r.group == group] for group in {r.group for r in rollouts}]


def standardised(rollouts, reward=lambda rollout: rollout.reward):
    for group in groups_of(rollouts):
        yield from zip(group, group_advantages([reward(r) for r in group]), strict=True)


def ratios(rollout):
    return [torch.exp(new - old) for new, old in zip(rollout.new, rollout.old, strict=True)]


def kls(rollout):
    return [old - ref for old, ref in zip(rollout.old, rollout.ref, strict=True)]


def grpo_by_sequence(rollouts, beta):
    """DeepSeekMath."""
    return mean(
        mean(grpo_token_loss(*token, a, beta) for token in zip(r.new, r.old, r.ref, strict=True))
        for r, a in standardised(rollouts)
    )


def grpo_with_importance_weights(rollouts, cap):
    return -mean(
        min(cap, torch.tensor(old - sampler).exp()) * clipped(ratio, a, 0.2, 0.2)
        for r, a in standardised(rollouts)
        for ratio, old, sampler in zip(ratios(r), r.old, r.sampler, strict=True)
    )


def grpo_with_entropy_bonus(rollouts, bonus):
    """Equation 9 of PPO's paper, with GRPO's advantage. Rollouts also have `entropies` now."""
    return -mean(
        clipped(ratio, a, 0.2, 0.2) + bonus * entropy
        for r, a in standardised(rollouts)
        for ratio, entropy in zip(ratios(r), r.entropies, strict=True)
    )


def gdpo(rollouts, weights):
    """Rollouts also have a `score_NAME` for each name in `weights`."""
    sums = {id(r): 0.0 for r in rollouts}
    for name, weight in weights.items():
        for r, a in standardised(rollouts, operator.attrgetter(f"score_{name}")):
            sums[id(r)] += weight * a
    advantages = group_advantages([sums[id(r)] for r in rollouts])
    return -mean(
        clipped(ratio, a, 0.2, 0.2)
        for r, a in zip(rollouts, advantages, strict=True)
        for ratio in ratios(r)
    )


def distillation(rollouts, weight, with_rewards):
    """Thinking Machines' on-policy distillation. Rollouts also have `teacher_logprobs`."""
    pairs = standardised(rollouts) if with_rewards else [(r, 0.0) for r in rollouts]
    return -mean(
        clipped(ratio, a - weight * (old - teacher), 0.2, 0.2)
        for r, a in pairs
        for ratio, old, teacher in zip(ratios(r), r.old, r.teacher_logprobs, strict=True)
    )


def dr_grpo(rollouts, max_tokens):
    return -mean(
        sum(clipped(x, r.reward - mean(o.reward for o in group), 0.2, 0.2) for x in ratios(r))
        / max_tokens
        for group in groups_of(rollouts)
        for r in group
    )


def dapo(rollouts, max_tokens, cache):
    def shaped(r):
        within = len(r.old) <= max_tokens - cache
        return r.reward + (0 if within else ((max_tokens - cache) - len(r.old)) / cache)

    kept = [r for group in groups_of(rollouts) if len({o.reward for o in group}) > 1 for r in group]
    return -mean(clipped(x, a, 0.2, 0.28) for r, a in standardised(kept, shaped) for x in ratios(r))


def gspo(rollouts, low, high):
    return -mean(
        clipped(torch.stack(ratios(r)).prod() ** (1 / len(r.old)), a, low, high)
        for r, a in standardised(rollouts)
    )


def cispo(rollouts, low, high):
    """MiniMax-M1."""
    return -mean(
        torch.clip(x, 1 - low, 1 + high).detach() * a * new
        for r, a in standardised(rollouts)
        for x, new in zip(ratios(r), r.new, strict=True)
    )


def rloo(rollouts, beta):
    """With PPO's clipping of the whole response's ratio, which is 1 in the paper."""

    def reward(r):
        return r.reward - beta * sum(kls(r))

    return -mean(
        clipped(
            torch.stack(ratios(r)).prod(),
            reward(r) - mean(reward(other) for other in group if other is not r),
            0.2,
            0.2,
        )
        for group in groups_of(rollouts)
        for r in group
    )


def reinforce_pp(rollouts, beta):
    returns = [[r.reward - beta * sum(kls(r)[t:]) for t in range(len(r.old))] for r in rollouts]
    return -mean(
        clipped(x, a, 0.2, 0.2)
        for r, row in zip(rollouts, whitened(returns), strict=True)
        for x, a in zip(ratios(r), row, strict=True)
    )


def ppo(rollouts, beta, gamma, lam, value_clip, value_weight):
    """Rollouts also have `values` now and `old_values`."""
    advantages = []
    for r in rollouts:
        rewards = [-beta * kl for kl in kls(r)]
        rewards[-1] += r.reward
        v = [*r.old_values, 0.0]
        deltas = [rewards[t] + gamma * v[t + 1] - v[t] for t in range(len(rewards))]
        advantages.append(
            [
                sum((gamma * lam) ** n * d for n, d in enumerate(deltas[t:]))
                for t in range(len(v) - 1)
            ]
        )
    terms = []
    for r, raw, white in zip(rollouts, advantages, whitened(advantages), strict=True):
        for x, value, old, a, w in zip(ratios(r), r.values, r.old_values, raw, white, strict=True):
            near = torch.clip(value, old - value_clip, old + value_clip)
            value_loss = torch.max((value - (a + old)) ** 2, (near - (a + old)) ** 2) / 2
            terms.append(-clipped(x, w, 0.2, 0.2) + value_weight * value_loss)
    return mean(terms)


def online_dpo(rollouts, beta, ipo=False, nll=0.0, normalise=False):
    def log_ratio(r):
        return (sum(r.new) - sum(r.ref)) / (len(r.ref) if normalise else 1)

    terms = []
    for group in groups_of(rollouts):
        best, worst = (pick(group, key=lambda r: r.reward) for pick in (max, min))
        if best.reward > worst.reward:
            h = log_ratio(best) - log_ratio(worst)
            loss = (h - 1 / (2 * beta)) ** 2 if ipo else -torch.log(torch.sigmoid(beta * h))
            terms.append(loss - nll * mean(best.new))
    return mean(terms)
