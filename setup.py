from setuptools import find_packages, setup

# One distribution, three source roots. The roots hold no __init__.py: a package
# named `kernels` would shadow the one that transformers imports.
ROOTS = {"tiltlm_kernels": "kernels", "tiltlm_engine": "engine", "tiltlm": "bindings"}

setup(
    packages=[package for root in ROOTS.values() for package in find_packages(root)],
    package_dir={name: f"{root}/{name}" for name, root in ROOTS.items()},
    package_data={name: ["py.typed"] for name in ROOTS} | {"tiltlm_engine.heads": ["packaged/*"]},
)
