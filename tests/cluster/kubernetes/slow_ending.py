"""Training on two pods, from a machine that does not mount the volume, through a killed rank and a drained node."""

import re
import shutil

import pytest
from support import wait_until
from support.paths import SYSTEM_PATH, provide

pytestmark = pytest.mark.timeout(1200)
PATIENCE_S = 400


def wait_for_step(project, name, step, attempt):
    def reached():
        status = project.status(name)
        assert status["state"] not in ("failed", "lost", "succeeded"), status
        return (status["attempt"] or 0) >= attempt and ((status["progress"] or {}).get("step") or 0) >= step

    wait_until(reached, f"step {step} of attempt {attempt}", PATIENCE_S)


def drain_a_pod(project, kube, name, step):
    """The other node has room for both pods."""
    wait_for_step(project, name, step, attempt=2)
    kube.drain(max(kube.pods(), key=lambda pod: pod["metadata"]["name"])["spec"]["nodeName"])


def test_codegpt(project, kube):
    project.codegpt()
    kube.image("gcc", "nvidia/cuda:12.2.2-devel-ubuntu22.04")
    (data := kube.volume / "llm.c").mkdir()
    shutil.chown(data, 1000)  # run_root will be in it
    for name in ("dev", "codegpt_multilingual.bin", "gpt2_tokenizer.bin"):
        shutil.move(project.dir / name, data)
    with (project.dir / "runs.toml").open("a") as file:
        file.write(f'\n[runs.codegpt.kubernetes]\nvolume = "shared"\nnamespace = "{kube.name}"\n')
    keys = ["nodes=2", "gpus=1", "retries=1", "retry_delay=0", "checkpoint_every=10", "env.DEMO_STEP_MS=400"]
    assert "remote_workspace" in project.run("up", "codegpt").expect(2).stderr
    up = project.start("up", "codegpt", *(f"--set={key}" for key in [*keys, "remote_workspace=/shared/llm.c"]))
    wait_until(lambda: "starting the ranks" in up.stderr or up.done, "the ranks", PATIENCE_S)
    assert not up.done, up.wait()

    wait_for_step(project, "codegpt", 12, attempt=1)
    kill = "kill -KILL $(grep -l train_gpt2cu /proc/[0-9]*/comm | cut -d/ -f3)"
    project.run("exec", "codegpt", "--node", "1", "--", "sh", "-c", kill)
    drain_a_pod(project, kube, "codegpt", 60)

    print(up.wait(PATIENCE_S).expect(0).stderr)
    log = project.ok("logs", "codegpt").stdout
    assert len(re.findall(r"resuming from step [1-9]", log)) == 2 and "step  170/170" in log
    assert "rank 1 of 2: done" in project.ok("logs", "codegpt", "--rank", "1").stdout
    project.ok("fetch", "codegpt", "--to", "got")
    model = next(kube.volume.rglob("model_00000170.bin"))
    assert (project.dir / "got" / model.name).read_bytes() == model.read_bytes()
    project.ok("prune", "codegpt")
    kube.assert_nothing_left()


def test_torch(project, kube):
    kube.enforce("privileged")  # for the host's folder that has torch
    torch = str(provide("torch"))
    pod = {
        "volumes": [{"name": "torch", "hostPath": {"path": torch}}],
        "containers": [{"name": "main", "volumeMounts": [{"name": "torch", "mountPath": torch, "readOnly": True}]}],
    }
    project.write(
        "train.py",
        """
        import os, signal, sys, time, torch
        torch.distributed.init_process_group("gloo")
        rank, out = torch.distributed.get_rank(), sys.argv[1]
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer, first = torch.optim.SGD(model.parameters(), lr=0.01), 0
        if sys.argv[2:]:
            first, weights = torch.load(sys.argv[2])
            model.load_state_dict(weights)
            print("resuming from step", first)
        for step in range(first + 1, 121):
            if (rank, step, first) == (1, 13, 0):
                os.kill(os.getpid(), signal.SIGKILL)
            x = torch.randn(8, 4, generator=torch.Generator().manual_seed(2 * step + rank))
            loss = (model(x) - x.sum(1, keepdim=True)).pow(2).mean()
            optimizer.zero_grad(), loss.backward(), optimizer.step()
            print(f"step {step}/120 loss {loss.item():.4f}")
            if step % 10 == 0 and rank == 0:
                torch.save((step, model.state_dict()), f"{out}/checkpoint_{step}.pt")
            time.sleep(0.5)
        print("rank", rank, "is done")
        """,
    )
    project.add_run(
        "job",
        nodes=2,
        gpus=1,
        launcher="torchrun",
        command="train.py ${run_dir}",
        checkpoint_glob="${run_dir}/checkpoint_*.pt",
        resume_args="${checkpoint}",
        retries=1,
        retry_delay=0,
        env={"PATH": f"{torch}/bin:{SYSTEM_PATH}"},
        kubernetes=kube.table | {"pod": pod},
    )
    project.ok("up", "job", "-d")
    drain_a_pod(project, kube, "job", 25)

    print(project.start("wait", "job").wait(PATIENCE_S).expect(0).stderr)
    log = project.ok("logs", "job", "--rank", "1").stdout
    assert len(re.findall(r"resuming from step [1-9]", log)) == 2 and "rank 1 is done" in log
    assert project.ok("fetch", "job", "--to", "got").stdout == "got/checkpoint_120.pt\n"
