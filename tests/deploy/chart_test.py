"""What the chart renders, and what it refuses."""

import json
import re

import pytest
import yaml

from tests.deploy.kubelet import expand
from tests.deploy.programs import CHART, DEPLOY, find, output_of, render, run, selects
from tests.support import commands
from tests.support.server import start

BAD_VALUES = [
    ("{wroker: {}}", "wroker"),
    ("{worker: {replica: 3}}", "replica"),
    ("{worker: {replicas: two}}", "/worker/replicas"),
    ("{worker: {device: gpu}}", "/worker/device"),
    ("{worker: {role: null}}", "role"),
    ("{worker: {tensorParallelSize: 0}}", "/worker/tensorParallelSize"),
    ("{worker: {sharedMemory: 4GB}}", "/worker/sharedMemory"),
    ("{worker: {options: {gpuMemoryUtilization: 90}}}", "/worker/options/gpuMemoryUtilization"),
    ("{worker: {options: {maxModelLen: 512}}}", "maxModelLen"),
    ("{worker: {resources: {limits: {memory: 8GB}}}}", "/worker/resources/limits/memory"),
    ("{worker: {resources: {limits: {nvidia.com/gpu: 2}}}}", "worker.resources"),
    ("{worker: {rollout: {maxSurge: 0%}}}", "worker.rollout"),
    ("{worker: {autoscaling: {targetKvCacheUsage: 80}}}", "/worker/autoscaling/targetKvCacheUsage"),
    ("{pools: {a: {role: decoder}}}", "/pools/a/role"),
    ("{pools: {My_Pool: {}}}", "My_Pool"),
    ("{pools: {router: {}}}", "pools.router"),
    ("{pools: {a: {autoscaling: {enabled: true, minReplicas: 9}}}}", "pools.a.autoscaling.min"),
    ("{autoscaler: {kind: keda}, worker: {autoscaling: {enabled: true}}}", "prometheusUrl"),
    ("{model: {name: ''}}", "model.name"),
    ("{model: {name: /models/llama}}", "/model/name"),
    ("{model: {path: llama}}", "model.path"),
    ("{model: {volume: {emptyDir: {}}}}", "model.servedName"),
    ("{model: {volume: {emptyDir: {}}, servedName: a, path: ../b}}", "/model/path"),
    ("{router: {options: {routing: random}}}", "/router/options/routing"),
    ("{image: {tag: 1.10}}", "/image/tag"),
    ("{service: {httpPort: 70000}}", "/service/httpPort"),
    ("{tls: {api: {requireClientCertificate: true}}}", "tls.api.secretName"),
    ("{ingress: {enabled: true}}", "ingress.host"),
    ("{gateway: {enabled: true}}", "gateway.parentRefs"),
]


def pod_of(objects, name):
    return find(objects, "Deployment", f"baton-{name}")["spec"]["template"]


def container_of(objects, name):
    return pod_of(objects, name)["spec"]["containers"][0]


@pytest.mark.parametrize(("values", "name"), BAD_VALUES, ids=[name for _, name in BAD_VALUES])
def test_a_bad_value_is_refused_by_name(values, name):
    result = run("helm", "template", CHART, "--values=-", stdin=values)
    assert result.returncode != 0
    assert name in result.stderr.split("Error: ")[1]


def test_a_pod_has_a_gpu_for_each_rank_and_memory_for_them_to_share():
    objects = render("tensor-parallel")
    worker = container_of(objects, "worker")
    assert worker["resources"]["limits"] == {"nvidia.com/gpu": 4}
    assert "--tensor-parallel-size=4" in worker["args"]
    assert worker["image"] == container_of(objects, "router")["image"] + "-cuda"
    (mount,) = (mount for mount in worker["volumeMounts"] if mount["mountPath"] == "/dev/shm")
    volumes = {volume["name"]: volume for volume in pod_of(objects, "worker")["spec"]["volumes"]}
    assert volumes[mount["name"]]["emptyDir"] == {"medium": "Memory", "sizeLimit": "16Gi"}
    assert set(container_of(render("cpu"), "worker")["resources"]["limits"]) == {"cpu", "memory"}


def test_every_pod_is_confined_and_outlives_its_drain():
    objects = render(values={"worker": {"drainTimeout": 77}, "router": {"drainTimeout": 99}})
    pods = [
        pod_of(objects, "router"),
        pod_of(objects, "worker"),
        find(objects, "Pod", "baton-test"),
    ]
    for pod in pods:
        assert pod["spec"]["enableServiceLinks"] is False
        assert pod["spec"]["automountServiceAccountToken"] is False
        assert pod["spec"]["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
    router, worker = container_of(objects, "router"), container_of(objects, "worker")
    assert "--drain-timeout=99" in router["args"]
    assert "--drain-timeout=77" in worker["args"]
    hook = router["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pods[0]["spec"]["terminationGracePeriodSeconds"] > hook + 99 + 5
    assert pods[1]["spec"]["terminationGracePeriodSeconds"] > 77


def test_a_pool_overrides_the_defaults_even_with_zero_or_false():
    small = {"replicas": 0, "disruptionBudget": {"enabled": False}, "options": {"threads": 1}}
    values = {"worker": {"options": {"kvCacheTokens": 2_000_000}}, "pools": {"a": {}, "b": small}}
    objects = render(values=values)
    assert [find(objects, "Deployment", f"baton-{n}")["spec"]["replicas"] for n in "ab"] == [2, 0]
    budgets = {o["metadata"]["name"] for o in objects if o["kind"] == "PodDisruptionBudget"}
    assert budgets == {"baton-router", "baton-a"}
    assert {"--kv-cache-tokens=2000000", "--threads=1"} <= set(container_of(objects, "b")["args"])
    assert "--threads=1" not in container_of(objects, "a")["args"]


def test_text_reaches_the_worker_unchanged():
    text = '{{ a }} "b": #c\n\t$(HOME) $$ \\ <é>'
    objects = render(values={"model": {"servedName": text, "options": {"chatTemplate": text}}})
    arguments = [expand(word, {"HOME": "/tmp"}) for word in container_of(objects, "worker")["args"]]
    assert {f"--served-model-name={text}", f"--chat-template={text}"} <= set(arguments)


def test_baton_accepts_every_option_of_the_schema(dummy_model):
    def some_value(rule):
        if "enum" in rule:
            return rule["enum"][0]
        return {"boolean": False, "integer": 256, "number": 0.5, "string": "fp8"}[rule["type"]]

    def options_of(section):
        rules = section["properties"]["options"]["properties"]
        return {"options": {name: some_value(rule) for name, rule in rules.items()}}

    schema = json.loads((CHART / "values.schema.json").read_text())
    values = {name: options_of(schema["properties"][name]) for name in ("model", "router")}
    values["worker"] = options_of(schema["definitions"]["pool"]) | {"device": "cpu"}
    values["worker"]["options"] |= {"threads": 1, "swapSpace": 0, "handoffBufferMb": 0}
    values["model"]["options"] |= {"loadFormat": "dummy", "chatTemplate": "{{ messages }}"}
    objects = render(values=values | {"logging": {"requests": False}})
    for name, first in (("router", ["--worker=127.0.0.1:1"]), ("worker", [dummy_model])):
        arguments = container_of(objects, name)["args"][2:]
        flags = [word for word in arguments if not re.match("--(host|port|grpc-port)=", word)]
        with start(name, *first, *flags) as server:
            assert server.http.get("/health").is_success


def test_only_routers_and_workers_reach_a_workers_grpc_port():
    objects = render("prefill-decode")
    pods = {name: pod_of(objects, name) for name in ("router", "prefill", "decode")}
    pods["test"] = find(objects, "Pod", "baton-test")
    policy = find(objects, "NetworkPolicy", "baton-workers")["spec"]

    def selected(peer):
        selector = peer.get("podSelector", {}).get("matchLabels", {})
        return {name for name, pod in pods.items() if selects(selector, pod["metadata"])}

    def allowed(port):
        rules = (r for r in policy["ingress"] if {"port": port} in r.get("ports", [{"port": port}]))
        return {name for rule in rules for peer in rule["from"] for name in selected(peer)}

    assert selected(policy) == {"prefill", "decode"}
    assert allowed(50051) == {"router", "prefill", "decode"}
    assert allowed(40000) == {"prefill", "decode"}
    assert allowed(8000) == set(pods)


def test_prefill_scales_on_the_queue_and_decode_on_kv_use():
    objects = render("prefill-decode")
    for pool, kind, metric, target in (
        ("prefill", "external", "baton_num_requests_waiting", "4"),
        ("decode", "pods", "baton_kv_cache_usage_perc", "0.7"),
    ):
        (entry,) = find(objects, "HorizontalPodAutoscaler", f"baton-{pool}")["spec"]["metrics"]
        assert entry[kind]["metric"]["name"] == metric
        assert entry[kind]["target"]["averageValue"] == target
        # Or each upgrade would undo the autoscaler's choice.
        assert "replicas" not in find(objects, "Deployment", f"baton-{pool}")["spec"]


def test_monitoring_follows_the_prefix_and_watches_only_its_release():
    objects = render("production", values={"metrics": {"prefix": "vllm:"}})
    groups = find(objects, "PrometheusRule", "baton")["spec"]["groups"]
    for rule in (rule for group in groups for rule in group["rules"]):
        selectors = re.findall(r"\b(?:up|vllm:\w+)\b(\{.*?\})?", rule["expr"])
        assert selectors
        assert all('release="llm/baton"' in selector for selector in selectors), rule
    dashboards = find(objects, "ConfigMap", "baton-dashboards")["data"]
    for path in (DEPLOY / "grafana/dashboards").iterdir():
        expected = json.loads(path.read_text().replace("baton_", "vllm:"))
        assert json.loads(dashboards[f"baton-{path.name}"]) == expected
    assert "baton_" not in json.dumps([groups, find(objects, "ScaledObject", "baton-worker")])


def test_a_packaged_chart_has_its_alerts_and_dashboards(tmp_path):
    output_of("helm", "package", CHART, "--destination", tmp_path)
    (package,) = tmp_path.iterdir()
    flags = ("--namespace=llm", f"--values={CHART}/examples/production.yaml")
    text = output_of("helm", "template", "baton", package, *flags)
    assert list(filter(None, yaml.safe_load_all(text))) == render("production")


def test_images_are_tagged_with_batons_version():
    version = commands.output_of("--version").split()[-1]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    for path in (*DEPLOY.glob("Dockerfile*"), *DEPLOY.glob("compose*.yaml")):
        assert set(re.findall(r"baton:([\d.]+)", path.read_text())) == {version}, path
