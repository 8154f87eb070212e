import sys
from glob import glob

from setuptools import Extension, find_packages, setup

# One distribution, three source roots. The roots hold no __init__.py: a package
# named `kernels` would shadow the one that transformers imports.
ROOTS = {"tiltlm_kernels": "kernels", "tiltlm_engine": "engine", "tiltlm": "bindings"}

# Optional: where this does not compile, torch operations do the same work.
OPTIONS = {"depends": glob("kernels/tiltlm_kernels/**/*.h", recursive=True), "libraries": ["m"], "optional": True}
NATIVE = Extension(
    "tiltlm_kernels._native",
    sorted(glob("kernels/tiltlm_kernels/*/*.c")),
    extra_compile_args=["-O3", "-fopenmp", "-fno-trapping-math"],
    extra_link_args=["-fopenmp"],
    **OPTIONS,
)
QUANTISED_ALONE = Extension(
    "tiltlm_kernels._quantised",
    ["kernels/tiltlm_kernels/quantised/quantised.c"],
    extra_compile_args=["-O3", "-fopenmp-simd"],
    **OPTIONS,
)
EXTENSIONS = {"linux": [NATIVE], "darwin": [QUANTISED_ALONE]}

setup(
    ext_modules=EXTENSIONS.get(sys.platform, []) if sys.maxsize > 2**32 else [],
    packages=[package for root in ROOTS.values() for package in find_packages(root)],
    package_dir={name: f"{root}/{name}" for name, root in ROOTS.items()},
    package_data={name: ["py.typed"] for name in ROOTS}
    | {f"tiltlm_engine.assets.{kind}": ["packaged/*"] for kind in ("heads", "vectors")}
    | {"tiltlm.server": ["page/*"]},
)
