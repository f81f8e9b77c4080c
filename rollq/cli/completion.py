"""What the shell offers when Tab is pressed."""

import contextlib


def job_ids(incomplete: str) -> list[str]:
    """Returns the ids of the stored jobs that start with what has been typed."""
    from rollq.workers.settings import Settings
    from rollq.workers.store.store import Store

    # An error here would land in the middle of the line being typed.
    with contextlib.suppress(Exception):
        names = Store(Settings.from_environment().store_url).names_in("jobs")
        return [name for name in names if name.startswith(incomplete)]
    return []


def override_keys(incomplete: str) -> list[str]:
    """Returns each `dotted.key=` of the job file that starts with what has been typed."""
    from rollq.schemas.job import Job
    from rollq.schemas.job_errors import sections_in

    keys: set[str] = set()
    for name, field in Job.model_fields.items():
        prefix = f"{name}.0" if name in ("rewards", "stop") else name
        inner = {key for section in sections_in(field.annotation) for key in section.model_fields}
        if inner:
            keys.update(f"{prefix}.{key}=" for key in inner)
        else:
            keys.add(f"{name}=")
    return sorted(key for key in keys if key.startswith(incomplete))
