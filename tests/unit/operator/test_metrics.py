"""The metrics of the training follow from status. A real Prometheus reads them in tests/e2e."""

import math
import re

from prometheus_client import REGISTRY

from elasticjob_api.status import Status
from elasticjob_operator.controller.metrics import JobMetrics
from tests.support.cluster import ROOT
from tests.support.objects import NOW, make_job


def series():
    samples = [each for family in REGISTRY.collect() for each in family.samples]
    return {
        " ".join([each.name.removeprefix("elasticjob_"), *list(each.labels.values())[2:]]): each.value
        for each in samples
        if each.labels.get("namespace") == "measured"
    }


def test_what_is_not_known_has_no_series():
    job, metrics = make_job(), JobMetrics("measured", "demo")
    known = {"time": NOW, "step": 7, "usefulPercent": 75, "seconds": {"useful": 9, "slowRank": 3}}
    more = {"lastStep": 10, "stepsPerSecond": "1.5", "secondsLeft": 2, "loss": "nan"}
    warning = {"time": NOW, "reason": "NonFinite", "message": "", "advice": ""}
    metrics.observe(job.model_copy(update={"status": Status(progress=known | more, warnings=[warning])}))
    wanted = {"step": 7, "last_step": 10, "steps_per_second": 1.5, "seconds_left": 2, "spent_seconds slowRank": 3}
    assert {**wanted, "warning NonFinite": 1}.items() <= series().items()
    assert math.isnan(series()["loss"])

    metrics.observe(job.model_copy(update={"status": Status(progress=known | {"loss": "tensor(1)"})}))
    assert not {"last_step", "seconds_left", "loss", "warning NonFinite"} & series().keys()
    assert series()["steps_per_second"] == 0
    metrics.remove()
    assert series() == {}


def test_the_dashboard_and_the_alerts_name_only_metrics_that_exist():
    text = "".join((ROOT / f"charts/elasticjob/files/{name}.yaml").read_text() for name in ("dashboard", "alerts"))
    used = {re.sub("_(total|bucket)$", "", name) for name in re.findall(r"elasticjob_\w+", text)}
    assert {"elasticjob_loss", "elasticjob_warning"} <= used <= {family.name for family in REGISTRY.collect()}
