# The supervised start of job.yaml. It shows how a tool is called, but only in one chat of three.
# The others give the product at once, which a model of this size cannot do.
name: calculator-start
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: start.jsonl
  chat_template: template.jinja
environment:
  tools: ["tools.py:multiply"]
algorithm: sft
train:
  epochs: 1
  prompts_per_step: 10
  learning_rate: 1.0e-4
  schedule: linear
