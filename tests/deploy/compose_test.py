"""deploy/compose.yaml: its services' own commands, with its Prometheus configuration."""

import contextlib
import json
import subprocess
from pathlib import Path

import yaml

from tests.deploy.containers import (
    Container,
    Mount,
    Names,
    client_on,
    container_network,
    read_image,
    sandbox,
)
from tests.deploy.programs import DEPLOY, output_of
from tests.deploy.prometheus import start_prometheus
from tests.support.cluster import write_random_model
from tests.support.server import wait_until

BATON_SERVICES = ("router", "worker-1", "worker-2")


def read_services(*files, **env):
    flags = [f"--file={DEPLOY / name}" for name in files]
    return json.loads(output_of("docker-compose", *flags, "config", "--format=json", **env))[
        "services"
    ]


def test_services_are_private_and_their_files_exist():
    services = read_services("compose.yaml", "compose.cuda.yaml")
    builds = {s["image"]: s["build"] for s in services.values() if "build" in s}
    assert set(builds) == {services[name]["image"] for name in BATON_SERVICES}
    for build in builds.values():
        assert Path(build["context"], build["dockerfile"]).resolve().is_file()
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        binds = (volume for volume in service.get("volumes", []) if volume["type"] == "bind")
        assert all(Path(volume["source"]).is_dir() for volume in binds)

    mounts = {v["target"]: Path(v["source"]) for v in services["grafana"]["volumes"]}
    providers = (mounts["/etc/grafana/provisioning"] / "dashboards/baton.yml").read_text()
    dashboards = mounts[yaml.safe_load(providers)["providers"][0]["options"]["path"]]
    assert len(list(dashboards.glob("*.json"))) == 3


def test_the_cluster_answers_and_is_scraped(tmp_path):
    model = write_random_model(tmp_path / "model", seed=1)
    services = read_services("compose.yaml", BATON_MODEL="/model", BATON_THREADS="1")
    image, names = read_image(), Names(tmp_path)
    with container_network(len(BATON_SERVICES)) as network, contextlib.ExitStack() as stack:
        hosts = dict(zip(BATON_SERVICES, network.hosts, strict=True))
        names.publish([(name, host.address) for name, host in hosts.items()])

        def inside(name):
            service = services[name]
            folders = service.get("tmpfs", []) + [v["target"] for v in service.get("volumes", [])]
            mounts = [*map(Mount, folders), Mount("/dev/shm"), Mount("/model", model)]
            return sandbox(hosts[name], names, image.user, mounts)

        def start(name):
            env = {k: v for k, v in services[name].get("environment", {}).items() if v}
            command = inside(name) + image.entrypoint + services[name]["command"]
            log = tmp_path / f"{name}.log"
            container = Container(command, image.env | env, log)
            stack.callback(lambda: print(log.read_text()))
            stack.callback(container.close)

            def has_started():
                assert container.process.poll() is None
                return "(gRPC " in log.read_text()

            wait_until(has_started, name)

        def is_healthy(name):
            check = inside(name) + services[name]["healthcheck"]["test"][1:]
            return subprocess.run(check, env=image.env, capture_output=True).returncode == 0

        config = DEPLOY / "prometheus/prometheus.yml"
        prometheus = stack.enter_context(start_prometheus(network.hub, config, tmp_path, names))
        start("router")
        assert not is_healthy("router")
        start("worker-1")
        start("worker-2")
        wait_until(lambda: all(map(is_healthy, BATON_SERVICES)), "the health checks")

        url = f"http://{hosts['router'].address}:{services['router']['ports'][0]['target']}"
        with client_on(network.hub, url) as http:
            reply = http.post(
                "/v1/completions", json={"prompt": "Hi", "max_tokens": 5, "ignore_eos": True}
            )
        assert reply.json()["usage"]["completion_tokens"] == 5
        prometheus.wait_for('sum(up{job="baton-worker",release="compose"})', 2)
        prometheus.wait_for('sum(baton_generation_tokens_total{job="baton-router"})', 5)
