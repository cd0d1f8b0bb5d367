"""Builds the binding and the kernel libraries with ninja. pyproject.toml has the metadata."""

import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))

from build_support import installation, libraries, ninja, targets  # noqa: E402
from build_support.errors import BuildError  # noqa: E402


class BuildWithNinja(build_ext):
    def run(self) -> None:
        module = Path(self.get_ext_fullpath("torch_fp8._C"))
        wanted = targets.requested()
        kernels = libraries.kernel_libraries(wanted)
        built = ninja.build([libraries.binding(module.name), *kernels], ROOT / "build" / "ninja")

        # Files are replaced, never rewritten, as a running program may have them mapped.
        folder = module.parent / "lib"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        module.unlink(missing_ok=True)
        shutil.copy(built[0], module)
        for library in built[1:]:
            shutil.copy(library, folder)
        (folder / "targets.txt").write_text(" ".join(wanted))


try:
    installation.protect_rocm_torch()  # pip asks for the metadata before it downloads anything.
    setup(ext_modules=[Extension("torch_fp8._C", [])], cmdclass={"build_ext": BuildWithNinja})
except BuildError as error:
    sys.exit(f"torch_fp8: {error}")
