"""Helm, and a real kube-apiserver on loopback. It has no controller and no node, so no pod runs."""

import http.client
import json
import os
import secrets
import ssl
import subprocess
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import yaml

from tests.support.programs import need_program
from tests.support.redis_server import eventually, free_port
from tests.support.redis_tls import make_certificates

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "helm/pretune"


class HelmError(Exception):
    pass


class Helm:
    """It knows no cluster but the one whose kubeconfig is in `folder`."""

    def __init__(self, folder):
        self.folder = folder

    def run(self, *arguments, values=None):
        command = [need_program("helm"), *map(str, arguments), *([] if values is None else ["--values", "-"])]
        env = {"PATH": os.environ["PATH"], "HOME": str(self.folder), "KUBECONFIG": str(self.folder / "kubeconfig")}
        done = subprocess.run(command, input=yaml.safe_dump(values), env=env, capture_output=True, text=True)
        if done.returncode:
            raise HelmError(done.stdout + done.stderr)
        return done.stdout

    def render(self, values, *options, release="pretune"):
        text = self.run(
            "template", release, CHART, "--namespace=tuning", "--kube-version=1.31.0", *options, values=values
        )
        return Objects(filter(None, yaml.safe_load_all(text)))


class Objects(list):
    def all(self, kind, part=""):
        return [each for each in self if each["kind"] == kind and part in each["metadata"]["name"]]

    def one(self, kind, part=""):
        [found] = self.all(kind, part)
        return found

    def pods(self):
        """Each pod template, by the name of its owner."""
        owners = [each for each in self if each["kind"] in ("Deployment", "StatefulSet", "Job", "CronJob")]
        return {each["metadata"]["name"]: pod_template(each) for each in owners}


def pod_template(owner):
    return (owner["spec"]["jobTemplate"] if owner["kind"] == "CronJob" else owner)["spec"]["template"]


class Cluster(ExitStack):
    def __init__(self, folder):
        super().__init__()
        need_program("openssl")
        self.folder, self.port, self.helm = folder, free_port(), Helm(folder)
        self._token, self._certificates = secrets.token_hex(), make_certificates(folder)
        self._processes = []

    def start(self):
        ca, cert, key = self._certificates
        (self.folder / "tokens.csv").write_text(f"{self._token},test,1,system:masters\n")
        store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._spawn(
            "etcd",
            f"--data-dir=etcd-data --unsafe-no-fsync --listen-client-urls={store} --advertise-client-urls={store}"
            f" --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}",
        )
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={self.port}"
            f" --endpoint-reconciler-type=none --tls-cert-file={cert.name} --tls-private-key-file={key.name}"
            f" --token-auth-file=tokens.csv --authorization-mode=RBAC --service-cluster-ip-range=10.96.0.0/16"
            f" --service-account-issuer=test --service-account-key-file={cert.name}"
            f" --service-account-signing-key-file={key.name}",
        )
        server = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": str(ca)}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (self.folder / "kubeconfig").touch(0o600)
        (self.folder / "kubeconfig").write_text(json.dumps(config))
        eventually(self._ready, 180)

    def _spawn(self, name, arguments):
        with (self.folder / f"{name}.log").open("w") as log:
            command = [need_program(name), *arguments.split()]
            process = self.enter_context(subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log))
        self.callback(process.kill)
        self._processes.append((name, process))

    def _ready(self):
        for name, process in self._processes:
            assert process.poll() is None, (self.folder / f"{name}.log").read_text()
        with suppress(OSError):
            return self.request("GET", "/readyz")[0] == 200

    def request(self, method, path, body=None):
        context = ssl.create_default_context(cafile=self._certificates.ca)
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        with closing(http.client.HTTPSConnection("127.0.0.1", self.port, context=context, timeout=60)) as connection:
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def create(self, path, body):
        status, text = self.request("POST", path, body)
        assert status == 201, text

    def restricted_namespace(self, name):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.create("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        self.create(f"/api/v1/namespaces/{name}/serviceaccounts", {"metadata": {"name": "default"}})

    def define(self, group, version, kind, spec):
        """A custom resource whose spec has this schema."""
        plural, schema = f"{kind.lower()}s", {"type": "object", "properties": {"spec": spec}}
        versions = [{"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}]
        definition = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
        self.create(
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
            {"metadata": {"name": f"{plural}.{group}"}, "spec": definition | {"versions": versions}},
        )
        eventually(lambda: plural in self.request("GET", f"/apis/{group}/{version}")[1])

    def objects(self, namespace):
        """What the namespace holds now, as the server has completed it."""
        found = Objects()
        for api, plurals in {
            "api/v1": "secrets configmaps services",
            "apis/apps/v1": "deployments statefulsets",
            "apis/batch/v1": "jobs cronjobs",
            "apis/networking.k8s.io/v1": "networkpolicies",
            "apis/keda.sh/v1alpha1": "scaledobjects",
            "apis/monitoring.coreos.com/v1": "servicemonitors prometheusrules",
        }.items():
            for plural in plurals.split():
                listed = json.loads(self.request("GET", f"/{api}/namespaces/{namespace}/{plural}")[1])
                kept = [item for item in listed["items"] if not item["metadata"]["name"].startswith("sh.helm.")]
                found += [item | {"kind": listed["kind"].removesuffix("List")} for item in kept]
        return found
