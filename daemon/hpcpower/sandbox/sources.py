"""The plugin's sources, in a wheel or in a checkout."""

import subprocess
from importlib.resources import files
from pathlib import Path

from hpcpower.domain.errors import UnavailableError

SHIM_NAME = "hpcpower_shim.so"


def _share() -> Path:
    package = Path(__file__).resolve().parents[1]
    return package / "share" if (package / "share").is_dir() else package.parents[1]


def lua_script() -> Path:
    return _share() / "lua" / "hpcpower.lua"


def shim_sources() -> Path:
    return _share() / "plugin" / "slurm"


def pbs_hooks() -> Path:
    return _share() / "plugin" / "pbs"


def build_shim(out_dir: Path, lua: str = "5.1", sanitize: bool = False, target: str = "all") -> Path:
    """Builds the C module into `out_dir` and returns its path."""
    out_dir = out_dir.resolve()
    proto = files("hpcpower_proto") / "v1" / "submit.proto"
    argv = ["make", "-s", "-C", str(shim_sources()), target]
    argv += [f"BUILD={out_dir}", f"LUA={lua}", f"PROTO={proto}", f"SANITIZE={int(sanitize)}"]
    try:
        done = subprocess.run(argv, capture_output=True, text=True, timeout=180, check=False)
    except FileNotFoundError as error:
        raise UnavailableError("Cannot build the Slurm plugin: install make and a C compiler.") from error
    if done.returncode:
        raise UnavailableError(
            f"Cannot build the Slurm plugin. On Debian it needs gcc, pkg-config, liblua{lua}-dev, libnghttp2-dev, "
            f"libprotobuf-c-dev and protobuf-c-compiler.\n{done.stderr.strip()}"
        )
    return out_dir / SHIM_NAME
