"""The manifest of a run on Kubernetes, as `plan` gives it where there is no cluster to ask."""

import pytest

from containerrun.backends.kubernetes.checks import quota_problems
from containerrun.backends.kubernetes.pod import parse_cards


def test_the_pod_has_the_users_table_and_a_container_for_each_image(project):
    own = {"containers": [{"name": "main", "env": [{"name": "SITE", "value": "a"}]}], "priorityClassName": "low"}
    table = {"volume": "shared", "mount": str(project.root), "memory": "4Gi", "pod": own}
    stages = [{"name": "get", "image": "tools", "gpus": 0}, {"name": "train", "image": "cuda", "launcher": "per-rank"}]
    project.add_run("job", gpus=[2, 3], nodes=2, command="true", kubernetes=table, stages=stages, pass_env=["HF_TOKEN"])
    project.script(project.bin / "kubectl", "echo 'The connection was refused' >&2; exit 1")
    printed = project.ok("plan", "job", "--json", env={"HF_TOKEN": "hush-9f3k"})
    assert "hush-9f3k" not in printed.stdout
    job, service, secret = printed.json()["manifest"]["items"]
    assert (job["spec"]["completions"], service["kind"], secret["stringData"]) == (2, "Service", {"HF_TOKEN": ""})
    pod = job["spec"]["template"]["spec"]
    _, main, other = pod["containers"]
    assert (main["image"], main["resources"]["limits"]) == ("cuda", {"nvidia.com/gpu": "2", "memory": "4Gi"})
    assert (other["image"], other["resources"]["limits"]) == ("tools", {})
    assert (pod["priorityClassName"], main["env"][-1]["name"]) == ("low", "SITE")
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"} in other["env"]


@pytest.mark.parametrize(
    ("resource", "hard", "used", "fits"),
    [
        ("requests.memory", "8Gi", "0", True),
        ("memory", "8G", "0", False),
        ("cpu", "2", "1", True),
        ("cpu", "2", "1001m", False),
        ("pods", "3", "2", False),
        ("services", "1", "1", True),
    ],
)
def test_all_pods_count_against_a_quota(resource, hard, used, fits):
    pod = {"spec": {"containers": [{"resources": {"requests": {"cpu": "500m", "memory": "4Gi"}}}]}}
    quota = {"metadata": {"name": "q"}, "spec": {}, "status": {"hard": {resource: hard}, "used": {resource: used}}}
    assert (not list(quota_problems([quota], pod, 2))) == fits


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("0, GPU-a, 8.0, A100, 80GB\n1, GPU-b, 8.0, A100\n", [("GPU-a", "80"), ("GPU-b", "80")]),
        ("timeout: no nvidia-smi\ngiven GPU-a,GPU-b\n", [("GPU-a", ""), ("GPU-b", "")]),
        ("given void\n", [("0", ""), ("1", "")]),
    ],
)
def test_a_pods_cards_are_known_without_nvidia_smi(printed, expected):
    assert [(gpu.uuid, gpu.capability) for gpu in parse_cards(printed, 2)] == expected
