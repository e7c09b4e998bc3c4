"""Objects from the user's own Python files."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

from harness.errors import InputError, blamed_on


def import_object(spec: str) -> Any:
    """Run the file of `FILE.py:name`, with its folder importable as when it is run as a script."""
    file, _, name = spec.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"no such file: {file}")
    module_spec = importlib.util.spec_from_file_location(f"epsboard_user_{path.stem}", path)
    assert module_spec
    assert module_spec.loader
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    with blamed_on(f"cannot import {file}"):
        module_spec.loader.exec_module(module)
    if not hasattr(module, name):
        raise InputError(f"{file} defines nothing named {name!r}")
    return getattr(module, name)
