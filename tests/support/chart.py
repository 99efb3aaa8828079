"""The chart, as it is installed on the test cluster."""

import json

from tests.support.cluster import OPERATOR_NAMESPACE, ROOT, run

CHART = ROOT / "charts/elasticjob"


def helm(*arguments, **options):
    return run("helm", "--namespace", OPERATOR_NAMESPACE, *arguments, **options)


def installed_values():
    return json.loads(helm("get", "values", "elasticjob", "-ojson").stdout)


def install(values, chart=CHART):
    helm("upgrade", "--install", "elasticjob", chart, "--wait", "--force-conflicts", "-f-", stdin=json.dumps(values))
