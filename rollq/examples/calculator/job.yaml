# Teaches a small chat model to use a tool for the products that it would get wrong.
# It needs no GPU. docs/agents.md explains it, and docs/job-file.md lists every key.
name: calculator
model: job:start.yaml
data:
  train: train.jsonl
  eval: eval.jsonl
  chat_template: template.jinja
environment:
  tools: ["tools.py:multiply"]
  max_turns: 2
rewards:
  - {type: exact, extract: '(\d+)'}
generate:
  rollouts_per_prompt: 8
  max_new_tokens: 72
train:
  steps: 10
  prompts_per_step: 4
  learning_rate: 1.0e-5
eval:
  every: 10
# Once it has learnt the one right way, it is meant to keep to it.
mute: [entropy_collapse, equal_rewards]
