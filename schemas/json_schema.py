"""The job file as a JSON Schema, with which an editor completes and checks it."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from rollq.schemas.job import Job
from rollq.schemas.job_file import SHORT_FORMS
from rollq.schemas.sections.algorithms.grpo import PRESETS

SCHEMA_FILE = "job.schema.json"
# The first line of a job file, which ties it to the schema beside it.
MODELINE = f"# yaml-language-server: $schema={SCHEMA_FILE}\n"
CODE_PATTERN = r"^.+:\w+$"


class _ForEditors(GenerateJsonSchema):
    """A schema generator that leaves out the titles of keys, which only repeat their names."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def job_schema() -> str:
    """Returns the JSON Schema of a job file, as text."""
    generated = Job.model_json_schema(schema_generator=_ForEditors)
    schema = {"$schema": _ForEditors.schema_dialect, **generated, "title": "A rollq job"}
    own_algorithm = schema["$defs"]["OwnConfig"]["properties"]["type"]
    own_algorithm["pattern"] = CODE_PATTERN
    teacher = schema["$defs"]["DistillConfig"]["properties"]["teacher"]
    teacher["oneOf"].append({"type": "string"})
    # Short forms are expanded before pydantic sees a job, so its schema lacks them.
    short_forms = {
        "model": [{"type": "string"}],
        "algorithm": [{"enum": [*PRESETS, "ppo", "online_dpo", "sft"]}, own_algorithm],
    }
    for section in SHORT_FORMS:
        long_form = schema["properties"][section]
        schema["properties"][section] = {
            "anyOf": [*short_forms[section], long_form],
            "description": long_form["description"],
        }
    return json.dumps(schema, indent=2) + "\n"
