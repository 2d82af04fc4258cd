"""Stands in for a container engine: runs the built `baton` as an image of deploy/ would.

A container is process 1 of its own namespaces, on a host of a private network, with a read-only
root and no privileges. The system's /usr takes the place of the image's. Needs root.
"""

import contextlib
import json
import re
import shlex
import ssl
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import pytest

from tests.deploy.programs import DEPLOY, program
from tests.support.network import Host, Network, NoNamespacesError, private_network
from tests.support.server import REPOSITORY, REQUEST_SECONDS, baton_binary


@dataclass(frozen=True)
class Image:
    """What deploy/Dockerfile says of how its containers run."""

    entrypoint: list[str]
    env: dict[str, str]
    user: str  # UID:GID


def read_image() -> Image:
    text = (DEPLOY / "Dockerfile").read_text().replace("$PATH", "/usr/bin:/bin")
    lines = dict(re.findall(r"^(ENTRYPOINT|ENV|USER) (.*)", text, re.MULTILINE))
    env = dict(word.split("=", 1) for word in shlex.split(lines["ENV"]))
    return Image(json.loads(lines["ENTRYPOINT"]), env, lines["USER"])


@dataclass(frozen=True)
class Mount:
    target: str
    source: Path | None = None  # Without one, it is empty, writable and in memory.


class Names:
    """What every container's /etc/hosts says, in place of DNS."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder / "etc"
        self.folder.mkdir()
        (self.folder / "nsswitch.conf").write_text("hosts: files\n")
        (self.folder / "host.conf").write_text("multi on\n")
        self.publish([])

    def publish(self, records: Sequence[tuple[str, str]]) -> None:
        """Takes pairs of a name and an address."""
        lines = [f"{address} {name} {name}.\n" for name, address in records]
        (self.folder / "hosts.new").write_text("".join(lines))
        (self.folder / "hosts.new").replace(self.folder / "hosts")


def sandbox(host: Host, names: Names, user: str, mounts: Sequence[Mount]) -> list[str]:
    """A command that executes the rest in a new container."""
    binary = baton_binary().resolve()
    flags = ["--unshare-pid", "--unshare-ipc", "--as-pid-1", "--proc", "/proc", "--dev", "/dev"]
    for mount in mounts:
        flags += ["--perms", "755", "--dir", mount.target]
        if mount.source:
            flags += ["--ro-bind", str(mount.source), mount.target]
        else:
            flags += ["--perms", "1777", "--tmpfs", mount.target]
    # After those, since the checkout may lie in /tmp.
    system = map(Path, ("/usr", "/bin", "/lib", "/lib64", "/sys"))
    for path in (*system, REPOSITORY / ".env/build", binary.parent):
        flags += ["--perms", "755", "--dir", str(path), "--ro-bind", str(path), str(path)]
    flags += [
        "--perms",
        "755",
        "--dir",
        "/opt/baton/bin",
        "--symlink",
        str(binary),
        "/opt/baton/bin/baton",
    ]
    # Links, so that a change to the files is seen at once and whole.
    flags += ["--ro-bind", str(names.folder), "/names", "--perms", "755", "--dir", "/etc"]
    for name in ("hosts", "host.conf", "nsswitch.conf"):
        flags += ["--symlink", f"/names/{name}", f"/etc/{name}"]
    uid, gid = user.split(":")
    drop = [f"--reuid={uid}", f"--regid={gid}", "--clear-groups", "--no-new-privs"]
    ip, *enter = host.launcher
    return [
        *(program(ip), *enter),
        *(program("bwrap"), *flags, "--remount-ro", "/", "--chdir", "/"),
        *(program("setpriv"), *drop),
    ]


class Container:
    """Runs from its construction until it exits or is closed."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], log: Path) -> None:
        with log.open("wb") as file:
            self.process = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )

    def send_signal(self, number: int) -> None:
        """To process 1 of the container."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.process.pid).children():
                child.send_signal(number)

    def close(self) -> None:
        while self.process.poll() is None:
            self.send_signal(9)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(0.1)


def client_on(host: Host, url: str = "", verify: ssl.SSLContext | bool = True) -> httpx.Client:
    """An HTTP client that connects from `host`, whichever thread uses it, and anew each time."""
    transport = httpx.HTTPTransport(verify=verify, limits=httpx.Limits(max_keepalive_connections=0))
    send = transport.handle_request

    def send_from_host(request: httpx.Request) -> httpx.Response:
        with host.entered():
            return send(request)

    transport.handle_request = send_from_host
    return httpx.Client(base_url=url, transport=transport, timeout=REQUEST_SECONDS, trust_env=False)


@contextlib.contextmanager
def container_network(num_hosts: int) -> Iterator[Network]:
    """Skips the test where there can be no containers."""
    with contextlib.ExitStack() as stack:
        try:
            network = stack.enter_context(private_network(num_hosts))
        except NoNamespacesError as error:
            pytest.skip(f"needs network namespaces: {error}")
        yield network
