"""A job file's `environment` section."""

from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, JsonValue, model_validator

from rollq.schemas.sections.section import CodeName, Section

# The built-in tool, which runs code in the sandbox.
PYTHON_TOOL = "python"


class EnvironmentConfig(Section):
    """What the policy acts on over several turns: tools, an environment class, or an agent."""

    model_config = ConfigDict(serialize_by_alias=True)

    tools: list[Literal["python"] | CodeName] = Field(
        [],
        description="The tools that the model may call. Each is a function with type hints and a "
        "docstring, as `file.py:name` or `module:name`, or `python` for the built-in tool that "
        "runs code in the sandbox.",
    )
    class_name: CodeName | None = Field(
        None,
        alias="class",
        description="The environment's class, of which each rollout gets an instance: one whose "
        "public methods are tools, as in TRL, or one with `reset` and `step`.",
    )
    agent: CodeName | None = Field(
        None,
        description="An agent that runs each episode itself through an OpenAI-compatible API: a "
        "function `solve(row, base_url, api_key)`, which may return a reward.",
    )
    kwargs: dict[str, JsonValue] = Field(
        {},
        description="Keyword arguments for the constructor of the environment's class, or for "
        "every call of the agent.",
    )
    include: list[str] = Field(
        [],
        description="Glob patterns of the files that the environment's code reads, beside the "
        "file of its agent, its class or else its first tool. They are copied at submit.",
    )
    max_turns: int = Field(
        8, ge=1, description="The most turns of the model in one episode, with its final answer."
    )
    max_result_characters: int = Field(
        10_000,
        ge=100,
        description="The most characters in a tool's result or an observation. A longer one loses "
        "its middle.",
    )
    timeout_seconds: float = Field(
        60.0,
        gt=0,
        le=86400,
        description="Seconds that one call of a tool or of the environment may take, and that an "
        "agent may work between two calls of the model.",
    )
    concurrency: int = Field(
        128,
        ge=1,
        le=512,
        description="The most episodes that one worker runs at once, each in a process of its own.",
    )
    max_failed_fraction: float = Field(
        0.5,
        ge=0,
        le=1,
        description="The job pauses if the environment crashes in more than this share, from 0 to "
        "1, of a step's episodes. At 1 it never pauses for that.",
    )
    response_template: dict[str, JsonValue] | None = Field(
        None,
        description="How the model writes tool calls, as a response template of transformers. By "
        "default the tokenizer's own, or else the common formats.",
    )
    tool_schemas: list[dict[str, Any]] = Field(
        [],
        description="The JSON schemas of the tools, as the chat template is given them. They are "
        "made from the code at submit, and replace any that are written here.",
    )

    @model_validator(mode="after")
    def _check_that_it_names_one_kind(self) -> Self:
        if not (self.tools or self.class_name or self.agent):
            raise ValueError("it names nothing to act on. Add tools, a class or an agent")
        if self.agent and (self.tools or self.class_name):
            raise ValueError("an agent brings its own tools. Remove `tools` and `class`")
        if self.kwargs and not (self.class_name or self.agent):
            raise ValueError("`kwargs` are for a class or an agent, and there is none. Remove them")
        return self

    @property
    def may_give_reward(self) -> bool:
        return bool(self.class_name or self.agent)

    @property
    def tool_names(self) -> list[str]:
        return [schema["function"]["name"] for schema in self.tool_schemas]

    @property
    def code_names(self) -> dict[str, str]:
        """The `file.py:name` or `module:name` of each piece of its code, by its key."""
        names = {"agent": self.agent, "class": self.class_name}
        names |= {f"tools.{index}": tool for index, tool in enumerate(self.tools)}
        return {
            f"environment.{key}": name
            for key, name in names.items()
            if name and name != PYTHON_TOOL
        }
