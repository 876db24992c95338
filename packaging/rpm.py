"""A package's tree as an rpm."""

import platform
import textwrap
from pathlib import Path

from package import PYTHON, REPO, Package, Release, put, run

PROGRAM = "rpmbuild"
LUA = "5.4"
# Only the plugin links to the system's libraries; a bundle must neither offer nor ask for its own.
_BUNDLE_NEEDS = f"AutoReqProv: no\nRequires: /usr/bin/{PYTHON}, glibc, libgcc, libstdc++"
STEPS = {
    "pre": "forget_bytecode",
    "posttrans": "installed",
    "preun": 'if [ "$1" = 0 ]; then removing; fi',
    "postun": "removed",
}


def build(package: Package, release: Release, work: Path) -> Path:
    name, root = package.name, work / "root"
    package.copy_to(root, "usr/lib/systemd/system")
    put(root / "usr/share/licenses" / name / "LICENSE", (REPO / "LICENSE").read_bytes())
    put(root / "usr/share/licenses" / name / "COPYRIGHT", package.copyright)
    if (zsh := root / "usr/share/zsh/vendor-completions").exists():
        zsh.rename(zsh.with_name("site-functions"))
    folders = [*package.own_folders, f"/usr/share/doc/{name}", f"/usr/share/licenses/{name}"]
    paths = (f"/{path.relative_to(root)}" for path in root.rglob("*") if not path.is_dir())
    loose = [path for path in paths if not path.startswith(tuple(f"{folder}/" for folder in folders))]
    scripts = (f"%{step}\ncontrol=systemctl\n{package.script}\n{call}\n" for step, call in STEPS.items())
    spec = [
        f"Name: {name}\nVersion: {release.version}\nRelease: {release.revision}\nPackager: {release.maintainer}",
        f"Summary: {package.summary[0].upper()}{package.summary[1:]}\nLicense: Apache-2.0",
        _BUNDLE_NEEDS if package.bundled else "",
        *(f"Provides: bundled(python3dist({line.lower().replace(' ', ')) = ')}" for line in package.bundled),
        f"%description\n{textwrap.fill(package.description, 79)}\n",
        *(scripts if package.script else ()),
        "%files\n%defattr(-,root,root,-)",
        *folders,
        *loose,
    ]
    put(work / "package.spec", "\n".join(spec) + "\n")
    result = release.output / f"{name}-{release.version}-{release.revision}.{platform.machine()}.rpm"
    settings = {
        "_topdir": work,
        "_dbpath": work / "database",
        "_rpmdir": release.output,
        "_rpmfilename": result.name,
        "_build_id_links": "none",
        "_binary_payload": "w1.zstdio" if release.quick else "w12.zstdio",
    }
    defines = (f"--define={key} {value}" for key, value in settings.items())
    run(PROGRAM, "-bb", "--quiet", f"--buildroot={root}", *defines, work / "package.spec")
    return result
