"""Fills a folder with the image's files: this Python environment, and what it needs of the system.

Usage: python assemble_image.py FOLDER

The Dockerfile runs it in the build stage, whose Python it prunes. Never run it anywhere else.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

ENVIRONMENT = Path("/opt/picker")
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
PACKAGES = Path(sysconfig.get_path("purelib"))
DPKG = Path("/var/lib/dpkg")

# The chart runs sh, expr and sleep, and `kubectl cp` needs tar. The rest are for a look inside.
PROGRAMS = ("sh", "expr", "sleep", "tar", "cat", "env", "id", "ls")
SYSTEM_FILES = (
    *("/bin", "/lib", "/lib64"),  # Links into /usr.
    *("/etc/group", "/etc/ld.so.cache", "/etc/nsswitch.conf", "/etc/os-release", "/etc/passwd"),
    *("/etc/debian_version", "/usr/lib/ssl/cert.pem", "/usr/lib/ssl/openssl.cnf"),
)
SYSTEM_FOLDERS = (
    *("/etc/ssl/certs", "/usr/lib/ssl/certs", "/usr/lib/locale/C.utf8"),
    *("/usr/share/common-licenses", "/usr/share/zoneinfo"),
)
UNUSED_IN_STANDARD_LIBRARY = (
    *("config-3*", "ensurepip", "idlelib", "lib2to3", "pydoc_data", "site-packages", "test"),
    *("tkinter", "turtledemo", "lib-dynload/_tkinter*", "**/__pycache__"),
)
UNUSED_IN_PACKAGES = (
    # The picker uses this client for credentials only, and none of its generated calls.
    *("kubernetes/**/client/api/[!_]*.py", "kubernetes/**/client/models/[!_]*.py"),
    *("numpy/**/tests", "numpy/_core/include", "numpy/f2py", "uvloop/**/*.c"),
    *("**/*.pyi", "**/__pycache__"),
)

# The root is read-only, so Python cannot cache bytecode there later. This writes it for what we
# import, which is a small part of what is installed, and shows that pruning broke nothing.
IMPORT_EVERYTHING = """
import importlib, pkgutil, picker, loadgen.cli, loadgen.pod.cli, openai_harmony, tokenizers
import opentelemetry.exporter.otlp.proto.grpc.trace_exporter, opentelemetry.sdk.trace.export
from huggingface_hub import hf_hub_download
from kubernetes.aio.client import ApiClient, Configuration
for module in pkgutil.walk_packages(picker.__path__, "picker."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
"""


def main(image: Path) -> None:
    if Path(sys.prefix) != ENVIRONMENT:
        sys.exit(__doc__)
    delete(STANDARD_LIBRARY, UNUSED_IN_STANDARD_LIBRARY)
    delete(PACKAGES, UNUSED_IN_PACKAGES)
    subprocess.run([sys.executable, "-Ic", IMPORT_EVERYTHING], check=True)

    wanted = [Path(shutil.which(name) or sys.exit(f"no {name} in BASE")) for name in PROGRAMS]
    for folder in (ENVIRONMENT, STANDARD_LIBRARY, *map(Path, SYSTEM_FOLDERS)):
        wanted += [folder, *folder.rglob("*")]
    wanted += [*shared_libraries(wanted), *map(Path, SYSTEM_FILES)]
    copied = {real for path in wanted for real in copy(path, image)}
    record_debian_packages(copied, image)
    (image / "tmp").mkdir()
    (image / "tmp").chmod(0o1777)


def delete(folder: Path, patterns: Iterable[str]) -> None:
    for pattern in patterns:
        for path in list(folder.glob(pattern)):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def shared_libraries(files: Iterable[Path]) -> set[Path]:
    """All that the programs and libraries among these files load."""

    def is_elf(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(4) == b"\x7fELF"

    binaries = {path.resolve() for path in files if path.is_file() and is_elf(path)}
    # It exits 1 for a static program.
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    return set(map(Path, re.findall(r"(/\S+) \(0x", listing)))


def copy(path: Path, image: Path) -> Iterator[Path]:
    """Copies a file, or a link and what it leads to. Yields each file's real path."""
    if not path.exists():
        return
    path = path.parent.resolve() / path.name
    target = image / path.relative_to("/")
    if os.path.lexists(target):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink():
        target.symlink_to(path.readlink())
        yield from copy(path.parent / path.readlink(), image)
    elif path.is_dir():
        target.mkdir()
    else:
        shutil.copy2(path, target)  # With its time, by which Python trusts the bytecode.
        yield path


def record_debian_packages(files: set[Path], image: Path) -> None:
    """Keeps the licence of each package that gave a file, and its version for image scanners."""
    names = {path.name for path in files}
    owners = {
        listing.stem.partition(":")[0]
        for listing in DPKG.glob("info/*.list")
        for path in map(Path, listing.read_text().splitlines())
        if path.name in names and path.parent.resolve() / path.name in files
    }
    for package in owners:
        list(copy(Path("/usr/share/doc", package), image))
        list(copy(Path("/usr/share/doc", package, "copyright"), image))
    entries = (DPKG / "status").read_text().strip().split("\n\n")
    status = image / DPKG.relative_to("/") / "status"
    status.parent.mkdir(parents=True)
    status.write_text("".join(f"{each}\n\n" for each in entries if each.split()[1] in owners))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
