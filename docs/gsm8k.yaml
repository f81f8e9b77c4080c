# GRPO on GSM8K, sized for one GPU of 80 GB. The settings are untuned: see gpus.md.
# Put train.jsonl and test.jsonl from github.com/openai/grade-school-math beside this file.
name: gsm8k
model: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: train.jsonl
  eval: test.jsonl
  prompt_column: question
  system_prompt: 'Work step by step, and end with a line "#### " and the number.'
  max_prompt_tokens: 512
rewards:
  - {type: math, answer_column: answer}
algorithm:
  type: grpo
  epsilon_high: 0.28
  overlong_filter: true
generate:
  engine: vllm
  rollouts_per_prompt: 8
  max_new_tokens: 512
  prompts_per_batch: 64
  micro_batch_size: 512
train:
  steps: 200
  prompts_per_step: 64
  minibatches: 2
  learning_rate: 1.0e-6
  warmup_steps: 10
eval:
  every: 20
  temperature: 0
