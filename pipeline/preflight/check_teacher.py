"""Checks that a job's teacher can score what its policy samples."""

import os

from rollq.pipeline.data.tokenizer import Tokenizer, load_tokenizer
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.preflight.check_weights import check_language_model, check_loadable
from rollq.pipeline.preflight.dry_run.memory import longest_prompt
from rollq.pipeline.preflight.dry_run.prompts import survey_prompts
from rollq.pipeline.teachers.teacher import on_short_context
from rollq.pipeline.teachers.vocabulary import check_tokens
from rollq.schemas.errors import InputError, RollqError, ServiceAway
from rollq.schemas.sections.algorithms.teacher import TeacherModel, TeacherServer

# The kind of the note that a server has not been checked.
UNCHECKED = "teacher_unchecked"
TRIAL_SECONDS = 10.0


def check_teacher_model(inputs: Inputs, teacher: TeacherModel) -> None:
    folder = inputs.teacher_folder
    config = check_language_model(folder, "algorithm.teacher", teacher.path)
    check_loadable(folder, "algorithm.teacher", teacher.path)
    check_tokens(load_tokenizer(inputs.model_folder), load_tokenizer(folder))
    _check_context(inputs, getattr(config.get_text_config(), "max_position_embeddings", None))


def check_teacher_server(inputs: Inputs, teacher: TeacherServer) -> None:
    """Checks a server if this machine can ask it. Each worker does so too, before its first use."""
    from rollq.pipeline.teachers.server import ServerTeacher

    findings = inputs.read_findings()
    findings.notes.pop(UNCHECKED, None)
    key_name = teacher.api_key_env
    try:
        if key_name and not os.environ.get(key_name):
            raise ServiceAway(f"algorithm.teacher: {key_name} is not set here.")
        impatient = teacher.model_copy(update={"retries": 0, "timeout_seconds": TRIAL_SECONDS})
        _check_context(inputs, ServerTeacher(inputs, impatient).context)
    except ServiceAway as error:
        findings.notes[UNCHECKED] = f"{error} Its vocabulary will be checked by the workers."
    except RollqError as error:
        raise InputError(str(error)) from None
    inputs.write_findings(findings)


def _check_context(inputs: Inputs, context: int | None) -> None:
    job = inputs.job
    tokenizer = Tokenizer(job, inputs.model_folder)
    tokens = longest_prompt(survey_prompts(inputs.train_file, job, tokenizer)) + job.most_new_tokens
    if context and tokens > context:
        raise InputError(on_short_context(context, tokens))
