"""Install pretune.pth beside the package, which pyproject.toml has no way to say."""

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithHook(build_py):
    def run(self) -> None:
        super().run()
        root = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.copy_file("pretune/torch/startup/pretune.pth", root)


setup(cmdclass={"build_py": BuildWithHook})
