"""The files of each package, laid out as they are installed."""

import gzip
import shutil
import sys
from importlib.metadata import distributions
from pathlib import Path

from package import HERE, PYTHON, REPO, Package, put, run

UNITS = REPO / "systemd"
LIBRARIES = f"lib/{PYTHON}/site-packages"
# Nothing reads these at run time.
UNUSED = ("bin", "share", "etc", "*/**/tests", "*/test", "pyarrow/include", "pyarrow/src", "*-info/direct_url.json")


def daemon(work: Path, wheels: Path, extras: str, version: str) -> Package:
    tree = work / "tree"
    libraries = _environment(work, "hpcpower", REPO, extras, wheels)
    for program, module in (("hpcpowerctl", "hpcpower.cli.main"), ("hpcpowerd", "hpcpower.service.main")):
        _launcher(tree, "hpcpower", program, module)
    run(sys.executable, "-B", "-S", HERE / "manuals.py", libraries, tree / "usr/share", version)
    _documents(tree, "hpcpower", *sorted((REPO / "docs").glob("*.md")))
    return Package(
        "hpcpower",
        "job power prediction and power budgets for batch clusters",
        "The daemon and hpcpowerctl, for the host that runs the Slurm or PBS controller. The daemon predicts each "
        "job's power when it is submitted, and has the scheduler hold a power budget.",
        tree,
        ["/usr/lib/hpcpower"],
        [UNITS / "hpcpowerd.service", UNITS / "hpcpower-watchdog.service"],
        _listed(libraries),
    )


def collector(work: Path, wheels: Path) -> Package:
    name, tree = "hpcpower-collector", work / "tree"
    libraries = _environment(work, name, REPO / "collectors", "", wheels)
    _launcher(tree, name, name, "hpcpower_collector.main")
    for script in (REPO / "collectors/hpcpower_collector/slurm").glob("*.sh"):
        put(tree / "usr/lib" / name / script.name, script.read_bytes(), 0o755)
    put(tree / f"usr/share/man/man8/{name}.8.gz", gzip.compress((HERE / f"{name}.8").read_bytes(), mtime=0))
    put(tree / "usr/share/bash-completion/completions" / name, (HERE / f"{name}.bash").read_bytes())
    put(tree / f"usr/share/{name}/{name}-caps.conf", (UNITS / f"{name}-caps.conf").read_bytes())
    _documents(tree, name, REPO / "docs/collector.md")
    return Package(
        name,
        "power measurement on a compute node, for hpcpower",
        "Measures the power of a node, divides it between the jobs there, and reports it to the hpcpower daemon. It "
        "has no machine-learning libraries.",
        tree,
        [f"/usr/lib/{name}", f"/usr/share/{name}"],
        [UNITS / f"{name}.service"],
        _listed(libraries),
    )


def slurm(work: Path, lua: str) -> Package:
    tree = work / "tree"
    run("make", "-s", "-C", REPO / "plugin/slurm", "install", f"LUA={lua}", f"BUILD={work}/build", f"DESTDIR={tree}")
    run("strip", "--strip-unneeded", "--remove-section=.comment", tree / "usr/lib/hpcpower/hpcpower_shim.so")
    _documents(tree, "hpcpower-slurm", REPO / "docs/slurm-plugin.md")
    return Package(
        "hpcpower-slurm",
        "Slurm submit plugin for hpcpower",
        f"Asks the hpcpower daemon for each job's power, and reserves it as a licence. It is for a Slurm built with "
        f"Lua {lua}, and does nothing until `hpcpowerctl setup slurm` has chained it.",
        tree,
        ["/usr/lib/hpcpower", "/usr/share/hpcpower"],
    )


def _environment(work: Path, name: str, project: Path, extras: str, wheels: Path) -> Path:
    """A virtual environment on the system's interpreter. Returns its folder of libraries."""
    pip, home = (sys.executable, "-m", "pip", "--quiet"), work / "tree/usr/lib" / name / "venv"
    run(*pip, "wheel", "--no-deps", "--wheel-dir", work, project)
    wanted = f"{next(work.glob('*.whl'))}" + (f"[{extras}]" if extras else "")
    wheels.mkdir(parents=True, exist_ok=True)
    run(*pip, "wheel", "--prefer-binary", "--find-links", wheels, "--wheel-dir", wheels, wanted)
    libraries = home / LIBRARIES
    options = ("--no-index", "--no-compile", "--no-warn-conflicts", "--root-user-action=ignore")
    run(*pip, "install", *options, "--find-links", wheels, "--target", libraries, wanted)
    for path in [path for pattern in UNUSED for path in libraries.glob(pattern)]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    for path in libraries.rglob("*"):
        path.chmod(0o755 if path.is_dir() or path.suffix == ".sh" else 0o644)
    put(home / "pyvenv.cfg", "home = /usr/bin\ninclude-system-site-packages = false\n")
    (home / "bin").mkdir()
    (home / "bin/python").symlink_to(f"../../../../bin/{PYTHON}")
    return libraries


def _launcher(tree: Path, name: str, program: str, module: str) -> None:
    # -I: on a cluster, environment modules often leave a PYTHONPATH behind.
    text = f"#!/usr/lib/{name}/venv/bin/python -I\nfrom {module} import main\n\nraise SystemExit(main())\n"
    put(tree / "usr/bin" / program, text, 0o755)


def _documents(tree: Path, name: str, *pages: Path) -> None:
    for page in pages:
        put(tree / "usr/share/doc" / name / page.name, page.read_bytes())


def _listed(libraries: Path) -> list[str]:
    found = distributions(path=[str(libraries)])
    return sorted(f"{each.name} {each.version}" for each in found if not each.name.startswith("hpcpower"))
