"""Compose's and Helm's files, through the real programs that read them."""

import json
import re

import pytest

from tests.deploy.tools import CHART, CPU, EVERYTHING, ROOT, compose, helm, objects, render

GPU = ["-f", "docker-compose.gpu.yml"]


@pytest.mark.parametrize("stack", [[], GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize(
    "profiles", [[], ["monitoring"], ["load"], ["monitoring", "load"]], ids=str
)
def test_every_compose_variant_is_valid_pinned_and_on_loopback(stack, profiles):
    services = compose(*stack, *(f"--profile={name}" for name in profiles))
    assert len(services) == 2 + 2 * ("monitoring" in profiles) + ("load" in profiles)
    stages = re.findall(r"^FROM \S+ AS (\w+)", (ROOT / "build/Dockerfile").read_text(), re.M)
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        if "build" in service:
            assert service["build"]["target"] in stages
        else:
            assert re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        binds = [v["source"] for v in service.get("volumes", ()) if v["type"] == "bind"]
        assert all((ROOT / source).is_file() for source in binds)


def test_the_gpu_stack_serves_nemotron_unless_told_otherwise():
    assert compose(*GPU)["triton"]["command"][1] == "nvidia/Nemotron-Labs-Diffusion-8B"
    services = compose(*GPU, REMASK_MODEL="team/model", REMASK_FLAGS="--max-batch 4")
    assert services["triton"]["command"][1:2] + services["triton"]["command"][-1:] == [
        "team/model",
        "4",
    ]
    assert services["gateway"]["command"][1] == "team/model=triton:8001"


@pytest.fixture(scope="module")
def cluster(kubectl):
    """It warns of pods that aren't confined, and knows the Prometheus Operator's kinds by name."""
    kubectl("label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted")
    for kind in ("ServiceMonitor", "PrometheusRule"):
        schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        version = {"name": "v1", "served": True, "storage": True}
        name = f"{kind.lower()}s.monitoring.coreos.com"
        spec = {"group": "monitoring.coreos.com", "scope": "Namespaced"}
        spec["names"] = {"kind": kind, "plural": f"{kind.lower()}s"}
        spec["versions"] = [version | {"schema": {"openAPIV3Schema": schema}}]
        head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        kubectl(
            "apply", "-f-", given=json.dumps({**head, "metadata": {"name": name}, "spec": spec})
        )
        kubectl("wait", "--for=condition=established", f"crd/{name}")
    return lambda text: kubectl(
        "apply", "--dry-run=server", "--warnings-as-errors", "-f-", given=text
    )


@pytest.mark.parametrize("flags", [[], CPU, EVERYTHING], ids=["gpu", "cpu", "everything"])
def test_the_chart_passes_lint_and_a_real_api_server(cluster, flags):
    assert helm("lint", "--strict", CHART, *flags).returncode == 0
    result = cluster(render(*flags))
    assert result.returncode == 0, result.stderr


def test_the_api_server_would_refuse_a_mistake(cluster):
    assert "replicas" in cluster(render("--set=triton.replicas=-1")).stderr


def test_an_update_needs_no_second_gpu():
    spec = objects()["Deployment", "demo-triton"]["spec"]
    assert spec["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    (container,) = spec["template"]["spec"]["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert container["image"] == "images.test/team/remask:0.2.0-gpu"


def test_tensor_parallelism_gets_its_gpus_and_its_shared_memory():
    found = objects("--set=triton.gpus=4,triton.tensorParallelSize=2")
    pod = found["Deployment", "demo-triton"]["spec"]["template"]["spec"]
    assert "--tensor-parallel-size=2" in pod["containers"][0]["args"]
    assert pod["volumes"][1]["emptyDir"] == {"medium": "Memory", "sizeLimit": "4Gi"}
    uneven = helm("template", CHART, "--set=image.registry=x,triton.tensorParallelSize=2")
    assert "must be a multiple of triton.tensorParallelSize" in uneven.stderr
    triton = compose(*GPU, REMASK_TENSOR_PARALLEL_SIZE="2")["triton"]
    assert triton["environment"]["REMASK_TENSOR_PARALLEL_SIZE"] == "2"
    assert int(triton["shm_size"]) == 8 << 30


def test_gpu_pods_can_name_their_runtime_class():
    assert "runtimeClassName" not in render()
    assert 'runtimeClassName: "nvidia"' in render("--set=triton.runtimeClassName=nvidia")


def test_triton_gets_the_keys_that_the_gateway_gets():
    found = objects(*CPU, "--set=apiKeysSecret=keys,triton.direct.enabled=true")
    services = compose(REMASK_API_KEYS="a,b", REMASK_API_KEY="c")
    for name in ("triton", "gateway"):
        (container,) = found["Deployment", f"demo-{name}"]["spec"]["template"]["spec"]["containers"]
        variables = {each["name"]: each["valueFrom"] for each in container["env"]}
        assert variables["REMASK_API_KEYS"]["secretKeyRef"]["name"] == "keys"
        keys = {"REMASK_API_KEYS": "a,b", "REMASK_API_KEY": "c"}
        assert services[name]["environment"].items() >= keys.items()
        assert "--check-host" in services[name]["command"]
