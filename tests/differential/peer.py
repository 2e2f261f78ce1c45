"""Finds the llama-server that LLAMA_SERVER names."""

import os
import shutil
from pathlib import Path


def llama_server():
    """Returns the options with which `running_server` starts it."""
    binary = shutil.which(os.environ.get("LLAMA_SERVER", "llama-server"))
    assert binary, "Set LLAMA_SERVER to the path of a llama-server binary."
    return {"command": [binary], "env": {"LD_LIBRARY_PATH": f"{Path(binary).parent}:{Path(binary).parents[1] / 'lib'}"}}
