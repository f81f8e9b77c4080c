"""The job file as a JSON Schema, with which an editor completes and checks it."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from rollq.schemas.job import Job
from rollq.schemas.job_file import SHORT_FORMS
from rollq.schemas.sections.algorithms import PRESETS

SCHEMA_FILE = "job.schema.json"
MODELINE = f"# yaml-language-server: $schema={SCHEMA_FILE}\n"
CODE_PATTERN = r"^.+:\w+$"


class _ForEditors(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def job_schema() -> str:
    schema = Job.model_json_schema(schema_generator=_ForEditors)
    schema = {"$schema": _ForEditors.schema_dialect, **schema, "title": "A rollq job"}
    own = schema["$defs"]["OwnConfig"]["properties"]["type"]
    own["pattern"] = CODE_PATTERN
    bare = {"path": [{"type": "string"}], "type": [{"enum": [*PRESETS, "ppo", "online_dpo"]}, own]}
    for section, key in SHORT_FORMS.items():
        schema["properties"][section] = {"anyOf": [*bare[key], schema["properties"][section]]}
    return json.dumps(schema, indent=2) + "\n"
