"""Saves in place and several trainings in one stage, with real torch, NumPy and Lightning."""

# Each attempt goes on from its files, and is killed in its next save in another way.
IN_PLACE = """
import os, resource, signal, zipfile
import numpy as np, torch
torch.set_num_threads(1)  # OpenMP's threads do not survive a fork

def with_open(step):
    with open("opened.pt", "wb") as file:
        torch.save([step, torch.zeros(SIZE)], file)

SIZE, attempt = 1 << 20, int(os.environ["CR_ATTEMPT"])
ways = [
    lambda step: np.save("array.npy", np.full(SIZE, step)),
    lambda step: np.savez("arrays.npz", step=step, weights=np.zeros(SIZE)),
    lambda step: torch.save([step, torch.zeros(SIZE)], "ckpt.pt"),
    with_open,
]
def steps():
    of_torch = {torch.load(name)[0] for name in ("ckpt.pt", "opened.pt")}
    return {np.load("array.npy")[-1], int(np.load("arrays.npz")["step"]), *of_torch}

assert attempt == 1 or steps() == {2}
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
for step in (1, 2):
    optimizer.step()
    for save in ways:
        save(step)
    assert steps() == {step}
assert zipfile.ZipFile("ckpt.pt").namelist()[0].startswith("ckpt/")
for number, save in enumerate(ways * (attempt == 1)):
    if not os.fork():  # a full disk, which half of them survive
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if number % 2 else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE, SIZE))
        try:
            save(3)
        finally:
            os._exit(0)
    os.wait()
if attempt == 1:
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE, SIZE))
    ways[2](3)
"""
TUNE = """
import torch
torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1).step()
with open("tuned.pt", "wb") as file:
    torch.save(1, file)
"""
FOLDS = """
import os, sys, lightning, torch

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.taken = torch.nn.Linear(1, 1), 0
    def training_step(self, batch, _):
        self.taken += 1
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

for fold in range(2):
    if not os.path.exists(f"done{fold}"):
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", enable_progress_bar=False)
        trainer.fit(net := Net(), torch.utils.data.DataLoader(torch.ones(4, 1)))
        print(f"fold {fold} took {net.taken}")
        if os.environ["CR_ATTEMPT"] == "1":
            sys.exit(1)
        open(f"done{fold}", "w")
        if os.environ["CR_ATTEMPT"] == "2":
            sys.exit(1)
"""
PICKLER = """
import os, pickle, signal

class Dying:
    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)

if os.environ["CR_ATTEMPT"] == "1":
    for state in (1, 2, [bytes(1 << 18), Dying()]):
        pickle.dump(state, open("state.pkl", "wb"))
print("found", pickle.load(open("state.pkl", "rb")))
"""


def test_a_pickle_in_a_container_whose_script_sets_pythonpath(project, bed):
    project.write("train.py", PICKLER)
    project.write("train.sh", "PYTHONPATH=. python3 train.py\n")
    keys = {"runtime": "docker", "image": bed.image("python"), "gpus": 0, "retries": 1, "resumes_itself": True}
    project.add_run("job", command="bash train.sh", **keys)
    project.ok("up", "job")
    assert "found 2" in project.log()


def test_saves_in_place_and_then_a_second_program(project, bed):
    project.write("train.py", IN_PLACE)
    project.write("tune.py", TUNE)
    shell = f"export PYTHONPATH=. PATH={bed.torch}/bin:$PATH\npython train.py\npython tune.py"
    project.add_run("job", shell=shell, gpus=0, retries=1, resumes_itself=True)
    project.ok("up", "job")
    assert (project.status()["attempt"], project.status()["checkpoint"].rpartition("/")[2]) == (2, "tuned.pt")
    assert "passed over" not in project.log() and not list(project.run_dir().glob("code/.saving*"))


def test_a_lightning_fold_resumes_only_from_its_own_checkpoint(project, bed):
    project.write("train.py", FOLDS)
    project.add_run("job", command=f"{bed.torch}/bin/python train.py", gpus=0, retries=2, retry_delay=0)
    project.ok("up", "job")
    took = [line for line in project.log().splitlines() if line.startswith("fold ")]
    assert took == ["fold 0 took 4", "fold 0 took 0", "fold 1 took 4"]
