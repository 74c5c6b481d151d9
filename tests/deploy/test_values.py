"""What values render, and which are refused."""

import re

import pytest
import yaml

import pretune
from tests.support.kubernetes import CHART, DEPLOY, HelmError


def test_the_chart_lints_packages_and_has_the_products_version(helm, tmp_path):
    helm.run("lint", "--strict", "--kube-version=1.31.0", CHART)
    helm.run("package", CHART, "--destination", tmp_path)
    [package] = tmp_path.glob("*.tgz")
    assert "user runtime on" in helm.run("template", package, "--kube-version=1.31.0")
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == pretune.__version__


def test_pools_override_the_defaults_and_get_one_gpu_each(helm):
    pools = {
        "plain": {},
        "mig": {
            "image": "trainer:2",
            "gpuResource": "nvidia.com/mig-3g.40gb",
            "replicas": 0,
            "autoscaling": {"enabled": False},
            "tolerations": [],
            "nodeSelector": {"model": "a100"},
            "resources": {"limits": {"cpu": 4}},
        },
        "numpy": {"device": "cpu"},
    }
    defaults = {"autoscaling": {"enabled": True}, "nodeSelector": {"spot": "true"}}
    objects = helm.render({"image": "mine:1", "worker": defaults, "pools": pools})
    plain, mig, numpy = (objects.pods()[f"pretune-worker-{name}"]["spec"] for name in pools)
    assert [pod["containers"][0]["image"] for pod in (plain, mig)] == ["mine:1", "trainer:2"]
    assert [pod["containers"][0]["resources"]["limits"] for pod in (plain, mig, numpy)] == [
        {"memory": "8Gi", "nvidia.com/gpu": 1},
        {"memory": "8Gi", "nvidia.com/mig-3g.40gb": 1, "cpu": 4},
        {"memory": "8Gi"},
    ]
    assert (plain["nodeSelector"], mig["nodeSelector"]) == ({"spot": "true"}, {"spot": "true", "model": "a100"})
    assert "tolerations" in plain and "tolerations" not in mig
    assert [objects.one("Deployment", name)["spec"].get("replicas") for name in pools] == [None, 0, None]
    assert len(objects.all("ScaledObject")) == 2
    assert {"/tmp", "/dev/shm"} < {mount["mountPath"] for mount in plain["containers"][0]["volumeMounts"]}


def test_every_container_has_a_read_only_root_and_only_redis_has_the_admins_password(helm):
    pods = helm.render({"jobs": {"one": {"args": ["demo"]}}}).pods()
    assert len(pods) == 5 and "pretune-redis" in pods
    for name, pod in pods.items():
        for container in pod["spec"]["containers"] + pod["spec"].get("initContainers", []):
            assert container["securityContext"]["readOnlyRootFilesystem"]
            assert "/" not in container["image"]
        [secret] = [volume["secret"] for volume in pod["spec"]["volumes"] if "secret" in volume]
        assert secret.get("items") == (None if name == "pretune-redis" else [{"key": "fleet", "path": "fleet"}])


def test_only_a_worker_gets_the_signing_key_and_every_pod_the_trusted_ones(helm):
    values = {"signing": {"keySecret": "keys", "trustedKeysSecret": "keys"}, "jobs": {"one": {"args": ["demo"]}}}
    holders = {"key.pem": [], "trusted.pem": []}
    for pod in helm.render(values).pods().values():
        volumes = {volume["name"]: volume.get("secret", {}) for volume in pod["spec"]["volumes"]}
        for container in pod["spec"]["containers"] + pod["spec"].get("initContainers", []):
            for mount in container["volumeMounts"]:
                if (secret := volumes.get(mount["name"], {})).get("secretName") == "keys":
                    [item] = secret["items"]
                    assert f"{mount['mountPath']}/{item['path']}" in [each.get("value") for each in container["env"]]
                    holders[item["key"]].append(container["name"])
    assert holders["key.pem"] == ["worker"]
    assert set(holders["trusted.pem"]) == {"worker", "follower", "metrics", "submit", "wait-for-redis"}


def test_a_pool_may_leave_pytorch_out_and_keeps_its_target(helm):
    plain, library = (
        helm.render({"worker": worker}).pods()["pretune-worker-default"]["spec"]["containers"][0]
        for worker in ({}, {"baseline": "library"})
    )
    assert [each for each in library["env"] if each not in plain["env"]] == [
        {"name": "PRETUNE_BASELINE", "value": "library"}
    ]
    assert library["args"] == plain["args"]


def test_numbers_stay_as_typed_and_the_platform_may_choose_the_user(helm):
    values = {
        "jobs": {"one": {"args": ["demo", "--batch", 2_000_000], "deadlineSeconds": 1_000_000}},
        "follower": {"minCalls": 1_000_000, "gpuHours": 0.5},
        "podSecurityContext": {"runAsUser": None, "runAsGroup": None, "fsGroup": None},
    }
    objects = helm.render(values)
    job = objects.one("Job")["spec"]["template"]["spec"]
    assert {"2000000", "--wait-for-target=1000000"} < set(job["containers"][0]["args"])
    assert job["securityContext"].keys() == {"runAsNonRoot", "seccompProfile"}
    follower = objects.pods()["pretune-follower"]["spec"]["containers"][0]
    assert follower["args"][:2] == ["--min-calls=1000000", "--gpu-hours=0.5"]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"pools": {"h100": {"replica": 2}}}, "replica"),
        ({"pools": {"H100 SXM": {}}}, "H100 SXM"),
        ({"pools": {"h100": {"nodeSelector": {"spot": True}}}}, "spot"),
        ({"worker": {"terminationGracePeriodSeconds": 5}}, "terminationGracePeriodSeconds"),
        ({"worker": {"autoscaling": {"enabled": True, "minReplicas": 9}}}, "above maxReplicas"),
        ({"worker": {"baseline": "torch"}}, "baseline"),
        ({"podSecurityContext": {"runAsUser": 0}}, "runAsUser"),
        ({"redis": {"maxmemory": "2Gi"}}, "maxmemory"),
        ({"redis": {"external": {"tlsSecret": "authority"}}}, "goes with redis.external.secret"),
        ({"jobs": {"one": {}}}, "nothing to submit"),
        ({"jobs": {"one": {"args": ["demo"], "pools": ["h100"]}}}, "there is no pool h100"),
        ({"jobs": {"one": {"files": {"../a.csv": ""}}}}, "a.csv"),
        ({"metrics": {"alerts": {"enabled": True}}}, "needs metrics.serviceMonitor"),
    ],
)
def test_bad_values_are_refused_by_name(helm, values, cause):
    with pytest.raises(HelmError, match=cause):
        helm.render(values)


def admitted(objects, owner, labels, port, direction="ingress"):
    """Whether the policies let a pod of the namespace with these labels talk to the owner's pods, or they to it."""

    def selects(selector, labels):
        return selector.get("matchLabels", {}).items() <= labels.items()

    own, side = objects.pods()[owner]["metadata"]["labels"], {"ingress": "from", "egress": "to"}[direction]
    specs = [policy["spec"] for policy in objects.all("NetworkPolicy")]
    specs = [spec for spec in specs if selects(spec["podSelector"], own) and direction.title() in spec["policyTypes"]]
    return not specs or any(
        port in [each["port"] for each in rule["ports"]]
        and any(selects(peer.get("podSelector", {}), labels) for peer in rule.get(side) or [{}])
        for spec in specs
        for rule in spec.get(direction, ())
    )


def test_the_network_policies_admit_the_fleet_and_its_runtimes(helm):
    objects = helm.render({"jobs": {"one": {"args": ["demo"]}}})
    redis = objects.pods()["pretune-redis"]["metadata"]["labels"]
    for name, pod in objects.pods().items():
        assert admitted(objects, "pretune-redis", pod["metadata"]["labels"], 6379)
        assert admitted(objects, name, redis, 6379, "egress") and admitted(objects, name, {}, 53, "egress")
        assert not admitted(objects, name, {}, 443, "egress")
    assert admitted(objects, "pretune-redis", {"pretune-runtime": "true"}, 6379)
    assert admitted(objects, "pretune-redis", {"pretune-producer": "true"}, 6379)
    assert admitted(objects, "pretune-metrics", {}, 9464)
    assert not admitted(objects, "pretune-redis", {}, 6379)
    assert not admitted(objects, "pretune-worker-default", {}, 8080)

    external = helm.render({"redis": {"external": {"secret": "mine"}}, "networkPolicy": {"metricsReaders": []}})
    assert admitted(external, "pretune-worker-default", {}, 6380, "egress")
    assert not admitted(external, "pretune-metrics", {}, 9464)


def test_the_manuals_values_render(helm):
    examples = re.findall(r"```yaml\n# values.yaml\n(.*?)```", (DEPLOY.parent / "docs/kubernetes.md").read_text(), re.S)
    assert examples
    for example in examples:
        assert helm.render(yaml.safe_load(example)).pods()
