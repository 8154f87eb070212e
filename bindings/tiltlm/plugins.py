"""Imports the modules in which users register their own controls."""

import importlib
import os
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from tiltlm_engine.base.errors import TiltError


def import_plugin(module: str) -> None:
    """Imports a module, given its name or the path of a .py file."""
    try:
        if spec := module.endswith(".py") and spec_from_file_location(f"tiltlm_plugin_{Path(module).stem}", module):
            sys.modules[spec.name] = plugin = module_from_spec(spec)
            spec.loader.exec_module(plugin)  # type: ignore[union-attr]
        else:
            sys.path.append(os.getcwd())  # last, so that it shadows nothing
            importlib.import_module(module)
    except Exception as error:
        raise TiltError(f"--plugin {module} failed to load: {error!r}") from error
