# Teaches a small chat model to give the sum of two numbers within 16 tokens.
# It needs no GPU. docs/job-file.md lists every key.
name: arithmetic
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
rewards:
  - {type: python, function: "rewards.py:correct"}
algorithm:
  type: grpo
generate:
  rollouts_per_prompt: 8
  max_new_tokens: 16
train:
  steps: 20
  prompts_per_step: 4
  learning_rate: 1.0e-5
# Its responses are meant to be cut short.
mute: [truncated]
