# Teaches a small model to continue film reviews in a positive way, as a classifier judges it.
# It needs no GPU. docs/job-file.md lists every key.
name: sentiment-dpo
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
  type: online_dpo
  beta: 0.1
generate:
  rollouts_per_prompt: 2
  max_new_tokens: 16
train:
  steps: 17
  prompts_per_step: 16
  learning_rate: 6.0e-5
# Its responses are meant to be cut short.
mute: [truncated]
