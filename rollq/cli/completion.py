"""What the shell offers when Tab is pressed."""

import contextlib


def job_ids(incomplete: str) -> list[str]:
    from rollq.workers.settings import Settings
    from rollq.workers.store.store import Store

    # An error here would land in the middle of the line being typed.
    with contextlib.suppress(Exception):
        names = Store(Settings.from_environment().store_url).names_in("jobs")
        return [name for name in names if name.startswith(incomplete)]
    return []


def override_keys(incomplete: str) -> list[str]:
    from rollq.schemas.job import Job
    from rollq.schemas.job_errors import sections_in

    keys = set()
    for name, field in Job.model_fields.items():
        prefix = f"{name}.0" if name in ("rewards", "stop") else name
        inner = {key for section in sections_in(field.annotation) for key in section.model_fields}
        keys |= {f"{prefix}.{key}=" for key in inner} or {f"{name}="}
    return sorted(key for key in keys if key.startswith(incomplete))
