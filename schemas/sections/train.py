"""A job file's `train` section."""

from typing import Annotated, Literal

from pydantic import Field

from rollq.schemas.sections.section import Section

# What `micro_batch_tokens: auto` means.
CPU_MICRO_BATCH_TOKENS = 1024
GPU_MICRO_BATCH_TOKENS = 16384


class TrainConfig(Section):
    """The length of training, its batch sizes and the AdamW optimiser."""

    steps: int = Field(
        100,
        ge=0,
        description="The number of training steps. Each samples responses, scores them, computes "
        "their log-probs and updates the policy. With 0 the job only evaluates, as those of "
        "`rollq eval` do.",
    )
    epochs: float | None = Field(
        None,
        gt=0,
        description="The length of training in passes over the training rows, in place of "
        "`steps`. It is turned into steps at submit, rounded up.",
    )
    prompts_per_step: int = Field(
        8,
        ge=1,
        description="Prompts in one training step (the train batch size). Each gets "
        "`generate.rollouts_per_prompt` responses.",
    )
    passes: int = Field(
        1,
        ge=1,
        description="How many times the update goes over a step's rollouts (PPO epochs, or "
        "iterations).",
    )
    minibatches: int = Field(
        1,
        ge=1,
        description="Optimiser updates in each pass over a step's rollouts. A prompt's rollouts "
        "always stay in one minibatch.",
    )
    staleness: int = Field(
        0,
        ge=0,
        description="How many steps sampling may run ahead of training (asynchronous, off-policy "
        "RL). Step s is sampled by version max(0, s - 1 - `staleness`) of the weights, so 0 is "
        "on-policy.",
    )
    recompute: Literal["auto", "separate"] = Field(
        "auto",
        description="Where the old log-probs are recomputed. With `auto`, a job whose step is one "
        "on-policy update takes them from the forward pass that it trains on, which saves a pass "
        "and lets training overlap sampling. `separate` always gives them a pass of their own, on "
        "the workers that serve logprob.",
    )
    learning_rate: float = Field(
        1e-6, ge=0, description="The policy's peak learning rate, for AdamW."
    )
    schedule: Literal["constant", "linear", "cosine"] = Field(
        "constant",
        description="The learning rate schedule after warm-up. `constant` stays at the peak, and "
        "`linear` and `cosine` fall toward 0 at the end. The rate changes once a step.",
    )
    warmup_steps: int = Field(
        0,
        ge=0,
        description="Steps over which the learning rate rises linearly to its peak. 0 is no "
        "warm-up.",
    )
    warmup_fraction: float | None = Field(
        None,
        ge=0,
        le=1,
        description="The warm-up ratio: the share of the steps over which the learning rate "
        "rises, in place of `warmup_steps`. It is turned into steps at submit, rounded up.",
    )
    adam_beta1: float = Field(
        0.9, ge=0, lt=1, description="AdamW's β1: the decay of its running mean of the gradient."
    )
    adam_beta2: float = Field(
        0.999,
        ge=0,
        lt=1,
        description="AdamW's β2: the decay of its running mean of the squared gradient.",
    )
    adam_epsilon: float = Field(
        1e-8, gt=0, description="AdamW's ε, which is added to the denominator of its update."
    )
    weight_decay: float = Field(
        0.0,
        ge=0,
        description="AdamW's weight decay. It applies to weight matrices, not to biases and norms.",
    )
    max_grad_norm: float = Field(
        1.0,
        ge=0,
        description="Gradient clipping: a gradient with a larger norm is scaled down to this "
        "norm. 0 turns clipping off.",
    )
    rounding: Literal["unbiased", "nearest"] = Field(
        "unbiased",
        description="How a bfloat16 job rounds its float32 master weights. With `unbiased` it "
        "learns as fast as in float32. With `nearest`, as in most other trainers, a weight does "
        "not change until its updates add up to half a bfloat16 step, so small learning rates "
        "act more slowly.",
    )
    micro_batch_tokens: Annotated[int, Field(ge=1)] | Literal["auto"] = Field(
        "auto",
        description="The most tokens in one forward pass of the logprob and update stages, with a "
        "shared prompt counted once on the fast path. A longer rollout runs alone. Gradient "
        "accumulation covers the rest, so this sets memory use and not the batch size. "
        f"It is halved when memory runs out. `auto` is {GPU_MICRO_BATCH_TOKENS} on a GPU and "
        f"{CPU_MICRO_BATCH_TOKENS} on a CPU.",
    )
    activation_checkpointing: bool | Literal["auto"] = Field(
        "auto",
        description="Gradient checkpointing: the update keeps only each layer's input, and runs "
        "the layer again in the backward pass. That takes less memory and a third more "
        "arithmetic, with the same result. `auto` turns it on if the activations are estimated "
        "not to fit, or once memory runs out.",
    )
