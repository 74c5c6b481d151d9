"""The chart against a real API server, in namespaces that enforce the restricted Pod Security level."""

import copy
import json

import pytest

from tests.support.containers import secret_data
from tests.support.kubernetes import CHART, HelmError

EVERYTHING = {
    "image": "pretune:one",
    "imagePullSecrets": [{"name": "pull"}],
    "signing": {"keySecret": "keys", "trustedKeysSecret": "keys"},
    "podLabels": {"team": "kernels"},
    "podAnnotations": {"note": "a: b"},
    "pools": {
        "h100": {"image": "trainer:one", "replicas": 2, "nodeSelector": {"nvidia.com/gpu.product": "H100"}},
        "a100": {"autoscaling": {"enabled": True}, "env": [{"name": "CUDNN_LOGLEVEL_DBG", "value": "1"}]},
        "7": {"device": "cpu", "replicas": 0},
    },
    "jobs": {
        "once": {"files": {"shapes.csv": "m,n,k,dtype\n8,8,8,f32\n"}},
        "nightly": {"args": ["resnet50", "--batch", 128], "schedule": "0 3 * * *", "pools": ["h100"]},
        "traces": {"args": ["/mnt/workloads/a.json"], "volume": {"persistentVolumeClaim": {"claimName": "traces"}}},
    },
    "metrics": {
        option: {"enabled": True, "labels": {"release": "watch"}}
        for option in ("serviceMonitor", "alerts", "dashboard")
    },
}


def deploy(cluster, namespace, values, release="pretune"):
    cluster.helm.run("upgrade", "--install", release, CHART, "--namespace", namespace, values=values)
    objects = cluster.objects(namespace)
    for template in objects.pods().values():
        status, text = admit(cluster, namespace, template)
        assert status == 201, text
    return objects


def admit(cluster, namespace, template):
    """The level is enforced on pods, and no controller is there to make them."""
    spec = template["spec"]
    claims = {mount["name"] for mount in spec["containers"][0]["volumeMounts"]} & {"data"}
    volumes = spec["volumes"] + [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]
    pod = {"metadata": template["metadata"] | {"name": "pod"}, "spec": spec | {"volumes": volumes}}
    return cluster.request("POST", f"/api/v1/namespaces/{namespace}/pods?dryRun=All", pod)


def names(objects, kind):
    return {each["metadata"]["name"] for each in objects.all(kind)}


def test_install_upgrade_roll_back_and_uninstall(cluster):
    cluster.restricted_namespace("whole")
    first = deploy(cluster, "whole", {})
    passwords = secret_data(first, "pretune-redis")
    assert len({passwords[role] for role in ("admin", "fleet", "runtime", "producer")}) == 4
    assert secret_data(first, "pretune-runtime")["PRETUNE_PASSWORD"] == passwords["runtime"]

    second = deploy(cluster, "whole", EVERYTHING)
    workers = {f"pretune-worker-{pool}" for pool in EVERYTHING["pools"]}
    assert names(second, "Deployment") == workers | {"pretune-follower", "pretune-metrics"}
    assert (len(second.all("Job")), len(second.all("CronJob"))) == (4, 1)
    assert second.one("ScaledObject")["spec"]["scaleTargetRef"]["name"] == "pretune-worker-a100"
    assert second.one("PrometheusRule")["metadata"]["labels"]["release"] == "watch"
    assert json.loads(second.one("ConfigMap", "dashboard")["data"]["pretune.json"])["panels"]

    # A new image reruns its pool's Jobs, and disturbs nothing else: not Redis, and not KEDA's choice of replicas.
    path = "/apis/apps/v1/namespaces/whole/deployments/pretune-worker-a100/scale"
    assert (
        cluster.request("PUT", path, json.loads(cluster.request("GET", path)[1]) | {"spec": {"replicas": 5}})[0] == 200
    )
    changed = copy.deepcopy(EVERYTHING)
    changed["pools"]["h100"]["image"] = "trainer:two"
    third = deploy(cluster, "whole", changed)
    assert third.one("Deployment", "a100")["spec"]["replicas"] == 5
    assert third.one("StatefulSet") == second.one("StatefulSet")
    assert {"-h100-" in name for name in names(third, "Job") - names(second, "Job")} == {True}
    assert len(names(third, "Job") & names(second, "Job")) == 2
    assert names(third, "CronJob") == names(second, "CronJob")

    changed["redis"] = {"maxmemory": "1gb", "config": ["hz 20"]}
    changed["jobs"]["once"]["files"]["shapes.csv"] += "9,9,9,f32\n"
    fourth = deploy(cluster, "whole", changed)
    assert fourth.pods()["pretune-redis"]["metadata"] != third.pods()["pretune-redis"]["metadata"]
    assert {"-once-" in name for name in names(fourth, "Job") - names(third, "Job")} == {True}

    cluster.helm.run("rollback", "pretune", 2, "--namespace", "whole")
    back = cluster.objects("whole")
    assert names(back, "Job") == names(second, "Job")
    assert [secret_data(each, "pretune-redis") for each in (second, third, fourth, back)] == [passwords] * 4
    cluster.helm.run("uninstall", "pretune", "--namespace", "whole")
    assert cluster.objects("whole") == []


def test_the_server_refuses_what_lint_lets_through(cluster):
    cluster.restricted_namespace("refusing")
    template = deploy(cluster, "refusing", {}).pods()["pretune-worker-default"]
    del template["spec"]["securityContext"]["seccompProfile"]
    status, text = admit(cluster, "refusing", template)
    assert status == 403 and "restricted" in text
    with pytest.raises(HelmError, match="schedule"):
        deploy(cluster, "refusing", {"jobs": {"nightly": {"args": ["demo"], "schedule": "at night"}}})


def test_the_longest_names_fit_and_releases_share_a_namespace(cluster):
    cluster.restricted_namespace("long")
    long = "n" * 39
    values = {
        "pools": {f"{long}1": {}, f"{long}2": {}},
        "jobs": {f"{long}1": {"args": ["demo"]}, f"{long}2": {"args": ["demo"], "schedule": "@daily"}},
    }
    deploy(cluster, "long", values, release="r" * 52 + "1")
    external = {"redis": {"external": {"secret": "mine", "tlsSecret": "authority"}}}
    both = deploy(cluster, "long", values | external, release="r" * 52 + "2")
    assert [len(both.all(kind)) for kind in ("Deployment", "Job", "CronJob", "StatefulSet")] == [8, 4, 4, 1]
