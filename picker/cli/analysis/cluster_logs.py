"""`--namespace`: copies the decision logs of a chart's replicas out of a cluster.

It goes through `kubectl exec`, so the cluster's own access rules guard the log, and the user's
contexts and credential plugins work as they always do.
"""

import contextlib
import functools
import gzip
import json
import re
import shutil
import subprocess
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import click

from picker.cli.options import PATH, stacked
from picker.cli.output import progress_bar
from picker.errors import InputError
from picker.records import DECISION_SUFFIX, SNAPSHOT_SUFFIX

_Object = dict[str, Any]

_RELEASE_LABEL = "app.kubernetes.io/instance"
_SUFFIXES = (DECISION_SUFFIX, SNAPSHOT_SUFFIX)
_LOG_FILE = re.compile(rf"\w[\w.-]{{0,200}}({'|'.join(map(re.escape, _SUFFIXES))})", re.ASCII)
_SPARE_DISK_BYTES = 256 << 20
_MAX_FILES = 100_000

# Runs beside the picker, and writes the log as a gzipped tar. Unlike `tar`, it takes it calmly when
# the picker appends to a file or deletes an old one meanwhile.
_PACK = """
import gzip, os, sys, tarfile
os.nice(19)
os.chdir(sys.argv[1])
with gzip.open(sys.stdout.buffer, "wb", 1) as out, tarfile.open(fileobj=out, mode="w|") as archive:
    for name in sorted(os.listdir()):
        if name.endswith(tuple(sys.argv[2:])) and os.path.isfile(name):
            try:
                file = open(name, "rb")
            except FileNotFoundError:
                continue
            with file:
                member = tarfile.TarInfo(name)
                member.size = os.fstat(file.fileno()).st_size
                archive.addfile(member, file)
"""


def log_sources(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the command `log_dirs`: the folders that the user named, and a cluster's logs."""

    @functools.wraps(command)
    def run(log_dirs: tuple[Path, ...], namespace: str | None, **given: Any) -> Any:
        cluster = {name: given.pop(name) for name in ("release", "context", "kubeconfig")}
        kept = given.pop("save_logs")
        if not namespace:
            if kept or any(cluster.values()):
                raise InputError("a cluster's logs need --namespace")
            if not log_dirs:
                raise InputError("give a LOG_DIR, or --namespace for a picker on Kubernetes")
            return command(log_dirs=log_dirs, **given)
        kubectl = _Kubectl(namespace, cluster["context"], cluster["kubeconfig"])
        with contextlib.ExitStack() as cleanup:
            folder = kept or Path(cleanup.enter_context(tempfile.TemporaryDirectory("-picker")))
            _copy_logs(kubectl, cluster["release"], folder)
            return command(log_dirs=(*log_dirs, folder), **given)

    return stacked(
        click.argument("log_dirs", metavar="[LOG_DIR]...", nargs=-1, type=PATH),
        click.option(
            "-n",
            "--namespace",
            metavar="NAME",
            help="Copy the logs of the pickers there, with kubectl.",
        ),
        click.option("--release", metavar="NAME", help="The Helm release, if there are several."),
        click.option("--context", metavar="NAME", help="As for kubectl."),
        click.option("--kubeconfig", metavar="FILE", help="As for kubectl."),
        click.option("--save-logs", type=PATH, metavar="DIR", help="Keep the copied logs here."),
    )(run)


class _Kubectl:
    def __init__(self, namespace: str, context: str | None, kubeconfig: str | None) -> None:
        if not (program := shutil.which("kubectl")):
            raise InputError("--namespace needs kubectl on PATH")
        self.namespace = namespace
        flags = {"namespace": namespace, "context": context, "kubeconfig": kubeconfig}
        self._command = [program, *(f"--{flag}={value}" for flag, value in flags.items() if value)]

    def pickers(self, kind: str) -> list[_Object]:
        """The objects of this kind that the chart has made."""
        selector = "--selector=app.kubernetes.io/name=picker"
        with self.output("get", kind, selector, "--output=json", "--request-timeout=30s") as text:
            listing = text.read()
        items: list[_Object] = json.loads(listing)["items"]
        return items

    @contextlib.contextmanager
    def output(self, *arguments: str) -> Iterator[IO[bytes]]:
        """Its standard output, to be read to the end. If it fails, its own words are raised."""
        with tempfile.TemporaryFile() as errors:
            command = [*self._command, *arguments]
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) as process:
                assert process.stdout
                try:
                    yield process.stdout
                except BaseException:
                    process.kill()
                    raise
            if process.returncode:
                errors.seek(0)
                lines = errors.read().decode(errors="replace").strip().splitlines() or ["no reason"]
                said = "".join(filter(str.isprintable, lines[-1][:400]))
                raise InputError(f"kubectl {' '.join(arguments[:2])} failed: {said}")


class _Log(NamedTuple):
    """A volume with a log, and a pod that mounts it."""

    name: str  # Of its claim, or else of its pod.
    pod: str
    folder: str
    is_running: bool


def _copy_logs(kubectl: _Kubectl, release: str | None, folder: Path) -> None:
    """Each volume's files go into a folder of their own, under `folder`."""
    release, pods = _one_release(kubectl.pickers("pods"), release, kubectl.namespace)
    found = sorted(filter(None, map(_log_of, pods)), key=lambda log: log.is_running)
    logs = {log.name: log for log in found}  # Of replicas that share a claim, a running one stays.
    if not logs:
        raise InputError(f"release {release} keeps no decision log: set the chart's log.storage")
    running = [log for log in logs.values() if log.is_running]
    with progress_bar() as bars:
        for log in bars.track(running, description="Copying the logs"):
            _copy_log(kubectl, log, folder / log.name)
    if stopped := ", ".join(log.pod for log in logs.values() if not log.is_running):
        raise InputError(
            f"the picker is not running in {stopped}, so its log cannot be read. Try again once it "
            "is, or use --save-logs to keep the other replicas' logs and report on that folder"
        )
    if not any(folder.rglob(f"*{DECISION_SUFFIX}")):
        raise InputError(f"release {release} has logged no request yet")
    _name_idle_claims(kubectl, release, set(logs))


def _one_release(
    pods: Sequence[_Object], wanted: str | None, namespace: str
) -> tuple[str, list[_Object]]:
    """A report is about one pool, and each release has its own."""
    releases: dict[str, list[_Object]] = {}
    for pod in pods:
        if pod["status"].get("phase") not in ("Failed", "Succeeded"):  # Evicted, and replaced.
            releases.setdefault(pod["metadata"]["labels"].get(_RELEASE_LABEL, ""), []).append(pod)
    if not releases:
        raise InputError(f"namespace {namespace} has no pod of the picker's chart")
    if wanted is None and len(releases) == 1:
        return releases.popitem()
    if wanted is None or wanted not in releases:
        names = ", ".join(sorted(releases))
        raise InputError(f"give --release one of those in namespace {namespace}: {names}")
    return wanted, releases[wanted]


def _log_of(pod: _Object) -> _Log | None:
    name, spec = pod["metadata"]["name"], pod["spec"]
    mounts = _named(spec["containers"], "picker").get("volumeMounts", ())
    if not (mount := _named(mounts, "log")):
        return None
    claim = _named(spec["volumes"], "log").get("persistentVolumeClaim", {}).get("claimName")
    state = _named(pod["status"].get("containerStatuses", ()), "picker").get("state", {})
    return _Log(claim or name, name, mount["mountPath"], "running" in state)


def _named(objects: Sequence[_Object], name: str) -> _Object:
    return next((each for each in objects if each["name"] == name), {})


def _copy_log(kubectl: _Kubectl, log: _Log, folder: Path) -> None:
    pack = ("python3", "-Ic", _PACK, log.folder, *_SUFFIXES)
    is_whole = True
    with kubectl.output("exec", log.pod, "--container=picker", "--", *pack) as archive:
        try:
            unpack(archive, folder)
        except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error):
            is_whole = False  # If kubectl failed, it has the better reason.
            if archive.read(1):
                raise InputError(f"{log.pod} sent something other than its log") from None
        except OSError as error:
            raise InputError(f"cannot write in {folder}: {error.strerror}") from None
    if not is_whole:
        raise InputError(f"the log of {log.pod} was cut short on its way: try again")


def unpack(stream: IO[bytes], folder: Path) -> None:
    """Takes only plain files with a log's name: no path, link, owner or mode is the archive's."""
    folder.mkdir(parents=True, exist_ok=True)
    with gzip.open(stream) as plain, tarfile.open(fileobj=plain, mode="r|") as archive:
        for count, member in enumerate(archive):
            if not (member.isreg() and _LOG_FILE.fullmatch(member.name)) or count >= _MAX_FILES:
                raise InputError(f"the pod sent {member.name[:80]!r}, which is no file of a log")
            if member.size > shutil.disk_usage(folder).free - _SPARE_DISK_BYTES:
                raise InputError(f"no room in {folder}: give --save-logs a folder on a larger disk")
            content = archive.extractfile(member)
            assert content
            with (folder / member.name).open("wb") as file:
                shutil.copyfileobj(content, file)
        plain.read(2 * tarfile.RECORDSIZE)  # Past the padding, gzip checks its sum.


def _name_idle_claims(kubectl: _Kubectl, release: str, read: set[str]) -> None:
    """Scaling down leaves claims behind, which no pod mounts."""
    with contextlib.suppress(InputError):  # The user may have no right to list them.
        for claim in kubectl.pickers("persistentvolumeclaims"):
            name, labels = claim["metadata"]["name"], claim["metadata"]["labels"]
            if labels.get(_RELEASE_LABEL) == release and name not in read:
                click.echo(f"Left out: the claim {name}, which no replica mounts now.", err=True)
