"""The name by which archiving reaches its transition."""

from rollq.workers.plan.committing import mark_archived

__all__ = ["mark_archived"]
