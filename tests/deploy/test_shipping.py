"""docs/security.md, from the keys to the serving image's command, round the chart's Redis and worker."""

import json
import re
import shlex

import yaml

from tests.support.containers import Container, secret, secret_data, start, start_redis
from tests.support.kubernetes import DEPLOY
from tests.support.programs import need_module, need_program

MANUAL = (DEPLOY.parent / "docs/security.md").read_text().partition("## URLs")[0]
PROGRAM = "import torch\nfor _ in range(3):\n    print(int(torch.mm(torch.ones(8, 32), torch.ones(32, 16)).sum()))\n"


def blocks(language):
    """As written, but for the device."""
    found = re.findall(rf"```{language}\n(.*?)```", MANUAL, re.S)
    on_cpu = (re.sub(r"pretune (run|target)", r"\g<0> --device cpu", block) for block in found)
    return [block.replace('"run",', '"run", "--device", "cpu",') for block in on_cpu]


def build(host, name, context):
    """The Dockerfile's container, and how its RUN ended."""
    [dockerfile] = blocks("dockerfile")
    lines = [line.split(" ", 1) for line in dockerfile.splitlines()]
    steps = dict(lines)
    *files, folder = steps["COPY"].split()
    mounts = {folder.rstrip("/"): {file: (context / file).read_bytes() for file in files}}
    env = dict(rest.split("=") for word, rest in lines if word == "ENV")
    image = Container(
        host, name, json.loads(steps["CMD"]), env | {"HOME": "/home/serving"}, mounts | {"/home/serving": {}}
    )
    (image.root / "serve.py").write_text(PROGRAM)
    return image, image.run("sh", "-c", steps["RUN"])


def test_from_a_recording_to_a_signed_snapshot_in_an_image(helm, host):
    need_module("torch")
    need_program("openssl")
    make_keys, make_secret, record, tune_and_export = blocks("sh")
    pipeline = Container(host, "pipeline", [], {"HOME": "/home/pipeline"}, {"/home/pipeline": {}})
    folder = pipeline.root

    def step(script, status=0):
        done = pipeline.run("sh", "-ec", script)
        assert done.returncode == status, done.output
        return done.output

    step(make_keys)
    words = shlex.split(make_secret)
    files = [word.removeprefix("--from-file=") for word in words if word.startswith("--from-file=")]
    [values] = map(yaml.safe_load, blocks("yaml"))
    objects = helm.render(values | {"worker": {"device": "cpu"}})
    objects.append(secret(words[words.index("generic") + 1], {file: (folder / file).read_text() for file in files}))
    (folder / "key.pem").unlink()
    start_redis(host, objects)
    _, worker = start(host, objects, "worker", "readiness")

    (folder / "serve.py").write_text(PROGRAM)
    step(record)
    pipeline.env |= {name: value.decode() for name, value in secret_data(objects, "pretune-producer").items()}
    without_tuning = re.sub(r"(?m)^pretune submit.*\n", "", tune_and_export)
    assert "0% of the workload's calls" in step(without_tuning, status=1)
    assert not (folder / "plans.snapshot").exists()
    assert "Wrote 1 records" in step(tune_and_export)
    worker.terminate()

    image, gate = build(host, "serving", folder)
    assert gate.returncode == 0 and "100% of the calls" in gate.output, gate.output
    served = image.run()
    assert served.returncode == 0 and served.output.count("4096\n") == 3, served.output
    assert re.search(r"\b0 missed.*snapshot", served.output) and "signed" not in served.output, served.output

    step(make_keys)
    image, gate = build(host, "other-key", folder)
    assert gate.returncode == 1 and "signed by a key" in gate.output
    refused = image.run()
    assert refused.output.count("4096\n") == 3 and "signed by a key" in refused.output, refused.output
