"""A real Prometheus on a private network, and the queries of the dashboards."""

import contextlib
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx
import yaml

from tests.deploy.containers import Names, client_on
from tests.deploy.kubelet import Kubelet
from tests.deploy.programs import Json, daemon, program, selects
from tests.support.network import Host
from tests.support.server import wait_until

_ADDRESS = "127.0.0.1:9090"


@dataclass(frozen=True)
class Prometheus:
    http: httpx.Client

    def get(self, path: str, **parameters: str) -> Json:
        response = self.http.get(f"/api/v1/{path}", params=parameters)
        assert response.is_success, (parameters, response.text)
        return dict(response.json()["data"])

    def values(self, query: str) -> list[float]:
        return [float(sample["value"][1]) for sample in self.get("query", query=query)["result"]]

    def has_data(self, query: str) -> bool:
        values = self.values(query)
        return bool(values) and all(map(math.isfinite, values))

    def wait_for(self, query: str, value: float) -> None:
        wait_until(lambda: self.values(query) == [value], f"{query} to be {value}")


@contextlib.contextmanager
def start_prometheus(
    host: Host, config: Path, folder: Path, names: Names | None = None
) -> Iterator[Prometheus]:
    """Listens on the loopback of `host`, where it must be alone."""
    ip, *enter = host.launcher
    command = [program(ip), *enter]
    if names:
        command += [program("bwrap"), "--die-with-parent", "--dev-bind", "/", "/"]
        command += ["--ro-bind", str(names.folder), "/etc"]
    command += [program("prometheus"), f"--config.file={config}"]
    command += [f"--storage.tsdb.path={folder}/series", f"--web.listen-address={_ADDRESS}"]
    with (
        daemon(command, folder / "prometheus.log") as process,
        client_on(host, f"http://{_ADDRESS}") as http,
    ):

        def is_ready() -> bool:
            assert process.poll() is None, "Prometheus has exited"
            with contextlib.suppress(httpx.TransportError):
                return bool(http.get("/-/ready").is_success)
            return False

        wait_until(is_ready, "Prometheus")
        yield Prometheus(http)


class Operator:
    """Stands in for the Prometheus operator: turns a release's resources into configuration."""

    def __init__(self, kubelet: Kubelet, monitor: Json, rules: Json, folder: Path) -> None:
        self._kubelet, self._monitor, self._folder = kubelet, monitor["spec"], folder
        (folder / "rules.yml").write_text(yaml.dump(rules["spec"]))
        config = {
            "global": {"evaluation_interval": "1s"},
            "rule_files": ["rules.yml"],
            "scrape_configs": [self._job(endpoint) for endpoint in self._monitor["endpoints"]],
        }
        self.config = folder / "prometheus.yml"
        self.config.write_text(yaml.dump(config))
        self.discover()

    def discover(self) -> None:
        """Makes the Pods that run now the targets."""
        services = self._kubelet.namespace.items("services")
        selector = self._monitor["selector"]["matchLabels"]
        for endpoint in self._monitor["endpoints"]:
            targets = [
                target
                for service in services
                for port in service["spec"]["ports"]
                if selects(selector, service["metadata"]) and port["name"] == endpoint["port"]
                for target in self._targets(service, port["targetPort"])
            ]
            (self._folder / "targets.new").write_text(json.dumps(targets))
            (self._folder / "targets.new").replace(self._folder / f"{endpoint['port']}.json")

    def _targets(self, service: Json, port: str) -> Iterator[Json]:
        for pod in self._kubelet.running(service["spec"]["selector"]):
            labels = {
                "namespace": pod.metadata["namespace"],
                "service": service["metadata"]["name"],
                "pod": pod.name,
                "__meta_kubernetes_pod_name": pod.name,
            }
            for name, value in pod.metadata["labels"].items():
                safe_name = "".join(c if c.isalnum() else "_" for c in name)
                labels[f"__meta_kubernetes_pod_label_{safe_name}"] = value
            yield {"targets": [f"{pod.host.address}:{pod.port(port)}"], "labels": labels}

    def _job(self, endpoint: Json) -> Json:
        names = {"targetLabel": "target_label", "sourceLabels": "source_labels"}
        job = {
            "job_name": endpoint["port"],
            "scrape_interval": endpoint["interval"],
            "scheme": endpoint.get("scheme", "http"),
            "file_sd_configs": [{"files": [f"{endpoint['port']}.json"], "refresh_interval": "1s"}],
            "relabel_configs": [
                {names.get(key, key): value for key, value in rule.items()}
                for rule in endpoint["relabelings"]
            ],
        }
        if tls := endpoint.get("tlsConfig"):
            source = tls["ca"]["secret"]
            (self._folder / "ca.crt").write_bytes(
                self._kubelet.secret(source["name"])[source["key"]]
            )
            job["tls_config"] = {"server_name": tls["serverName"], "ca_file": "ca.crt"}
        return job


def dashboard_queries(dashboards: Iterable[str], release: str, model: str) -> list[str]:
    """Those of every panel and variable, as Grafana would fill them in. Takes JSON texts."""
    queries = []
    for dashboard in map(json.loads, dashboards):
        queries += [t["expr"] for panel in dashboard["panels"] for t in panel.get("targets", [])]
        for variable in dashboard["templating"]["list"]:
            if variable["type"] == "query":
                series, label = variable["query"].removeprefix("label_values(")[:-1].rsplit(", ", 1)
                name = series.split("{")[0]
                queries.append(f'{series} and {name}{{{label}!=""}}')
    variables = {"$release": release, "$model": model, "$__rate_interval": "5m", "$__range": "1h"}
    for name, value in variables.items():
        queries = [query.replace(name, value) for query in queries]
    return queries
