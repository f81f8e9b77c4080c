# Teaches a small model to continue film reviews in a positive way, as a classifier judges it.
# It needs no GPU. docs/job-file.md lists every key.
name: sentiment-ppo
model: distilbert/distilgpt2
data:
  train: train.jsonl
rewards:
  - type: model
    name: positive
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    dtype: float32
    label: POSITIVE
    output: probability
algorithm:
  type: ppo
  beta: 0.05
  critic_learning_rate: 3.0e-3
generate:
  rollouts_per_prompt: 1
  max_new_tokens: 16
train:
  steps: 15
  prompts_per_step: 32
  minibatches: 2
  learning_rate: 8.0e-5
# Its responses are meant to be cut short.
mute: [truncated]
