"""Makes the links into MLflow's UI that rollq prints."""


def experiments_link(base_url: str) -> str:
    """Makes a link that opens on the list of experiments, and not on MLflow's GenAI view."""
    return f"{base_url}/#/experiments?workflowType=machine_learning"


def run_link(base_url: str, experiment_id: str, run_id: str) -> str:
    """Makes a link that opens on the run's charts, and not on MLflow's GenAI view."""
    page = f"#/experiments/{experiment_id}/runs/{run_id}/model-metrics"
    return f"{base_url.rstrip('/')}/{page}?workflowType=machine_learning"
