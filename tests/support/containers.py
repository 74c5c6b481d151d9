"""Containers' commands and probes, run as local processes.

Only places change: a mount becomes a folder, a port a free one, and a host the loopback address. A process gets its
container's environment and nothing of the test's.
"""

import base64
import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pretune
from tests.support.fleet import Command, get
from tests.support.kubernetes import pod_template
from tests.support.programs import need_program, write_python_command
from tests.support.redis_server import eventually, free_port


class Host:
    def __init__(self, folder, redis_names):
        self.folder = folder
        self.ports = {port: free_port() for port in (6379, 8080, 9464)}
        self.places = {f"{name}:6379": f"127.0.0.1:{self.ports[6379]}" for name in redis_names}
        self.places |= {"0.0.0.0": "127.0.0.1", "port 6379": f"bind 127.0.0.1\nport {self.ports[6379]}"}
        self.places |= {f"{lead}{port}": f"{lead}{free}" for port, free in self.ports.items() for lead in (":", "-p ")}
        self.processes = []
        self.faults = folder / "faults"
        self.faults.mkdir()
        (folder / "bin").mkdir()
        paths = [Path(__file__).with_name("faults"), Path(pretune.__file__).parents[1], *sys.path]
        search = "${PYTHONPATH:+$PYTHONPATH:}" + shlex.quote(":".join(map(str, paths)))  # `pretune run` sets one
        variables = f"FAULTS={shlex.quote(str(self.faults))} PYTHONPATH={search}"
        for name, arguments in (("pretune", ["-m", "pretune"]), ("python3", []), ("python", [])):
            write_python_command(folder / "bin" / name, *arguments, variables=variables)

    def close(self):
        for process in reversed(self.processes):
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()
            process.wait()


class Container:
    """`mounts` maps each mounted folder to its files. A container that is made again finds its folders as they were."""

    def __init__(self, host, name, command, env, mounts):
        self.host, self.root = host, host.folder / name
        self._places = host.places | {path: f"{self.root}{path}" for path in mounts}
        self._pattern = "|".join(
            re.escape(place) + r"(?![\w-])" for place in sorted(self._places, key=len, reverse=True)
        )
        self.command, self.env = command, env
        for path, files in mounts.items():
            Path(self._places[path]).mkdir(parents=True, exist_ok=True)
            for file, content in files.items():
                local = content if isinstance(content, bytes) else self.localize(content).encode()
                Path(self._places[path], file).write_bytes(local)

    def localize(self, text):
        return re.sub(self._pattern, lambda match: self._places[match[0]], text)

    def start(self, command=None):
        env = {name: self.localize(value) for name, value in self.env.items()}
        env["PATH"] = f"{self.host.folder / 'bin'}:{os.environ['PATH']}"
        log = self.root / f"{len(self.host.processes)}.log"
        with log.open("w") as output:
            words = [self.localize(word) for word in command or self.command]
            process = Command(words, env=env, cwd=self.root, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        process.log = log
        self.host.processes.append(process)
        return process

    def run(self, *command):
        process = self.start(command)
        process.wait(120)
        return process


class Pod(Container):
    """The first container, or init container, of a Deployment, StatefulSet, Job or CronJob."""

    def __init__(self, host, objects, kind, part, which="containers"):
        owner = objects.one(kind, part)
        pod = pod_template(owner)["spec"]
        self.spec, self._objects = pod[which][0], objects
        volumes = {volume["name"]: self._files(volume) for volume in pod["volumes"]}
        volumes |= {claim["metadata"]["name"]: {} for claim in owner["spec"].get("volumeClaimTemplates", ())}
        mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in self.spec["volumeMounts"]}
        env = {each["name"]: value for each in self.spec.get("env", ()) if (value := self._value(each)) is not None}
        command = [word.replace("$$", "$") for word in self.spec["command"] + self.spec.get("args", [])]
        super().__init__(host, owner["metadata"]["name"], command, env, mounts)

    def _files(self, volume):
        if source := volume.get("secret"):
            data = secret_data(self._objects, source["secretName"])
            return {item["path"]: data[item["key"]] for item in source["items"]} if "items" in source else data
        if source := volume.get("configMap"):
            found = self._objects.one("ConfigMap", source["name"])
            return found.get("data", {}) | _decoded(found.get("binaryData", {}))
        return {}

    def _value(self, variable):
        if "value" in variable:
            return variable["value"]
        source = variable["valueFrom"]["secretKeyRef"]
        data = secret_data(self._objects, source["name"])
        return None if source.get("optional") and source["key"] not in data else data[source["key"]].decode()

    def passes(self, name):
        probe = self.spec[f"{name}Probe"]
        if "exec" in probe:
            return self.run(*probe["exec"]["command"]).returncode == 0
        action = probe.get("httpGet") or probe["tcpSocket"]
        [port] = [
            self.host.ports[each["containerPort"]] for each in self.spec["ports"] if each["name"] == action["port"]
        ]
        if "path" in action:
            return get(port, action["path"])[0] == 200
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", port)) == 0


def secret(name, data):
    encoded = {key: base64.b64encode(value.encode()).decode() for key, value in data.items()}
    return {"kind": "Secret", "metadata": {"name": name}, "data": encoded}


def start_redis(host, objects):
    need_program("redis-cli")
    pod = Pod(host, objects, "StatefulSet", "redis")
    process = pod.start()
    eventually(lambda: process.poll() is not None or pod.passes("readiness"))
    assert process.poll() is None, process.output
    assert pod.passes("liveness")
    return process


def start(host, objects, part, probe):
    pod = Pod(host, objects, "Deployment", part)
    process = pod.start()
    eventually(lambda: process.poll() is not None or pod.passes(probe), 120)
    assert process.poll() is None, process.output
    return pod, process


def secret_data(objects, name):
    return _decoded(objects.one("Secret", name)["data"])


def _decoded(data):
    return {key: base64.b64decode(value) for key, value in data.items()}
