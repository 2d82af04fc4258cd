"""A real Kubernetes control plane on loopback: etcd, the API server and its controllers."""

import contextlib
import json
import secrets
import ssl
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx
import yaml

from tests.deploy.programs import CHART, Json, daemon, example_flags, free_ports, output_of, program
from tests.support.certificates import openssl
from tests.support.server import START_SECONDS, wait_until

_CONTROLLERS = "deployment,replicaset,serviceaccount,garbagecollector"
_CUSTOM_RESOURCES = Path(__file__).with_name("custom_resources.yaml")
_GROUPS = {"deployments": "apis/apps/v1", "replicasets": "apis/apps/v1"}


@dataclass(frozen=True)
class Namespace:
    name: str
    api: httpx.Client
    kubeconfig: Path

    def url(self, resource: str) -> str:
        """Of "pods" or "pods/NAME", for example."""
        group = _GROUPS.get(resource.split("/")[0], "api/v1")
        return f"/{group}/namespaces/{self.name}/{resource}"

    def get(self, resource: str) -> Json:
        return dict(self.api.get(self.url(resource)).raise_for_status().json())

    def items(self, resource: str) -> list[Json]:
        return list(self.get(resource)["items"])

    def create(self, resource: str, body: Json) -> None:
        response = self.api.post(self.url(resource), json=body)
        assert response.is_success, response.text

    def patch(self, resource: str, body: Json) -> httpx.Response:
        headers = {"Content-Type": "application/merge-patch+json"}
        return self.api.patch(self.url(resource), content=json.dumps(body), headers=headers)

    def helm(self, *arguments: str, stdin: str = "") -> str:
        flags = (f"--namespace={self.name}", f"--kubeconfig={self.kubeconfig}")
        return output_of("helm", *arguments, *flags, stdin=stdin)

    def release(self, verb: str, examples: tuple[str, ...], values: Json, *flags: str) -> str:
        """Installs or upgrades the release `baton`."""
        sources = (*example_flags(*examples), "--values=-")
        return self.helm(verb, "baton", str(CHART), *sources, *flags, stdin=yaml.dump(values))

    def manifest(self) -> list[Json]:
        return list(filter(None, yaml.safe_load_all(self.helm("get", "manifest", "baton"))))


@dataclass(frozen=True)
class ControlPlane:
    api: httpx.Client
    kubeconfig: Path

    def new_namespace(self, level: str = "restricted") -> Namespace:
        """One that enforces a Pod Security level."""
        name = f"test-{secrets.token_hex(4)}"
        metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": level}}
        self.api.post("/api/v1/namespaces", json={"metadata": metadata}).raise_for_status()
        namespace = Namespace(name, self.api, self.kubeconfig)
        wait_until(lambda: namespace.items("serviceaccounts"), "the default service account")
        return namespace


def _write_credentials(folder: Path, url: str, token: str) -> Path:
    """One self-signed certificate serves the API, and its key signs service accounts' tokens."""
    openssl(
        *("req", "-x509", "-nodes", "-newkey", "rsa:2048", "-subj", "/CN=kubernetes"),
        *("-addext", "subjectAltName=IP:127.0.0.1"),
        *("-keyout", folder / "tls.key", "-out", folder / "tls.crt"),
    )
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    cluster = {"server": url, "certificate-authority": str(folder / "tls.crt")}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    kubeconfig = folder / "kubeconfig"
    kubeconfig.touch(0o600)
    kubeconfig.write_text(yaml.dump(config))
    return kubeconfig


def _etcd_command(folder: Path, url: str, peer_url: str) -> list[str]:
    return [
        program("etcd"),
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={url}",
        f"--advertise-client-urls={url}",
        f"--listen-peer-urls={peer_url}",
        f"--initial-advertise-peer-urls={peer_url}",
        f"--initial-cluster=default={peer_url}",
    ]


def _api_server_command(folder: Path, port: int, etcd_url: str) -> list[str]:
    return [
        program("kube-apiserver"),
        f"--etcd-servers={etcd_url}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--tls-cert-file={folder}/tls.crt",
        f"--tls-private-key-file={folder}/tls.key",
        f"--token-auth-file={folder}/tokens.csv",
        "--anonymous-auth=false",
        "--enable-priority-and-fairness=false",
        f"--service-account-issuer=https://127.0.0.1:{port}",
        f"--service-account-key-file={folder}/tls.crt",
        f"--service-account-signing-key-file={folder}/tls.key",
        # Only numbers: nothing routes or calls them.
        "--service-cluster-ip-range=198.19.0.0/24",
    ]


def _define_custom_resources(api: httpx.Client) -> None:
    paths = []
    for entry in yaml.safe_load(_CUSTOM_RESOURCES.read_text())["resources"]:
        group, version = entry["apiVersion"].split("/")
        plural = f"{entry['kind'].lower()}s"
        schema = {"openAPIV3Schema": _schema_of({"spec": entry["spec"]})}
        # The API server wants this of any group under k8s.io.
        annotations = {"api-approved.kubernetes.io": "unapproved, for a test"}
        definition = {
            "metadata": {"name": f"{plural}.{group}", "annotations": annotations},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": entry["kind"], "plural": plural},
                "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
            },
        }
        response = api.post(
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", json=definition
        )
        assert response.is_success, response.text
        paths.append(f"/apis/{group}/{version}/{plural}")
    wait_until(lambda: all(api.get(path).is_success for path in paths), "the custom resources")


def _schema_of(shape: object) -> Json:
    if isinstance(shape, dict):
        return {"type": "object", "properties": {k: _schema_of(v) for k, v in shape.items()}}
    if isinstance(shape, list):
        return {"type": "array", "items": _schema_of(shape[0])}
    if shape == "strings":
        return {"type": "object", "additionalProperties": {"type": "string"}}
    return {"type": shape}


@contextlib.contextmanager
def start_control_plane(folder: Path) -> Iterator[ControlPlane]:
    port, *etcd_ports = free_ports(3)
    etcd_url, peer_url = (f"http://127.0.0.1:{etcd_port}" for etcd_port in etcd_ports)
    url, token = f"https://127.0.0.1:{port}", secrets.token_hex()
    kubeconfig = _write_credentials(folder, url, token)
    controllers = [
        program("kube-controller-manager"),
        f"--kubeconfig={kubeconfig}",
        f"--controllers={_CONTROLLERS}",
        "--leader-elect=false",
        "--secure-port=0",
    ]
    with (
        daemon(_etcd_command(folder, etcd_url, peer_url), folder / "etcd.log"),
        daemon(_api_server_command(folder, port, etcd_url), folder / "api.log") as server,
        httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=folder / "tls.crt"),
            timeout=START_SECONDS,
            trust_env=False,
        ) as api,
    ):

        def is_ready() -> bool:
            assert server.poll() is None, "kube-apiserver has exited"
            with contextlib.suppress(httpx.TransportError):
                return bool(api.get("/readyz").is_success)
            return False

        wait_until(is_ready, "the API server", START_SECONDS)
        with daemon(controllers, folder / "controllers.log"):
            _define_custom_resources(api)
            yield ControlPlane(api, kubeconfig)
