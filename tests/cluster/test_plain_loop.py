"""A torch loop that prints nothing, on a host that shares no folder."""

LOOP = """
import os, sys, torch
layers = [torch.nn.Linear(2, 2) for _ in range(2)]
class Own(torch.optim.SGD):
    def step(self):
        super().step()
optimizers = [kind(layer.parameters(), lr=0.1) for kind, layer in zip((torch.optim.SGD, Own), layers)]
start = torch.load(sys.argv[1]) if sys.argv[1:] else 0
for step in range(start + 1, 31):
    for optimizer in optimizers:
        optimizer.step()
    if step % 10 == 0:
        torch.save(step, "new")
        os.replace("new", "net.pt")
    if step == 14 and not start:
        sys.exit(1)
"""


def test_a_silent_loop_has_steps_and_checkpoints(project, bed):
    project.write("train.py", LOOP)
    bed.make_private("node2", project.dir)
    keys = {"hosts": ["node2"], "gpus": 0, "retries": 1, "retry_delay": 0, "resume_args": "${checkpoint}"}
    project.add_run("job", command=f"{bed.torch}/bin/python train.py", **keys)
    project.ok("up", "job")
    status = project.status()
    assert (status["attempt"], status["progress"]["step"], project.log()) == (2, 30, "")
    assert [event["step"] for event in project.events("checkpoint")] == [10, 30]
    assert status["checkpoint"].endswith("/net.pt")
