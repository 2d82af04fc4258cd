"""Stands in for a node: runs one namespace's Pods as containers, and answers for its Services.

Commands, variables, mounts, users, probes, hooks and grace periods all come from the Pods. It
probes more often than they ask, and knows nothing of resources or network policies.
"""

import base64
import collections
import contextlib
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import httpx

from tests.deploy.containers import (
    Container,
    Mount,
    Names,
    client_on,
    container_network,
    read_image,
    sandbox,
)
from tests.deploy.control_plane import Namespace
from tests.deploy.programs import LOG_TAIL_CHARACTERS, Json, selects
from tests.support.network import Host, Network

_PERIOD_SECONDS = 0.2
_NUM_HOSTS = 10


def expand(argument: str, env: Mapping[str, str]) -> str:
    """Kubernetes' own expansion of $(NAME) and $$."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: env.get(m[1], m[0]) if m[1] else "$", argument)


class Pod:
    def __init__(self, definition: Json, host: Host, container: Container, log: Path) -> None:
        self.metadata: Json = definition["metadata"]
        self.spec: Json = definition["spec"]
        self.name: str = self.metadata["name"]
        self.host, self.container, self.log = host, container, log
        self.started = self.ready = self.terminating = False
        self.failed_liveness = False
        # When each kind of probe last passed.
        self.passed: dict[str, float] = {}
        # None while it runs.
        self.exit_status: int | None = None

    def port(self, name: str) -> int:
        ports = self.spec["containers"][0]["ports"]
        return int(next(port["containerPort"] for port in ports if port["name"] == name))


class Kubelet:
    def __init__(
        self, namespace: Namespace, network: Network, folder: Path, claims: Mapping[str, Path]
    ) -> None:
        self.namespace, self.hub = namespace, network.hub
        # Every one that has run here, oldest first.
        self.pods: list[Pod] = []
        self._folder, self._claims = folder, claims
        self._free_hosts = collections.deque(network.hosts)
        self._names = Names(folder)
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._watch)]
        # Like the real one, it does not check a probed server's certificate.
        self._prober = client_on(network.hub, verify=False)
        self._threads[0].start()

    def close(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()
        self._prober.close()

    def running(self, selector: dict[str, str]) -> list[Pod]:
        return [p for p in self.pods if p.exit_status is None and selects(selector, p.metadata)]

    def endpoints(self, service: Json) -> list[Pod]:
        pods = self.running(service["spec"]["selector"])
        if service["spec"].get("publishNotReadyAddresses"):
            return pods
        return [pod for pod in pods if pod.ready and not pod.terminating]

    def secret(self, name: str) -> dict[str, bytes]:
        data = self.namespace.get(f"secrets/{name}")["data"]
        return {key: base64.b64decode(value) for key, value in data.items()}

    def logs(self) -> str:
        return "\n".join(
            f"--- {p.name}\n{p.log.read_text()[-LOG_TAIL_CHARACTERS:]}" for p in self.pods
        )

    def _watch(self) -> None:
        known: dict[str, Pod] = {}
        while not self._stop.wait(_PERIOD_SECONDS):
            # Listed first, so that a new Pod finds every name that was there when it was made.
            definitions = self.namespace.items("pods")
            self._names.publish(
                [
                    (
                        f"{s['metadata']['name']}.{self.namespace.name}.svc.cluster.local",
                        pod.host.address,
                    )
                    for s in self.namespace.items("services")
                    for pod in self.endpoints(s)
                ]
            )
            for definition in definitions:
                metadata = definition["metadata"]
                if metadata["uid"] not in known:
                    known[metadata["uid"]] = self._start(definition)
                known[metadata["uid"]].terminating = "deletionTimestamp" in metadata

    def _start(self, definition: Json) -> Pod:
        name, spec = definition["metadata"]["name"], definition["spec"]
        # The API server gives a grace period only to a Pod that has a node.
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": "node"}}
        self.namespace.create(f"pods/{name}/binding", binding)
        folder = self._folder / definition["metadata"]["uid"]
        folder.mkdir()
        (container,) = spec["containers"]
        volumes = {volume["name"]: volume for volume in spec.get("volumes", [])}
        mounts = [
            Mount(mount["mountPath"], self._source(volumes[mount["name"]], folder))
            for mount in container.get("volumeMounts", [])
        ]
        env = {variable["name"]: self._value(variable) for variable in container.get("env", [])}
        user = "{runAsUser}:{runAsGroup}".format(**spec["securityContext"])
        host = self._free_hosts.popleft()
        command = sandbox(host, self._names, user, mounts)
        command += [expand(word, env) for word in container["command"] + container["args"]]
        log = folder / "log"
        pod = Pod(definition, host, Container(command, read_image().env | env, log), log)
        self.pods.append(pod)
        self._threads.append(threading.Thread(target=self._tend, args=(pod,)))
        self._threads[-1].start()
        return pod

    def _value(self, variable: Json) -> str:
        if "value" in variable:
            return str(variable["value"])
        reference = variable["valueFrom"]["secretKeyRef"]
        return self.secret(reference["name"])[reference["key"]].decode()

    def _source(self, volume: Json, pod_folder: Path) -> Path | None:
        if "emptyDir" in volume:
            return None
        if "persistentVolumeClaim" in volume:
            return self._claims[volume["persistentVolumeClaim"]["claimName"]]
        data = self.secret(volume["secret"]["secretName"])
        folder: Path = pod_folder / volume["name"]
        folder.mkdir()
        for item in volume["secret"].get("items") or [{"key": key, "path": key} for key in data]:
            (folder / item["path"]).write_bytes(data[item["key"]])
        return folder

    def _tend(self, pod: Pod) -> None:
        """Follows a Pod to its end. It is never restarted, so its ReplicaSet makes another."""
        process = pod.container.process
        with contextlib.closing(pod.container):
            while process.poll() is None and not pod.terminating:
                self._probe(pod)
                if self._stop.wait(_PERIOD_SECONDS * (5 if pod.ready else 1)):
                    return
            if process.poll() is None:
                self._terminate(pod)
        pod.exit_status, pod.ready = process.returncode, False
        # One that cannot start stays pending, or it would be replaced without end.
        if pod.started or pod.spec["restartPolicy"] == "Never":
            self._report(pod, "Failed" if pod.exit_status else "Succeeded")
        if pod.terminating:
            self.namespace.api.delete(self.namespace.url(f"pods/{pod.name}?gracePeriodSeconds=0"))
        self._free_hosts.append(pod.host)

    def _terminate(self, pod: Pod) -> None:
        deadline = time.monotonic() + pod.spec["terminationGracePeriodSeconds"]
        if hooks := pod.spec["containers"][0].get("lifecycle"):
            self._stop.wait(hooks["preStop"]["sleep"]["seconds"])
        pod.container.send_signal(signal.SIGTERM)
        while pod.container.process.poll() is None and time.monotonic() < deadline:
            if self._stop.wait(_PERIOD_SECONDS):
                return

    def _probe(self, pod: Pod) -> None:
        pod.started = pod.started or self._holds(pod, "startupProbe")
        if not pod.started:
            return
        pod.failed_liveness |= not self._holds(pod, "livenessProbe")
        if (ready := self._holds(pod, "readinessProbe")) != pod.ready:
            pod.ready = ready
            self._report(pod, "Running")

    def _holds(self, pod: Pod, kind: str) -> bool:
        """Whether a probe passes, or last did so recently that it is still forgiven."""
        probe = pod.spec["containers"][0].get(kind)
        if probe is None:
            return True
        get = probe["httpGet"]
        url = f"{get['scheme'].lower()}://{pod.host.address}:{pod.port(get['port'])}{get['path']}"
        with contextlib.suppress(httpx.TransportError):
            if self._prober.get(url).is_success:
                pod.passed[kind] = time.monotonic()
        patience: int = probe["periodSeconds"] * probe["failureThreshold"]
        return kind in pod.passed and time.monotonic() - pod.passed[kind] < patience

    def _report(self, pod: Pod, phase: str) -> None:
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        condition = {"type": "Ready", "status": str(pod.ready), "lastTransitionTime": now}
        status = {"phase": phase, "podIP": pod.host.address, "conditions": [condition]}
        response = self.namespace.patch(f"pods/{pod.name}/status", {"status": status})
        assert response.is_success or response.status_code == 404, response.text


@contextlib.contextmanager
def start_kubelet(
    namespace: Namespace, folder: Path, claims: Mapping[str, Path] | None = None
) -> Iterator[Kubelet]:
    """`claims` has the folder of each PersistentVolumeClaim. Shows the logs if the block fails."""
    with (
        container_network(_NUM_HOSTS) as network,
        contextlib.closing(Kubelet(namespace, network, folder, claims or {})) as kubelet,
    ):
        try:
            yield kubelet
        except BaseException:
            print(kubelet.logs(), file=sys.stderr)
            raise
