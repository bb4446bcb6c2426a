"""Calls one function in its own process, and writes the result to a file. Usage: MODULE.NAME SIZE [ARGUMENT]…"""

import json
import sys
from importlib import import_module
from pathlib import Path

RESULT_FILE = "result.json"

if __name__ == "__main__":
    module, name = sys.argv[1].split(".")
    function = getattr(import_module(f"benchmarks.features.{module}"), name)
    Path(RESULT_FILE).write_text(json.dumps(function(float(sys.argv[2]), *sys.argv[3:])))
