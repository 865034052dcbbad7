"""scripts/gpu-check, as far as it can go without a GPU: the real compiler, and the rest on simulated cards."""

import re
import signal
import subprocess
import sys

import pytest
from support import CHECKOUT, wait_until
from support.paths import provide

from containerrun.diagnosis import hints

SCRIPT = CHECKOUT / "scripts/gpu-check"
NOTHING_SUPPLIED = ("--nvcc", "absent", "--torch", "absent")


def start(project, *words, **env):
    (project.root / "tmp").mkdir(exist_ok=True)
    return project.spawn(SCRIPT, *words, env={"TMPDIR": str(project.root / "tmp"), "PYTHON": sys.executable, **env})


def results(output):
    return dict(re.findall(r"(?m)^(\S.*?) +(passed|simulated|skipped|FAILED)  ", output))


def assert_nothing_left(project):
    project.assert_nothing_left()
    assert [path for folder in (project.root / "tmp", project.home, project.dir) for path in folder.iterdir()] == []


def test_the_program_compiles_for_a_real_card(tmp_path):
    program, source = tmp_path / "probe", CHECKOUT / "scripts/gpu_check/probe.cu"
    compiler = [provide("nvcc") / "bin/nvcc", "--Werror", "all-warnings", "-arch=sm_90"]
    subprocess.run([*compiler, "-o", program, source], check=True)
    done = subprocess.run([program, "where"], capture_output=True, text=True, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 1 and hints.explain(done.stderr).cause in ("old-driver", "no-gpus")


@pytest.mark.timeout(540)  # the script keeps to 8 minutes by itself
def test_every_check_runs_on_free_simulated_cards_and_none_passes(project, bed):
    bed.gpus("node1").set(7, pid=1, used_mib=5000)
    bed.gpus("node1").set(6, util=97, used_mib=1234, power_mw=-1)
    supplies = ("--nvcc", provide("nvcc") / "bin/nvcc", "--torch", bed.torch / "bin/python")
    supplies += ("--docker", bed.image("gcc"), "--apptainer", bed.apptainer())
    output = start(project, *supplies, "--stall-timeout", "5s").wait(480).expect(0).stdout
    assert output.startswith("GPU 6 and GPU 5: Simulated A100")
    found = results(output)
    assert found.pop("out of memory in torch") == "skipped"
    assert list(found.values()) == ["simulated"] * 14
    assert "97 %, 1234 MiB, 81920 MiB, [N/A], 30" in output and "names Xid 31" in output
    assert output.splitlines()[-1].startswith("SIMULATED") and "passed" not in output.lower()
    assert_nothing_left(project)


def test_a_wrong_reading_fails_and_what_is_missing_is_named(project, bed):
    changes = "s/60.00 W/300.00 W/; s/^Disabled$/Enabled/"
    project.script(project.bin / "nvidia-smi", f"PATH=${{PATH#*:}} nvidia-smi \"$@\" | sed '{changes}'")
    output = start(project, *NOTHING_SUPPLIED, CUDA_VISIBLE_DEVICES="2").wait().expect(1).stdout
    found, text = results(output), " ".join(output.split())
    assert [found.pop(name) for name in ("health readings", "samples")] == ["FAILED"] * 2
    assert found.pop("the cards afterwards") == "simulated" and set(found.values()) == {"skipped"}
    assert "GPU 2: power.draw is 60.00 W in our samples, and 300.00 W in nvidia-smi" in text
    assert "GPU 2, as read for NVML: MIG is False, not True" in text
    assert "give --nvcc PATH" in text and "give --torch PYTHON" in text


def test_it_takes_no_busy_card(project, bed):
    bed.gpus("node1").set(pid=1, used_mib=5000)
    assert "only free cards, and there is none" in start(project).wait().expect(2).stderr


def test_an_interrupt_stops_its_run(project, bed):
    # With no sample from nvidia-smi, the check stays in its run.
    project.script(project.bin / "nvidia-smi", 'case $1 in *timestamp*) exit ;; esac; PATH=${PATH#*:} nvidia-smi "$@"')
    running = start(project, *NOTHING_SUPPLIED)
    wait_until(lambda: "idle" in project.log())
    running.signal(signal.SIGTERM)
    running.wait().expect(130)
    assert_nothing_left(project)


def test_without_the_dependencies_it_says_how_to_bring_them(project):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project.root / "bare"], check=True)
    said = start(project, PYTHON=str(project.root / "bare/bin/python")).wait().expect(2).stderr
    assert re.search(r"lacks .*msgspec.*pip download -d wheels .*'msgspec>=.*--wheels wheels", said, re.S)
