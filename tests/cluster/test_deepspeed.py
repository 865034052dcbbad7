"""The real DeepSpeed launcher's reading of CUDA_VISIBLE_DEVICES."""

from support.paths import SYSTEM_PATH, provide

SHOW = """
    import os
    open(f"seen{os.environ['RANK']}", "w").write(os.environ["CUDA_VISIBLE_DEVICES"])
"""


def test_deepspeed_starts_one_rank_on_each_claimed_card(project, bed):
    folder = provide("deepspeed")
    # On the CPU it reads the same variable, and LOCAL_SIZE stands for CUDA's count of the node's cards.
    env = {"PATH": f"{folder}/bin:{SYSTEM_PATH}", "PYTHONPATH": str(folder), "DS_ACCELERATOR": "cpu", "LOCAL_SIZE": 8}
    project.write("show.py", SHOW)
    project.add_run("job", gpus=[2, 5], launcher="once", command="deepspeed show.py", env=env)
    project.ok("up", "job")
    assert {file.name: file.read_text() for file in project.dir.glob("seen*")} == {"seen0": "2,5", "seen1": "2,5"}
