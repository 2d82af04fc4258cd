"""Several hosts on one machine: network namespaces, joined by a bridge in one of them.

Nothing is added to the machine's own namespace. Needs Linux, iproute2 and root.
"""

import contextlib
import os
import subprocess
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# Reserved for benchmarks by RFC 2544.
_SUBNET = "198.18.0"


class NoNamespacesError(Exception):
    """This machine or this user cannot make network namespaces."""


def _ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    @property
    def launcher(self) -> tuple[str, ...]:
        """Runs a command here. Unlike `entered`, it also shows the host's devices in /sys."""
        return ("ip", "netns", "exec", self.namespace)

    def ip(self, command: str) -> None:
        _ip("-netns", self.namespace, *command.split())

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Moves this thread here, and so the threads and processes that it starts."""
        with (
            Path("/proc/thread-self/ns/net").open("rb") as home,
            Path("/var/run/netns", self.namespace).open("rb") as here,
        ):
            os.setns(here, os.CLONE_NEWNET)
            try:
                yield
            finally:
                os.setns(home, os.CLONE_NEWNET)


@dataclass(frozen=True)
class Network:
    hub: Host  # Holds the bridge.
    hosts: list[Host]

    def cut(self, index: int) -> None:
        """Drops every packet to and from a host, which is told nothing."""
        self.hub.ip(f"link set port{index} nomaster")

    def mend(self, index: int) -> None:
        self.hub.ip(f"link set port{index} master bridge0 up")


@contextlib.contextmanager
def _host(number: int) -> Iterator[Host]:
    host = Host(f"baton-test-{uuid.uuid4().hex[:12]}", f"{_SUBNET}.{number}")
    _ip("netns", "add", host.namespace)
    try:
        host.ip("link set lo up")
        yield host
    finally:
        _ip("netns", "delete", host.namespace)


def _build(stack: contextlib.ExitStack, num_hosts: int) -> Network:
    hub, *hosts = (stack.enter_context(_host(number + 1)) for number in range(num_hosts + 1))
    network = Network(hub, hosts)
    hub.ip("link add bridge0 type bridge")
    hub.ip(f"address add {hub.address}/24 dev bridge0")
    hub.ip("link set bridge0 up")
    for index, host in enumerate(hosts):
        hub.ip(f"link add port{index} type veth peer name eth0 netns {host.namespace}")
        host.ip(f"address add {host.address}/24 dev eth0")
        host.ip("link set eth0 up")
        network.mend(index)
    return network


@contextlib.contextmanager
def private_network(num_hosts: int) -> Iterator[Network]:
    """A hub and `num_hosts` hosts that reach each other and nothing else, until the block ends."""
    with contextlib.ExitStack() as stack:
        try:
            network = _build(stack, num_hosts)
        except FileNotFoundError as error:
            raise NoNamespacesError("iproute2's `ip` is not on PATH") from error
        except subprocess.CalledProcessError as error:
            raise NoNamespacesError(f"{' '.join(error.cmd)}: {error.stderr.strip()}") from error
        yield network
