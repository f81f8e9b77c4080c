"""Plays a made-up episode through the chat template, to see what that does to tools and history."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollq.pipeline.data.conversation import Conversation
from rollq.pipeline.data.dataset import Dataset
from rollq.pipeline.data.demonstration import Demonstration
from rollq.pipeline.data.segments import texts_of_turn
from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.data.turns import Message
from rollq.pipeline.engines.interface import Response
from rollq.pipeline.episodes.episode import Rules, Task, task_of
from rollq.pipeline.episodes.history import History
from rollq.pipeline.inputs import Inputs
from rollq.schemas.errors import InputError

# The start of the kind of each note.
KIND = "episode_"
# Offered in place of an agent's tools, which are only known once it runs.
ANY_TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Looks a word up.",
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "The word."}},
            "required": ["word"],
        },
    },
}
ARGUMENTS: dict[str, object] = {
    "integer": 2,
    "number": 2,
    "boolean": True,
    "array": [],
    "object": {},
}
REASONING = "I will think first."
RESULT = "(the tool's result)"
ANSWER = "(the model's answer)"
OBSERVATION = "(what the environment says next)"


@dataclass
class TrialEpisode:
    """A made-up episode, and what it has shown of the chat template."""

    history: History
    # What keeps tools from working, and what else the user should know, by kind.
    faults: list[str] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)


def check_episodes(inputs: Inputs) -> None:
    """Refuses a chat template with which the job's tools cannot work, and notes its quirks."""
    job = inputs.job
    assert job.episodes
    trial = trial_episode(first_task(inputs, Tokenizer(job, inputs.model_folder)))
    if trial.faults and not job.episodes.agent:
        raise InputError(trial.faults[0])
    if trial.faults:
        trial.notes["agent_tools"] = trial.faults[0]
    if job.episodes.agent:
        for kind in trial.notes.keys() & {"agent_tools", "tools_dropped"}:
            trial.notes[kind] += " An agent without tools needs no change."
    findings = inputs.read_findings()
    # A branch may have another template than the job whose findings it has.
    kept = {kind: note for kind, note in findings.notes.items() if not kind.startswith(KIND)}
    findings.notes = kept | {KIND + kind: note for kind, note in trial.notes.items()}
    inputs.write_findings(findings)


def first_task(inputs: Inputs, tokenizer: Tokenizer) -> Task:
    """Returns an episode on the first training row."""
    if not tokenizer.is_chat:
        raise InputError(
            "environment: turns need a chat template. Set data.prompt_format=chat, with "
            "data.chat_template if the model has none."
        )
    rules = Rules(inputs.job, tokenizer, inputs.columns)
    return task_of(rules, Dataset(inputs.train_file)[0], seed_step=1, group=0, finished_steps=0)


def trial_episode(task: Task, messages: list[Message] | None = None) -> TrialEpisode:
    """Makes up the turns that the job's episodes may have, after its first messages or these."""
    environment = task.rules.environment
    script = _Script(task, messages or task.opening.messages)
    if script.tools:
        try:
            script.call_a_tool()
        except InputError as error:
            script.trial.faults.append(str(error))
            return script.trial
    script.take_turn({"role": "assistant", "content": ANSWER})
    # An environment without tools of its own answers in the user's turn.
    if environment.may_give_reward and len(environment.tool_schemas) == len(environment.tools):
        script.messages.append({"role": "user", "content": OBSERVATION})
        script.take_turn({"role": "assistant", "content": ANSWER}, after="a user's turn")
    return script.trial


class _Script:
    """Writes the policy's turns as the chat template would, and adds them as sampled ones are."""

    def __init__(self, task: Task, messages: list[Message]) -> None:
        self._rules = rules = task.rules
        self.messages = list(messages)
        self._variables = task.variables | (
            {"tools": [ANY_TOOL]} if rules.environment.agent else {}
        )
        self.tools: list[Any] = self._variables.get("tools", rules.environment.tool_schemas)
        self.trial = TrialEpisode(History(rules.renderer))

    def call_a_tool(self) -> None:
        """Adds a call and its result, or raises if one of the two is lost."""
        function = self.tools[0].get("function", self.tools[0])
        parameters = (function.get("parameters") or {}).get("properties") or {}
        arguments = {
            name: ARGUMENTS.get(str(one.get("type")), "text") for name, one in parameters.items()
        }
        call = {"name": function["name"], "arguments": arguments}
        self._note_hidden_tools()
        written = [{"type": "function", "function": call}]
        read = self.take_turn({"role": "assistant", "content": "", "tool_calls": written})
        if [one["function"]["name"] for one in read.get("tool_calls", [])] != [call["name"]]:
            raise InputError(
                "environment.response_template: the model's tool calls cannot be read in the form "
                f"that its chat template writes: {read['content']!r}. Set it to a response "
                "template for that form."
            )
        self.messages.append({"role": "tool", "name": call["name"], "content": RESULT})
        if RESULT not in self._rules.renderer.text(self.messages, self._variables, opens_turn=True):
            raise InputError(
                "data.chat_template: the chat template leaves out the results of tools, so the "
                "model would never read them. Set it to one that has a `tool` role."
            )

    def take_turn(self, message: Message, after: str = "a tool's result") -> Message:
        """Adds a turn, and returns it as it is read back."""
        rules = self._rules
        history = self.trial.history
        prompt = history.prompt(list(self.messages), self._variables)
        if history.segments and prompt.segment is None:
            self.trial.notes[f"rewrites_{len(history.segments)}"] = (
                f"The chat template rewrites earlier turns after {after}. Such a turn starts a new "
                "segment, for which the rewritten part runs again; episode/segments_mean counts "
                "them. Training stays exact."
            )
        ids = rules.tokenizer.ids_after(prompt.text, self._written(message, prompt.text))
        read, _ = rules.parser.parse(prompt.text, ids, self.tools, is_cut_off=False)
        response = Response(np.array(ids, np.int32), np.zeros(len(ids), np.float32), "stop")
        history.add(prompt, response, read)
        self.messages.append(read)
        return read

    def _written(self, message: Message, prompt: str) -> str:
        """Returns a turn as the model would write it after a prompt, with reasoning if it does."""
        tokenizer = self._rules.tokenizer
        has_thought = prompt.rstrip().endswith("</think>")
        thought = {} if has_thought else {"reasoning_content": REASONING}
        messages = [*self.messages, message | thought]
        conversation = Conversation(self.messages, variables=self._variables)
        place = len(self.messages)
        try:
            _, text = texts_of_turn(
                Demonstration(conversation, messages, [place], None), place, tokenizer
            )
        except InputError:
            if "tool_calls" not in message or self._rules.parser.has_template:
                raise
            # The template leaves calls out, so the prompt must teach the commonest form.
            call = json.dumps(message["tool_calls"][0]["function"])
            text = f"<tool_call>\n{call}\n</tool_call>{tokenizer.end_of_turn}"
        if prompt.rstrip().endswith("<think>") and "</think>" not in text:
            return f"{REASONING}\n</think>\n\n{text}"
        return text

    def _note_hidden_tools(self) -> None:
        rendered = self._rules.renderer.text(self.messages, self._variables, opens_turn=True)
        names = [tool.get("function", tool)["name"] for tool in self.tools]
        if not all(name in rendered for name in names):
            self.trial.notes["tools_dropped"] = (
                "data.chat_template: the chat template drops the tools, so the model is not told "
                "of them. Set it to one that shows `tools`, or describe them in "
                'data.system_prompt, with the form <tool_call>{"name": …, "arguments": {…}}'
                "</tool_call>."
            )
