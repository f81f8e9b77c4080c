"""Slow and obvious computations, which share no code with rollq."""

import torch
from transformers import AutoModelForCausalLM


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


def distributions(model, prompt, response, temperature=1.0):
    """Log-probs over the vocabulary before each response token, from one forward pass."""
    logits = model(torch.tensor([prompt + response])).logits[0].double()
    return (logits[len(prompt) - 1 : -1] / temperature).log_softmax(-1)


def logprobs(model, prompt, response, temperature=1.0):
    table = distributions(model, prompt, response, temperature)
    return torch.stack([table[place, token] for place, token in enumerate(response)])


def entropy(model, prompt, response, temperature=1.0):
    table = distributions(model, prompt, response, temperature)
    return torch.distributions.Categorical(logits=table).entropy()


def group_advantages(rewards):
    rewards = torch.tensor(rewards, dtype=torch.float64)
    return ((rewards - rewards.mean()) / (rewards.std() + 1e-4)).tolist()


def grpo_token_loss(new, old, reference, advantage, beta=0.0, low=0.2, high=0.2):
    """One token's term of equations 3 and 4 in DeepSeekMath, negated."""
    ratio = torch.exp(new - old)
    surrogate = torch.min(ratio * advantage, torch.clip(ratio, 1 - low, 1 + high) * advantage)
    kl = torch.exp(reference - new) - (reference - new) - 1 if beta else 0.0
    return -(surrogate - beta * kl)


def clipped(ratio, advantage, low, high):
    return torch.min(ratio * advantage, torch.clip(ratio, 1 - low, 1 + high) * advantage)


def mean(values):
    values = list(values)
    return sum(values) / len(values)


def whitened(rows):
    values = torch.tensor([value for row in rows for value in row], dtype=torch.float64)
    return [
        [(value - values.mean()) / (values.var() + 1e-8).sqrt() for value in row] for row in rows
    ]
