"""The Dockerfile's install step, with the real pip and small stand-ins for PyTorch and NVIDIA's packages."""

import os
import re
import subprocess
import venv
import zipfile
from importlib import metadata

import pytest

from tests.support.kubernetes import DEPLOY

DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
BACKEND = """
import shutil
def build_wheel(folder, *arguments, **options):
    shutil.copy("pretune-1-py3-none-any.whl", folder)
    return "pretune-1-py3-none-any.whl"
"""


def wheel(folder, name, version, *fields, code=""):
    stem = f"{name.replace('-', '_')}-{version}"
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{name.replace('-', '_')}.py", code)
        heading = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        archive.writestr(f"{stem}.dist-info/METADATA", "\n".join([*heading, *fields, ""]))
        archive.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{stem}.dist-info/RECORD", "")


class Image:
    """A Python with pip, which sees only this folder's packages."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "env", symlinks=True)
        [self._packages] = folder.glob("env/lib/*/site-packages")
        (self._packages / "pip").symlink_to(metadata.distribution("pip").locate_file("pip"))
        extras = []
        for major in (12, 13):
            for version in ("9.10", "9.19", "9.20"):
                wheel(folder, f"nvidia-cudnn-cu{major}", version)
            for minor in (1, 2):
                wheel(folder, "cuda-bindings", f"{major}.{minor}")
            extras += [f"Provides-Extra: cuda{major}", f"Provides-Extra: cuda{major}-libs"]
            extras += [f'Requires-Dist: cuda-bindings=={major}.*; extra == "cuda{major}"']
            extras += [f'Requires-Dist: nvidia-cudnn-cu{major}>=9.19; extra == "cuda{major}-libs"']
        wheel(folder, "pretune", 1, *extras)
        (folder / "backend.py").write_text(BACKEND)
        (folder / "pyproject.toml").write_text(
            '[build-system]\nrequires=[]\nbuild-backend="backend"\nbackend-path=["."]'
        )
        (folder / "constraints.txt").write_text(
            "cuda-bindings==13.1\nnvidia-cudnn-cu12==9.19\nnvidia-cudnn-cu13==9.19\n"
        )

    def python(self, *arguments):
        env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": self.folder.as_uri(), "PIP_CONFIG_FILE": os.devnull}
        return subprocess.run([self.folder / "env/bin/python", *arguments], env=env, capture_output=True, text=True)

    def offer_torch(self, cuda, *requirements):
        code = f"class version: cuda = {cuda!r}"
        wheel(self.folder, "torch", "2.11+mine", *(f"Requires-Dist: {each}" for each in requirements), code=code)

    def add_torch(self, cuda, *requirements):
        self.offer_torch(cuda, *requirements)
        assert self.python("-m", "pip", "install", "torch").returncode == 0
        next(self.folder.glob("torch-*.whl")).unlink()

    def install(self, extras, torch=""):
        return self.python(DEPLOY / "docker/install.py", self.folder, extras, torch)

    @property
    def packages(self):
        return {each.name: each.version for each in metadata.distributions(path=[str(self._packages)])}


@pytest.fixture
def image(tmp_path):
    return Image(tmp_path)


@pytest.mark.parametrize(
    ("extras", "packages"),
    [
        ("auto", {"cuda-bindings": "13.1", "nvidia-cudnn-cu13": "9.19"}),
        ("cuda12,cuda12-libs", {"cuda-bindings": "12.2", "nvidia-cudnn-cu12": "9.19"}),
        ("", {}),
    ],
)
def test_alone_it_takes_the_tested_libraries(image, extras, packages):
    done = image.install(extras)
    assert done.returncode == 0, done.stderr
    assert image.packages == {"pretune": "1"} | packages


def test_by_default_a_bare_image_gets_pytorch_with_its_libraries_and_the_other_tested_pins(image):
    image.offer_torch("13.0", "nvidia-cudnn-cu13==9.20")
    done = image.install(*(re.search(rf"^ARG {name}=(.*)", DOCKERFILE, re.M)[1] for name in ("EXTRAS", "TORCH")))
    assert done.returncode == 0, done.stderr
    assert image.packages == {
        "pretune": "1",
        "torch": "2.11+mine",
        "nvidia-cudnn-cu13": "9.20",
        "cuda-bindings": "13.1",
    }


def test_on_top_of_pytorch_no_library_changes(image):
    image.add_torch("12.8", "nvidia-cudnn-cu12==9.10")
    before = image.packages
    done = image.install("auto", "torch==9")
    assert done.returncode == 0, done.stderr
    assert image.packages == before | {"pretune": "1", "cuda-bindings": "12.2"}

    replacing, shadowing = image.install("cuda12-libs"), image.install("cuda13-libs")
    assert replacing.returncode == 1 and "and keep nvidia-cudnn-cu12==9.10" in replacing.stderr
    assert shadowing.returncode == 1 and "added nvidia-cudnn-cu13" in shadowing.stderr


def test_a_pytorch_without_cuda_is_refused(image):
    image.add_torch(None)
    done = image.install("auto")
    assert done.returncode == 1 and "not built for CUDA 12 or 13" in done.stderr


@pytest.mark.parametrize("inherited", [[], ["/opt/base/lib"]])
def test_gkes_driver_is_found_after_the_bases_libraries_and_no_entry_is_empty(inherited):
    """An empty entry would be the working folder. A shell expands the line as Docker does."""
    value = re.search(r"^ENV LD_LIBRARY_PATH=(.*)", DOCKERFILE, re.M)[1]
    env = {"LD_LIBRARY_PATH": inherited[0]} if inherited else {}
    path = subprocess.check_output(["/bin/sh", "-c", f'printf %s "{value}"'], env=env, text=True)
    assert path.split(":") == [*inherited, "/usr/local/nvidia/lib64", "/usr/local/nvidia/lib"]
