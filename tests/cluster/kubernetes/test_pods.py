"""Runs in pods, started from a machine that mounts the volume. slow_pod_faults.py has the longer faults."""

from support.mounted import mounted_project


def test_a_group_over_quota_is_refused_and_a_failed_rank_is_named_after_its_pod_has_gone(kube):
    with mounted_project(kube) as project:
        shell = 'echo "$CUDA_VISIBLE_DEVICES ${#API_TOKEN}"; [ "$RANK" = 0 ] || exit 7; sleep 1000'
        project.add_run("job", gpus=[4, 5], pass_env=["API_TOKEN"], shell=shell)
        project.env["API_TOKEN"] = "hush-9f3k"
        kube.kubectl("create", "quota", "cards", "--hard=requests.nvidia.com/gpu=5")
        kube.kubectl("wait", "quota/cards", "--for=jsonpath={.status.used}")
        assert "needs 6 of requests.nvidia.com/gpu" in project.run("up", "job", "--set", "gpus=3").expect(2).stderr
        assert not project.run_dirs()

        project.run("up", "job").expect(1)
        kube.assert_nothing_left()
        failure = project.status()["failure"]
        assert (failure["rank"], failure["exit_code"]) == (1, 7)
        assert project.log(rank=1) == "0,1 9\n"
        assert not [file for file in kube.volume.rglob("*") if file.is_file() and b"hush-9f3k" in file.read_bytes()]
