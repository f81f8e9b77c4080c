"""What a process does in its turn at each lane of a job's outbox. A turn that fails raises."""

from rollq.workers.tracking.lanes.notices import send_notices
from rollq.workers.tracking.lanes.points import log_points
from rollq.workers.tracking.lanes.uploads import upload_artifacts

__all__ = ["log_points", "send_notices", "upload_artifacts"]
