"""Telling that a command starts its own ranks, and what is refused as unclear."""

import pytest

from containerrun.launchers.detection import Programs, launcher_for

SCRIPTS = {
    "go.sh": '#!/bin/bash\nset -e\n# it\'s quick\nsource "$(dirname "$0")/scripts/inner.sh"\n',
    "scripts/inner.sh": "N=$(nvidia-smi -L | wc -l)\nif [ $N -gt 1 ]; then\n  torchrun \\\n --nproc $N a.py\nfi",
    "plain.sh": "pip install deepspeed\n# torchrun a.py\necho 'use: x; torchrun a.py'\npython a.py\nbash plain.sh",
    "tool": "#!/usr/bin/env python3\ndeepspeed = 1\n",
    "start": "#!/bin/sh\nexec deepspeed a.py\n",
}
OWN = [
    "torchrun --standalone a.py",
    ".venv/bin/torchrun a.py",
    "python3.11 -u -W ignore -m torch.distributed.launch a.py",
    "${PYTHON:-python} -m torch.distributed.run a.py",
    "python $(which torchrun) a.py",
    "uv run --extra gpu --frozen accelerate launch a.py",
    "conda run -n ml --no-capture-output deepspeed a.py",
    "OMP_NUM_THREADS=1 env -u A B=2 timeout 1h nice -n 5 mpirun -np 2 ./train 2>&1 | tee log",
    "time -p torchrun a.py",
    "cd scripts && bash -e inner.sh",
    "bash -c 'make && torchrun a.py'",
    "bash -o pipefail /workspace/go.sh",
    "./start",
    'RUN="accelerate launch \\\n --multi_gpu"\n$RUN a.py',
    'cmd=(torchrun --standalone)\n"${cmd[@]}" a.py',
    'export CMD="deepspeed a.py"; eval "$CMD"',
    "for lr in 1 2; do tune run --nproc_per_node 2 full; done",
]
NOT_OWN = [
    "python a.py --strategy deepspeed",
    "python -m train deepspeed",
    "python -c 'import deepspeed'",
    "./train --launcher torchrun",
    "uv run --with deepspeed a.py --backend mpirun",
    "uv run trainer --strategy deepspeed",
    "uv pip install deepspeed",
    "conda run -n deepspeed python a.py",
    "if command -v torchrun; then ls deepspeed; fi",
    "cd deepspeed; accelerate env",
    "python - <<END\ndeepspeed = 1\nEND",
    "bash plain.sh",
    "./tool",
    "bash missing.sh 'never closed",
]


@pytest.mark.parametrize("line", OWN + NOT_OWN)
def test_only_a_word_that_is_run_counts(tmp_path, line):
    (tmp_path / "scripts").mkdir()
    for name, text in SCRIPTS.items():
        (tmp_path / name).write_text(text)
    found = launcher_for(Programs(str(tmp_path), "/workspace").of_script(line), nodes=1, mpi_knows_nodes=False)
    assert found == ("own" if line in OWN else None)


@pytest.mark.parametrize(
    ("line", "in_slurm", "expected"),
    [("mpirun -H a,b ./x", False, "once"), ("mpirun ./x", True, "once"), ("srun torchrun a.py", True, "once")],
)
def test_mpi_that_reaches_the_other_nodes_itself_starts_once(line, in_slurm, expected):
    assert launcher_for(Programs("/none", "/none").of_script(line), nodes=2, mpi_knows_nodes=in_slurm) == expected


def test_a_pipeline_is_clear_once_a_stage_starts_ranks(project):
    export = {"name": "export", "command": "true"}
    project.add_run("unclear", ranks_per_node=2, stages=[{"name": "train", "command": "python a.py"}, export])
    assert 'launcher = "per-rank"' in project.run("plan", "unclear").expect(2).stderr
    project.add_run("pasted", ranks_per_node=2, stages=[{"name": "train", "command": "torchrun a.py"}, export])
    stages = project.ok("plan", "pasted", "--json", "--", "--fast").json()["stages"]
    assert [stage["commands"] for stage in stages] == [[["torchrun", "a.py", "--fast"]], [["true"]]]


def test_pasted_cards_are_refused_with_the_keys_to_type(project):
    project.add_run("words", command="CUDA_VISIBLE_DEVICES=0,1 python a.py")
    assert 'set gpus = [0, 1] and launcher = "per-node".' in project.run("plan", "words").expect(2).stderr
    project.add_run("script", shell="A=1 CUDA_VISIBLE_DEVICES=2,3 torchrun a.py")
    assert "set gpus = [2, 3]." in project.run("plan", "script").expect(2).stderr


TORCHRUN_FLAGS = """
    import argparse, subprocess, sys
    parser = argparse.ArgumentParser()
    for flag in ("nproc_per_node", "rdzv_endpoint", "standalone", "rdzv_backend", "master_port", "nnodes"):
        parser.add_argument(f"--{flag}", default={"nnodes": "1:1", "master_port": 29500}.get(flag, ""))
    print(parser.parse_args().master_port)
    subprocess.run(sys.stdin.read(), shell=True)
"""


def test_launchers_that_cannot_be_foreseen_get_a_port_each_and_are_not_started_once_a_rank(project):
    project.write("launch.py", TORCHRUN_FLAGS)
    # The second starts while the first runs, and with the variables of the shell that started both.
    second = "CONTAINERRUN_LAUNCHER='$CONTAINERRUN_LAUNCHER' python3 launch.py"
    project.add_run("job", shell=f'echo "$MASTER_PORT"; echo "{second}" | python3 launch.py')
    run_port, first, other = project.ok("up", "job").stdout.split()
    assert run_port == first != other and "29500" not in (first, other)
    assert 'Set launcher = "own"' in project.run("up", "job", "--set", "ranks_per_node=2").expect(1).stderr
