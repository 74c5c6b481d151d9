from contextlib import closing

import pytest

from tests.support.containers import Host
from tests.support.kubernetes import Cluster, Helm

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
TEXTS, ANYTHING = {"type": "object", "additionalProperties": TEXT}, {"x-kubernetes-preserve-unknown-fields": True}


def fields(**properties):
    return {"type": "object", "properties": properties}


def several(**properties):
    return {"type": "array", "items": fields(**properties)}


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """KEDA and the Prometheus Operator are not installed. These definitions have just the fields in use."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start()
        numbers = dict.fromkeys(("minReplicaCount", "maxReplicaCount", "pollingInterval", "cooldownPeriod"), NUMBER)
        triggers = several(type=TEXT, metricType=TEXT, metadata=TEXTS)
        scaled = fields(scaleTargetRef=fields(name=TEXT), triggers=triggers, **numbers)
        monitor = fields(selector=fields(matchLabels=TEXTS), endpoints=several(port=TEXT, path=TEXT, interval=TEXT))
        cluster.define("keda.sh", "v1alpha1", "ScaledObject", scaled)
        cluster.define("monitoring.coreos.com", "v1", "ServiceMonitor", monitor)
        cluster.define("monitoring.coreos.com", "v1", "PrometheusRule", fields(groups=ANYTHING))
        yield cluster


@pytest.fixture
def helm(tmp_path):
    return Helm(tmp_path)


@pytest.fixture
def host(tmp_path):
    with closing(Host(tmp_path, ["redis", "pretune-redis", "pretune-redis.tuning.svc"])) as host:
        yield host
