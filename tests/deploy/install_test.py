"""Every example against a real API server, whose controllers make real Pods of it."""

import pytest

from tests.deploy.programs import CHART, example_flags, find, output_of, render
from tests.support.server import wait_until

INGRESS = {"ingress": {"enabled": True, "className": "x", "host": "a.test", "tlsSecretName": "x"}}
# The examples, further values, the Pod Security level and the Pods to expect. A pool that scales by
# itself has one until its autoscaler acts.
SETUPS = [
    (("cpu",), INGRESS, "restricted", 4),
    (("one-gpu",), {}, "restricted", 2),
    (("tensor-parallel",), {}, "restricted", 4),
    (("prefill-decode",), {}, "restricted", 4),
    (("cpu", "production"), {}, "restricted", 2),
    (("one-gpu", "rdma"), {}, "privileged", 2),
]


def test_every_example_is_covered():
    covered = {name for examples, *_ in SETUPS for name in examples}
    assert covered == {path.stem for path in (CHART / "examples").iterdir()}


@pytest.mark.parametrize(
    ("examples", "values", "level", "num_pods"), SETUPS, ids=[s[0][-1] for s in SETUPS]
)
def test_lints_installs_and_upgrades(control_plane, examples, values, level, num_pods):
    output_of("helm", "lint", "--strict", CHART, *example_flags(*examples))
    namespace = control_plane.new_namespace(level)
    namespace.release("install", examples, values)
    # A Deployment that breaks the level is only warned of. Its Pods are what is refused.
    wait_until(lambda: len(namespace.items("pods")) == num_pods, f"{num_pods} Pods")

    namespace.release("upgrade", examples, values | {"image": {"tag": "next"}})

    def upgraded():
        pods = namespace.items("pods")
        new = (pod for pod in pods if ":next" in pod["spec"]["containers"][0]["image"])
        return {pod["metadata"]["generateName"] for pod in new}

    num_deployments = len(namespace.items("deployments"))
    wait_until(lambda: len(upgraded()) == num_deployments, "a new Pod of each Deployment")


@pytest.mark.parametrize(
    ("examples", "values", "violation"),
    [
        (("one-gpu", "rdma"), {}, "IPC_LOCK"),
        (("one-gpu",), {"podSecurityContext": {"runAsUser": 0}}, "runAsUser=0"),
    ],
)
def test_the_restricted_level_is_enforced(control_plane, examples, values, violation):
    namespace = control_plane.new_namespace()
    pod = find(render(*examples, values=values), "Deployment", "baton-worker")["spec"]["template"]
    pod["metadata"]["name"] = "worker"
    response = namespace.api.post(namespace.url("pods"), json=pod)
    assert response.status_code == 403
    assert "violates PodSecurity" in response.text
    assert violation in response.text


def test_a_field_that_a_custom_resource_lacks_is_refused(control_plane):
    namespace = control_plane.new_namespace()
    values = {"gateway": {"parentRefs": [{"name": "public", "section": "https"}]}}
    with pytest.raises(AssertionError, match="section"):
        namespace.release("install", ("cpu", "production"), values)


def test_a_bad_value_stops_an_install_before_anything_is_made(control_plane):
    namespace = control_plane.new_namespace()
    with pytest.raises(AssertionError, match="/worker/replicas"):
        namespace.release("install", ("cpu",), {"worker": {"replicas": -1}})
    assert namespace.items("deployments") + namespace.items("secrets") == []
