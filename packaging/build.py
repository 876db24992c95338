"""Builds the deb and rpm packages. They hold all their Python libraries, so they install with no network."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import deb
import rpm
import trees
from package import REPO, Release

FORMATS = {"deb": deb, "rpm": rpm}
PARTS = ("daemon", "collector", "slurm")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--output", type=Path, default=REPO / "dist", help="where the packages go")
    parser.add_argument("--format", nargs="+", choices=FORMATS, default=list(FORMATS), help="kinds of package")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="which packages")
    parser.add_argument("--extras", default="postgres", help="the daemon's optional libraries, such as postgres,neural")
    parser.add_argument("--lua", help=f"the Lua of the site's Slurm, if not {deb.LUA} for deb and {rpm.LUA} for rpm")
    parser.add_argument("--wheels", type=Path, default=REPO / "build" / "wheels", help="keeps the libraries fetched")
    parser.add_argument("--revision", type=int, default=1, help="raise it to rebuild one version as an upgrade")
    parser.add_argument("--maintainer", default="hpcpower packagers <packages@hpcpower.invalid>", help="NAME <ADDRESS>")
    parser.add_argument("--quick", action="store_true", help="compress lightly")
    options = parser.parse_args()
    for name in options.format:
        if not shutil.which(FORMATS[name].PROGRAM):
            parser.error(f"{name} packages need {FORMATS[name].PROGRAM}; install it, or choose another --format")

    os.umask(0o022)
    options.output.mkdir(parents=True, exist_ok=True)
    version = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]["version"]
    release = Release(version, options.revision, options.maintainer, options.quick, options.output.resolve())
    with tempfile.TemporaryDirectory(prefix="hpcpower-packages-") as scratch:
        work, wheels = Path(scratch), options.wheels.resolve()
        shared = []
        if "daemon" in options.only:
            shared.append(trees.daemon(work / "daemon", wheels, options.extras, version))
        if "collector" in options.only:
            shared.append(trees.collector(work / "collector", wheels))
        for name in options.format:
            kind = FORMATS[name]
            plugins = [trees.slurm(work / f"slurm-{name}", options.lua or kind.LUA)] if "slurm" in options.only else []
            for package in (*shared, *plugins):
                print(kind.build(package, release, work / name / package.name), flush=True)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"Error: `{' '.join(map(str, error.cmd))}` failed; docs/install.md lists what the build needs.")
    except FileNotFoundError as error:
        sys.exit(f"Error: {error.filename} is missing; docs/install.md lists what the build needs.")
