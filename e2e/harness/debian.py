"""Unpacks packages of any Debian release into a folder, and runs their programs with that release's own libraries."""

import re
import sysconfig
from pathlib import Path

from .process import run, scratch

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
TRIPLET = sysconfig.get_config_var("MULTIARCH")


def _mirror() -> str:
    """The one that this machine's apt uses."""
    listed = run("apt-get", "indextargets", "--no-release-info", "--format=$(REPO_URI)").stdout.split()
    return min(uri for uri in listed if uri.endswith("/debian/"))


def unpack(folder: Path, release: str, packages: list[str]) -> None:
    """It needs apt and Debian's keyring, but no root: apt is given an empty system of its own."""
    state = scratch("apt")
    for part in ("lists/partial", "archives/partial"):
        (state / part).mkdir(parents=True)
    (state / "status").touch()
    (state / "sources.list").write_text(f"deb [signed-by={KEYRING}] {_mirror()} {release} main\n")
    settings = {
        "Dir::Cache": state,
        "Dir::Etc::SourceList": state / "sources.list",
        "Dir::Etc::SourceParts": state / "none",
        "Dir::State::Lists": state / "lists",
        "Dir::State::Status": state / "status",
        "Debug::NoLocking": "true",
    }

    def apt(program: str, *args: str) -> str:
        options = [f"--option={name}={value}" for name, value in settings.items()]
        return run(program, *options, *args, cwd=state / "archives", timeout=900).stdout

    apt("apt-get", "update", "--error-on=any")
    # The other dependencies are interpreters and services, which the programs run without.
    libraries = re.findall(r"Depends: (lib\S+)", apt("apt-cache", "depends", *packages))
    apt("apt-get", "install", "--yes", "--download-only", "--no-install-recommends", *libraries)
    apt("apt-get", "download", *packages)
    folder.mkdir(parents=True)
    for archive in sorted((state / "archives").glob("*.deb")):
        run("dpkg-deb", "--extract", archive, folder)
        archive.unlink()


def command(folder: Path, program: str, *private: str) -> list[str | Path]:
    """`private` names further folders of libraries, below the usual one."""
    usual = [folder / "usr/lib" / TRIPLET, folder / "lib" / TRIPLET]
    loader = next(found for place in usual for found in place.glob("ld-linux*"))
    places = [*usual, folder / "usr/lib", *(usual[0] / name for name in private)]
    return [loader, "--library-path", ":".join(map(str, places)), folder / "usr/bin" / program]
