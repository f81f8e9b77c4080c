"""Makes the links into MLflow's UI that rollq prints."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote, urlencode


def experiments_link(base_url: str) -> str:
    """Makes a link that opens on the list of experiments, and not on MLflow's GenAI view."""
    return f"{base_url}/#/experiments?workflowType=machine_learning"


def run_link(base_url: str, experiment_id: str, run_id: str) -> str:
    """Makes a link that opens on the run's charts, and not on MLflow's GenAI view."""
    page = f"#/experiments/{experiment_id}/runs/{run_id}/model-metrics"
    return f"{base_url.rstrip('/')}/{page}?workflowType=machine_learning"


@dataclass(frozen=True)
class View:
    """Which runs a page shows side by side, in which order, and with which charts first."""

    name: str
    # In MLflow's syntax for searches.
    search: str
    # The metric that the runs are sorted by, and whether its lowest value is the best.
    order_by: str
    lowest_first: bool
    # The metrics whose curves are shown first.
    curves: tuple[str, ...]

    @property
    def key(self) -> str:
        """What a link calls the view. An equal view has the same, and so is saved only once."""
        return f"rollq-{hashlib.sha256(repr(self).encode()).hexdigest()[:8]}"

    @property
    def facets(self) -> dict[str, str | bool]:
        """The part of the view that MLflow also takes from a link's own parameters."""
        return {
            "searchFilter": self.search,
            "orderByKey": f"metrics.`{self.order_by}`",
            "orderByAsc": self.lowest_first,
        }

    def as_tag(self, now: float) -> tuple[str, str]:
        """Returns the key and the value of the experiment's tag that saves the view."""
        section = {"uuid": "rollq", "name": self.name, "display": True, "isReordered": True}
        charts = [_chart("BAR", self.order_by), *(_chart("LINE", name) for name in self.curves)]
        state = {
            **self.facets,
            "compareRunSections": [section | {"columns": 2, "cardHeight": 290}],
            "compareRunCharts": charts,
            # Else the sections are sorted by name, and this one would not come first.
            "isAccordionReordered": True,
            "selectedColumns": ["attributes.`User`", f"metrics.`{self.order_by}`"],
        }
        saved = {"name": self.name, "createdAt": int(now * 1000), "state": json.dumps(state)}
        return f"mlflow.sharedViewState.{self.key}", json.dumps(saved)


def runs_link(
    base_url: str,
    experiment_ids: Sequence[str],
    view: View | None = None,
    *,
    is_saved: bool = False,
) -> str:
    """Makes a link that opens on the charts of several runs, by default all of the experiments'.

    Unless the view `is_saved` in the experiment, the link has only its search and its order.
    """
    parameters = {"workflowType": "machine_learning", "compareRunsMode": "CHART"}
    if len(experiment_ids) == 1:
        page = f"experiments/{experiment_ids[0]}/runs"
    else:
        page = "compare-experiments/s"
        parameters["experiments"] = json.dumps(list(experiment_ids), separators=(",", ":"))
    if view and is_saved:
        parameters["viewStateShareKey"] = view.key
    elif view:
        for name, value in view.facets.items():
            parameters[name] = value if isinstance(value, str) else json.dumps(value)
    return f"{base_url.rstrip('/')}/#/{page}?{urlencode(parameters, quote_via=quote)}"


def _chart(kind: str, metric: str) -> dict[str, object]:
    """Describes a card of the first section, as MLflow's UI keeps it."""
    return {
        "uuid": f"rollq-{kind}-{metric}",
        "type": kind,
        "metricKey": metric,
        "metricSectionId": "rollq",
        "runsCountToCompare": 10,
        "isGenerated": False,
        "deleted": False,
        "xAxisKey": "step",
        "scaleType": "linear",
        "xAxisScaleType": "linear",
        "lineSmoothness": 0,
        "useGlobalXaxisKey": True,
        "useGlobalLineSmoothing": True,
    }
