"""A tiny model that calls tools, jobs for it, and an engine that says what a test wants."""

import json
import textwrap

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from rollq.pipeline.data.tokenizer import Tokenizer as JobTokenizer
from rollq.pipeline.engines.interface import Response
from rollq.pipeline.system.memory import Budget
from tests.drivers import Stages
from tests.tiny import make_model, python_reward, write_job

END = "<|end|>"
# The template writes these with other spaces, so rendering a turn again would change its ids.
ADD = '<tool_call>{"name":"add","arguments":{"a":1,"b":2}}</tool_call>'
UNKNOWN = '<tool_call>{"name":"nothing"}</tool_call>'
# How much likelier than other tokens the model finds each of these.
FAVOURED = {END: 10.5, ADD: 10.0, UNKNOWN: 8.5, "a": 10.0, "b": 9.5, "</think>": 9.0}

TEMPLATE = """
{%- if tools %}<|start|>tools:{% for tool in tools %} {{ tool.function.name }}{% endfor %}<|end|>
{% endif %}
{%- for message in messages %}<|start|>{{ message.role }}:
{%- if message.reasoning_content and SHOWS %}{{ message.reasoning_content }}</think>{% endif %}
{{- message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>
{%- endfor -%}
<|end|>
{% endfor %}{% if add_generation_prompt %}<|start|>assistant:{% endif %}
""".strip()
KEEPING = TEMPLATE.replace("SHOWS", "true")
# As Qwen3's does, it drops the reasoning of earlier turns.
REWRITING = TEMPLATE.replace("SHOWS", "loop.last")

TOOLS = '''
def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One number.
        b: Another.
    """
    return a + b

def share_of_a(completions, **unused):
    return [completion.count("a") + len(completion) / 100 for completion in completions]
'''


def make_caller(folder, model_type="llama", **changes):
    """Saves a model with a token for every byte, which mostly writes the FAVOURED tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = ["<|start|>", END, *alphabet]
    inner = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner,
        eos_token=END,
        extra_special_tokens=["<|start|>"],
        chat_template=KEEPING,
    )
    tokenizer.add_tokens([ADD, UNKNOWN, "</think>"])
    shape = {"max_position_embeddings": 1024, "tie_word_embeddings": False}
    make_model(folder, model_type, vocab_size=len(tokenizer), **changes | shape)
    model = AutoModelForCausalLM.from_pretrained(folder)
    width = model.config.hidden_size
    with torch.no_grad():
        # The first feature is large for every token, and so acts as a bias of the head.
        model.get_input_embeddings().weight[:, 0] = width
        head = model.get_output_embeddings().weight
        head[:, 0] = 0
        for token, logit in FAVOURED.items():
            head[tokenizer.convert_tokens_to_ids(token), 0] = logit / width**0.5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def episode_job(folder, model, code="", rows=None, environment=None, **sections):
    """Writes a job whose code is TOOLS and `code`. By default it has the tool `add`."""
    defaults = {
        "environment": {"max_turns": 4} | (environment or {"tools": ["rewards.py:add"]}),
        "rewards": [python_reward("share_of_a")],
        "generate": {"max_new_tokens": 200},
        "train": {"prompts_per_step": 2, "steps": 1, "learning_rate": 1e-3},
    }
    for name, value in sections.items():
        defaults[name] = defaults.get(name, {}) | value if isinstance(value, dict) else value
    return write_job(folder, model, rows, TOOLS + textwrap.dedent(code), **defaults)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Scripted:
    """An engine whose turns come from `script`, which is given the text of each prompt."""

    wants_more = False

    def __init__(self, tokenizer, script):
        self._tokenizer = tokenizer
        self._script = script
        self.budget = Budget(8)
        self.prompts = []

    def start(self, version, sampling):
        self._requests = []

    def add(self, request):
        self._requests.append(request)

    def take(self):
        requests, self._requests = self._requests, []
        return {request: self._respond(request) for request in requests}

    def _respond(self, request):
        self.prompts.append(self._tokenizer.text_of(request.prompt_ids.tolist()))
        text = self._script(self.prompts[-1]) + END
        for stop in filter(text.__contains__, request.stop):
            text = "".join(text.partition(stop)[:2])
        ids = self._tokenizer.ids_of(text)
        kept = np.array(ids[: request.max_new_tokens], np.int32)
        reason = "stop" if len(kept) == len(ids) else "length"
        return Response(kept, np.full(len(kept), -1, np.float32), reason)


def in_turn(*turns):
    """Returns a script that says these turns in order, and then the last again."""
    return lambda prompt: turns[min(prompt.count("assistant:"), len(turns)) - 1]


class Played:
    """The first batch of a job, as the reward stage leaves it, with a script for a policy."""

    def __init__(self, job_file, script, *overrides):
        small = ["train.prompts_per_step=1", "generate.rollouts_per_prompt=2"]
        stages = Stages(job_file, *small, *overrides)
        self.job, self.report = stages.job, stages.report
        self.tokenizer = JobTokenizer(stages.job, stages.inputs.model_folder)
        self.engine = stages.job_stages.engine = Scripted(self.tokenizer, script)
        with stages.job_stages:
            self.batch = stages.reward(stages.generate())
        self.rollouts = self.batch.to_pylist()
        for rollout in self.rollouts:
            rollout |= {name: json.loads(rollout[name]) for name in ("messages", "episode")}
        self.first = self.rollouts[0]

    def said(self, role):
        return [one["content"] for one in self.first["messages"] if one["role"] == role]
