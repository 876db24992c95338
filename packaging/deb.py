"""A package's tree as a deb."""

import email.utils
import gzip
import hashlib
import platform
import textwrap
from pathlib import Path

from package import HERE, PYTHON, Package, Release, put, run

PROGRAM = "dpkg-deb"
LUA = "5.1"
# pip has chosen wheels that run on this C library.
_BUNDLE_NEEDS = f"{PYTHON}, libc6 (>= {platform.libc_ver()[1]}), libgcc-s1, libstdc++6, zlib1g"
RELATIONS = {
    "hpcpower": f"Depends: {_BUNDLE_NEEDS}, tzdata\nSuggests: hpcpower-slurm, libmunge2",
    "hpcpower-collector": f"Depends: {_BUNDLE_NEEDS}\nSuggests: ipmitool, libmunge2",
    "hpcpower-slurm": f"Depends: libc6 (>= {platform.libc_ver()[1]}), libnghttp2-14, libprotobuf-c1\n"
    "Enhances: slurmctld",
}
STEPS = {
    "postinst": "configure | abort-upgrade | abort-remove) installed ;;",
    "prerm": "remove) removing ;;\nupgrade) forget_bytecode ;;",
    "postrm": "remove) removed ;;\npurge) purged ;;",
}


def build(package: Package, release: Release, root: Path) -> Path:
    name, version = package.name, f"{release.version}-{release.revision}"
    architecture = run("dpkg", "--print-architecture").strip()
    package.copy_to(root, "lib/systemd/system")
    documents = root / "usr/share/doc" / name
    put(documents / "copyright", f"{package.copyright}\nSee /usr/share/common-licenses/Apache-2.0.\n")
    entry = f"{name} ({version}) unstable; urgency=medium\n\n  * Build of hpcpower {release.version}.\n\n"
    entry += f" -- {release.maintainer}  {email.utils.formatdate(localtime=True)}\n"
    put(documents / "changelog.Debian.gz", gzip.compress(entry.encode(), mtime=0))
    if package.bundled:
        overrides = (HERE / "lintian-overrides").read_text().format(package=name)
        put(root / "usr/share/lintian/overrides" / name, overrides)

    files = sorted(path for path in root.rglob("*") if path.is_file() and not path.is_symlink())
    sums = (f"{hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()}  " for path in files)
    put(root / "DEBIAN/md5sums", "".join(f"{each}{p.relative_to(root)}\n" for each, p in zip(sums, files, strict=True)))
    control = [
        f"Package: {name}\nVersion: {version}\nArchitecture: {architecture}\nMaintainer: {release.maintainer}",
        f"Installed-Size: {sum(-(-path.stat().st_size // 1024) for path in files)}",
        f"{RELATIONS[name]}\nSection: admin\nPriority: optional\nDescription: {package.summary}",
        textwrap.fill(package.description, 79, initial_indent=" ", subsequent_indent=" "),
    ]
    put(root / "DEBIAN/control", "\n".join(control) + "\n")
    for step, cases in STEPS.items() if package.script else ():
        script = f"#!/bin/sh\nset -e\ncontrol=deb-systemd-invoke\n{package.script}\ncase $1 in\n{cases}\nesac\n"
        put(root / "DEBIAN" / step, script, 0o755)

    result = release.output / f"{name}_{version}_{architecture}.deb"
    run(PROGRAM, "--root-owner-group", *(["-Zgzip", "-z1"] if release.quick else ["-Zxz"]), "--build", root, result)
    return result
