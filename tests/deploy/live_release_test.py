"""The chart's own Pods at work, with keys and TLS on: they serve, roll over and are monitored."""

import base64
import contextlib
import itertools
import json
import re
import signal
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import yaml

from tests.deploy.containers import client_on
from tests.deploy.kubelet import Kubelet, start_kubelet
from tests.deploy.programs import DEPLOY, find
from tests.deploy.prometheus import Operator, Prometheus, dashboard_queries, start_prometheus
from tests.services.hub.mock_hub import REPO, MockHub
from tests.support.certificates import make_authority
from tests.support.cluster import write_random_model
from tests.support.server import Server, wait_until
from tests.support.streams import Stream, complete, random_tokens, running, sampled

EXAMPLES = ("prefill-decode", "production")
WORKERS = {"app.kubernetes.io/component": "worker"}
ROUTERS = {"app.kubernetes.io/component": "router"}
WAIT = ("--wait", "--timeout=4m")
API_KEY, HUB_TOKEN = "a-key", "a-token"
# So long that a stream which is to fill it ends only when it is cancelled.
CONTEXT = 65536
SMALL_WORKER = {
    "device": "cpu",
    "options": {"threads": 1, "kvCacheTokens": 2 * CONTEXT, "maxNumSeqs": 16, "handoffBufferMb": 4},
    "rollout": {"minReadySeconds": 2},
}
REQUESTS = [sampled(random_tokens(100, seed), 250) for seed in range(3)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_random_model(tmp_path_factory.mktemp("models") / "tiny", seed=1)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    return folder


def create_secret(namespace, name, data):
    encoded = {key: base64.b64encode(text.encode()).decode() for key, text in data.items()}
    namespace.create("secrets", {"metadata": {"name": name}, "data": encoded})


def create_certificate(namespace, secret, host_name, folder):
    """From an authority of its own, whose certificate it returns."""
    authority = make_authority(folder, f"{secret}-authority")
    identity = authority.issue(secret, f"DNS:{host_name}")
    files = {
        "tls.key": identity.keyfile,
        "tls.crt": identity.certfile,
        "ca.crt": authority.certfile,
    }
    create_secret(namespace, secret, {name: path.read_text() for name, path in files.items()})
    return authority.certfile


@dataclass
class Release:
    kubelet: Kubelet
    values: dict
    service: dict
    operator: Operator
    prometheus: Prometheus
    trust: ssl.SSLContext

    @contextlib.contextmanager
    def connect(self, key=API_KEY):
        """To the newest router that the Service has now."""
        pod = self.kubelet.endpoints(self.service)[-1]
        url = f"https://{pod.host.address}:{pod.port('http')}"
        with client_on(self.kubelet.hub, url, self.trust) as http:
            http.headers["Authorization"] = f"Bearer {key}"
            yield Server(pod.container.process, REPO, url, "", http, pod.log)

    def upgrade(self, part, *flags):
        """Makes new Pods of the routers or of the workers."""
        self.values[part]["podAnnotations"] = {"pods-before": str(len(self.kubelet.pods))}
        self.kubelet.namespace.release("upgrade", EXAMPLES, self.values, *flags)

    def wait_for_workers(self, count):
        def all_serve():
            pods = self.kubelet.running(WORKERS)
            if [pod.ready for pod in pods] != [True] * count:
                return False
            with self.connect() as router:
                return router.metric("baton_num_workers") == count

        wait_until(all_serve, f"{count} workers")


@pytest.fixture(scope="module")
def release(control_plane, model, tmp_path_factory):
    folder, namespace = tmp_path_factory.mktemp("release"), control_plane.new_namespace()
    keys = {"api-keys": API_KEY, "admin-keys": "an-admin-key", "worker-tokens": "a-worker-token"}
    create_secret(namespace, "baton-keys", {name: f"{key}\n" for name, key in keys.items()})
    create_secret(namespace, "hub", {"token": HUB_TOKEN})
    create_certificate(namespace, "baton-worker-tls", "baton-worker", folder)
    authority = create_certificate(
        namespace, "baton-api-tls", f"baton.{namespace.name}.svc", folder
    )
    # These clients go by address. Prometheus and `helm test` check the name.
    trust = ssl.create_default_context(cafile=authority)
    trust.check_hostname = False

    with start_kubelet(namespace, folder) as kubelet, contextlib.ExitStack() as stack:
        with kubelet.hub.entered():
            hub = stack.enter_context(MockHub(kubelet.hub.address))
        hub.publish({path.name: path.read_bytes() for path in model.iterdir()})
        values = {
            "model": {
                "name": REPO,
                "hubToken": {"secretName": "hub"},
                "options": {"maxModelLen": CONTEXT, "deterministic": True},
            },
            "router": {"preStopDelay": 2},
            "worker": SMALL_WORKER | {"extraEnv": [{"name": "HF_ENDPOINT", "value": hub.url}]},
            # One pool surges, and the other has no room to.
            "pools": {"decode": {"rollout": {"maxSurge": 0, "maxUnavailable": 1}}},
            "metrics": {"serviceMonitor": {"interval": "1s"}},
        }
        namespace.release("install", EXAMPLES, values)
        # As its autoscaler would.
        namespace.patch("deployments/baton-decode/scale", {"spec": {"replicas": 2}})
        manifest, service = namespace.manifest(), namespace.get("services/baton")
        wait_until(lambda: len(kubelet.pods) >= 4 and kubelet.endpoints(service), "a router")
        assert hub.requests[0].headers["Authorization"] == f"Bearer {HUB_TOKEN}"

        resources = (find(manifest, kind, "baton") for kind in ("ServiceMonitor", "PrometheusRule"))
        operator = Operator(kubelet, *resources, folder)
        prometheus = stack.enter_context(start_prometheus(kubelet.hub, operator.config, folder))
        release = Release(kubelet, values, service, operator, prometheus, trust)
        release.wait_for_workers(3)
        yield release
        assert not any(pod.failed_liveness for pod in kubelet.pods)


@pytest.fixture(autouse=True)
def show_logs(request):
    """Pytest shows what a test printed only if it fails."""
    yield
    if "release" in request.fixturenames:
        print(request.getfixturevalue("release").kubelet.logs())


@contextlib.contextmanager
def load(release):
    """Clients that stream answers during the block, all of which must equal an undisturbed one."""
    with release.connect() as router:
        streams = [complete(router, request) for request in REQUESTS]
    stop = threading.Event()

    def client(reference):
        while not stop.is_set():
            with release.connect() as router:
                streams.append(stream := Stream(router, reference.request))
                assert stream.result() == reference.choices

    with ThreadPoolExecutor(len(streams)) as pool:
        clients = [pool.submit(client, stream) for stream in list(streams)]
        try:
            yield streams
        finally:
            stop.set()
    for finished in clients:
        finished.result()


def test_helm_test_passes_and_a_wrong_key_does_not(release):
    output = release.kubelet.namespace.helm("test", "baton")
    assert re.search(r"Phase: +Succeeded", output)
    with release.connect("wrong") as router:
        assert router.http.post("/v1/completions", json=REQUESTS[0]).status_code == 401


def test_an_upgrade_replaces_every_worker_and_cuts_no_stream(release):
    old = release.kubelet.running(WORKERS)
    with load(release):
        release.upgrade("worker", *WAIT)
        wait_until(lambda: all(pod.exit_status is not None for pod in old), "the old Pods to exit")
        release.wait_for_workers(3)
    assert [pod.exit_status for pod in old] == [0, 0, 0]
    with release.connect() as router:
        assert router.metric("baton_handoffs_total", kind="drain", result="moved") > 0
        assert router.metric("baton_failovers_total") == 0


def autoscalers_queries(namespace):
    """KEDA's, and those that the adapter would make of the HorizontalPodAutoscalers' metrics."""
    scalers = (o["spec"] for o in namespace.manifest() if o["kind"] == "ScaledObject")
    queries = [trigger["metadata"]["query"] for spec in scalers for trigger in spec["triggers"]]
    rules = yaml.safe_load((DEPLOY / "prometheus/adapter-values.yaml").read_text())["rules"]
    for kind, series, matcher in (
        ("custom", "baton_kv_cache_usage_perc", 'pod=~"baton-decode-.*"'),
        ("custom", "baton_worker_num_seqs_running", 'pod=~"baton-decode-.*"'),
        ("external", "baton_num_requests_waiting", 'service="baton"'),
    ):
        (rule,) = rules[kind]
        query = rule["metricsQuery"].replace("<<.Series>>", series).replace("<<.GroupBy>>", "pod")
        queries.append(
            query.replace("<<.LabelMatchers>>", f'namespace="{namespace.name}",{matcher}')
        )
        queries.append(rule["seriesQuery"].replace("{", f'{{__name__="{series}",', 1))
    return queries


def test_prometheus_has_data_for_every_query_and_counts_each_request_once(release):
    prometheus, namespace = release.prometheus, release.kubelet.namespace
    release.operator.discover()
    dashboards = namespace.get("configmaps/baton-dashboards")["data"].values()
    queries = dashboard_queries(dashboards, f"{namespace.name}/baton", REPO)
    queries += autoscalers_queries(namespace)
    with release.connect() as router:
        before = router.metric("baton_request_success_total")
        tokens_before = router.metric("baton_prompt_tokens_total")
    prometheus.wait_for('sum(up{job="baton-worker"})', 3)
    prometheus.wait_for("sum(baton_request_success_total)", before)

    with load(release) as streams:

        def all_have_data():
            queries[:] = itertools.dropwhile(prometheus.has_data, queries)
            return not queries

        with contextlib.suppress(TimeoutError):
            wait_until(all_have_data, "data")
        assert [query for query in queries if not prometheus.has_data(query)] == []

        # It loses its worker, goes on, and is then cancelled.
        with release.connect() as router, running(router, [sampled("long", None)]) as (stream,):
            stream.wait_for_tokens(100)
            for pod in release.kubelet.running({"baton/pool": "decode"}):
                pod.container.send_signal(signal.SIGKILL)
            prometheus.wait_for(
                'count(ALERTS{alertname="BatonWorkersLost",alertstate="firing"})', 1
            )
            stream.wait_for_tokens(20)

    prometheus.wait_for("sum(baton_num_requests_running + baton_num_requests_waiting)", 0)
    prometheus.wait_for("sum(baton_request_success_total)", before + len(streams) + 1)
    prometheus.wait_for("sum(baton_prompt_tokens_total)", tokens_before + 100 * len(streams) + 4)
    assert prometheus.values('sum(baton_request_success_total{finished_reason="error"})') == [0]
    rules = [rule for group in prometheus.get("rules")["groups"] for rule in group["rules"]]
    assert {rule["health"] for rule in rules} == {"ok"}
    for name in {name for rule in rules for name in re.findall(r"baton_\w+", rule["query"])}:
        assert prometheus.has_data(name), name


def test_an_upgrade_replaces_the_router_and_cuts_no_stream(release):
    (old,) = release.kubelet.running(ROUTERS)
    with load(release):
        with release.connect() as router, running(router, [sampled("long", None)]) as (stream,):
            release.upgrade("router")
            wait_until(lambda: old.terminating, "the old router's turn")
            wait_until(lambda: router.http.get("/ready").status_code == 503, "its SIGTERM")
            stream.wait_for_tokens(20)
        wait_until(lambda: old.exit_status is not None, "the old router to exit")
    assert old.exit_status == 0


def test_ranks_serve_a_model_from_a_volume(control_plane, model, tmp_path):
    namespace = control_plane.new_namespace()
    values = {
        "model": {"path": model.name, "options": {"maxModelLen": 512}},
        "router": {"replicas": 1},
        "worker": SMALL_WORKER | {"replicas": 1, "tensorParallelSize": 2},
    }
    model.parent.chmod(0o755)
    with start_kubelet(namespace, tmp_path, {"models": model.parent}) as kubelet:
        namespace.release("install", ("tensor-parallel",), values, *WAIT)
        namespace.helm("test", "baton")

        namespace.patch("deployments/baton-worker/scale", {"spec": {"replicas": 0}})
        (worker,) = (pod for pod in kubelet.pods if "worker" in pod.name)
        wait_until(lambda: worker.exit_status is not None, "the worker to exit")
        assert worker.exit_status == 0
        namespace.patch("deployments/baton-router/scale", {"spec": {"replicas": 0}})
        wait_until(lambda: not kubelet.endpoints(namespace.get("services/baton")), "no router")
        with pytest.raises(AssertionError, match="baton-test"):
            namespace.helm("test", "baton")
