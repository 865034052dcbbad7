"""Cuts Hugging Face and Lightning off at every step, in many settings. Run it by hand."""

import pytest
from support import wait_until
from support.exact import assert_exact, start_slowly, wait_for_checkpoints

COMMON = "noisy accumulate-steps stream persistent workers-noisy long-noisy@20,40 long-workers-hurried@20 unseeded@2"
CASES = {
    "hf": f"{COMMON} own-accumulate steps-epochs-weights best-own-early crash-own-noisy full failing",
    "lightning": f"{COMMON} plateau-often-epochs reload-generator early crash-epochs-plateau crash-own full failing",
}


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("library", CASES)
def test_every_step(bed, tmp_path, library, ranks):
    assert_exact(bed, tmp_path, ranks, [f"{library}-{case}" for case in CASES[library].split()])


@pytest.mark.on("login")
@pytest.mark.timeout(900)
@pytest.mark.parametrize("library", CASES)
def test_a_timer_a_save_and_a_stop_on_two_ranks_change_nothing(project, bed, library):
    def outcome():
        return [(project.run_dir() / "code" / name).read_text() for name in ("weights", "seen0", "seen1")]

    slow = start_slowly(project, bed, f"{library}-endless-noisy", ranks_per_node=2, save_every="2s")
    wait_for_checkpoints(project, 2)
    assert str(project.run_dir()) in project.ok("save", "job").stdout
    project.ok("down", "job")
    slow.unlink()
    project.ok("up", "job", "--resume")
    resumed = outcome()
    assert "containerrun:" not in project.log()
    project.ok("up", "job", "--set", "save_every=false")
    assert outcome() == resumed


@pytest.mark.on("login")
@pytest.mark.timeout(900)
def test_a_finished_run_has_the_scripts_own_checkpoint(project, bed):
    slow = start_slowly(project, bed, "lightning-endless-best", save_every="1s")
    wait_until(lambda: any("on-request" in event["path"] for event in project.events("checkpoint")), timeout_s=180)
    slow.unlink()
    project.ok("wait", "job")
    assert project.status()["checkpoint"].endswith("step=1.ckpt")
