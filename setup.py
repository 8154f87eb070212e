"""Declares the packages, and builds the optional C kernels."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from glob import glob

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

# One distribution, three source roots. The roots hold no __init__.py: a package
# named `kernels` would shadow the one that transformers imports.
ROOTS = {"tiltlm_kernels": "kernels", "tiltlm_engine": "engine", "tiltlm": "bindings"}

# Optional: where this does not compile, torch operations do the same work.
OPTIONS = {"depends": glob("kernels/tiltlm_kernels/**/*.h", recursive=True), "libraries": ["m"], "optional": True}
NATIVE = Extension(
    "tiltlm_kernels._native",
    sorted(glob("kernels/tiltlm_kernels/*/*.c")),
    extra_compile_args=["-O3", "-g0", "-fopenmp", "-fno-trapping-math"],
    # It links no OpenMP, and takes torch's as it loads: one that a wheel bundled would compete for the cores.
    # It also uses nothing of Python, so one wheel serves every version.
    py_limited_api="bdist_wheel" in sys.argv,
    **OPTIONS,
)
QUANTISED_ONLY = Extension(
    "tiltlm_kernels._quantised",
    [f"kernels/tiltlm_kernels/{x}.c" for x in ("cpu/isas", "quantised/quantised", "quantised/microkernels")],
    extra_compile_args=["-O3", "-fopenmp-simd"],
    **OPTIONS,
)
EXTENSIONS = {"linux": [NATIVE], "darwin": [QUANTISED_ONLY]}


class ParallelBuild(build_ext):
    """setuptools compiles an extension's files one after another, which would be a third of an install's time."""

    def build_extensions(self) -> None:
        compile_files = self.compiler.compile

        def compile_in_parallel(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: compile_files([source], **options)[0], sources))

        self.compiler.compile = compile_in_parallel
        super().build_extensions()


setup(
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
    cmdclass={"build_ext": ParallelBuild},
    ext_modules=EXTENSIONS.get(sys.platform, []) if sys.maxsize > 2**32 else [],
    packages=[package for root in ROOTS.values() for package in find_packages(root)],
    package_dir={name: f"{root}/{name}" for name, root in ROOTS.items()},
    package_data={name: ["py.typed"] for name in ROOTS}
    | {f"tiltlm_engine.assets.{kind}": ["packaged/*"] for kind in ("heads", "vectors")}
    | {"tiltlm_engine.assets.traits": ["pairs/*"], "tiltlm.server": ["page/*"]},
)
