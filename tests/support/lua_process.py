"""A Lua interpreter that a test steers line by line."""

import json
import subprocess
import tempfile
from pathlib import Path

DRIVER = Path(__file__).parents[1] / "plugin" / "driver.lua"


def literal(value):
    """Numbers become floats, as Slurm passes them."""
    if isinstance(value, dict):
        return "{" + ",".join(f"[{literal(key)}]={literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str | Path):
        return literal(str(value).encode())
    if isinstance(value, bytes):
        return '"' + "".join(f"\\{byte:03d}" for byte in value) + '"'
    if value is None or isinstance(value, bool):
        return {None: "nil", True: "true", False: "false"}[value]
    return {"nan": "0/0", "inf": "1/0"}.get(repr(value), repr(float(value)))


class Lua:
    def __init__(self, version, env=None):
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self.process = subprocess.Popen([f"lua{version}", DRIVER], text=True, env=env, **pipes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Sanitizers report leaks as the process ends."""
        self.process.communicate()
        with self._errors:
            self._errors.seek(0)
            assert (self.process.returncode, self._errors.read()) == (0, "")

    def __call__(self, code, *values):
        """Each $ in the code stands for the next value. Returns a list of the code's results."""
        first, *rest = code.replace("\n", " ").split("$")
        line = first + "".join(literal(value) + text for value, text in zip(values, rest, strict=True))
        print(line, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())
