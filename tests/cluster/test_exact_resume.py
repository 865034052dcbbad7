"""Hugging Face and Lightning save when asked, and go on as if undisturbed. slow_exact.py has many more cases."""

import pytest
from support.exact import assert_exact, start_slowly, wait_for_checkpoints

from containerrun.driver.checks.save_every import default_interval


def test_a_resume_has_the_batches_and_weights_of_an_undisturbed_run(bed, tmp_path):
    cases = ["hf-noisy-own@2,5", "hf-full", "lightning-noisy-epochs@5,7", "lightning-unseeded@2"]
    assert_exact(bed, tmp_path, 1, cases)


@pytest.mark.on("login")
def test_the_timer_saves_for_a_script_that_never_does_and_two_checkpoints_stay(project, bed):
    slow = start_slowly(project, bed, "lightning-endless", save_every="1s")
    wait_for_checkpoints(project, 3)
    slow.unlink()
    project.ok("wait", "job")
    assert len(list(project.run_dir().glob("code/checkpoints/*"))) == 2
    assert project.status()["checkpoint"].endswith("on-request-step=400.ckpt")


@pytest.mark.parametrize(
    ("save_seconds", "state_bytes", "expected"),
    [(None, 0, 60), (None, 10**10, 1000), (0.01, 0, 30), (12, 10**10, 1200)],
)
def test_the_default_interval_spends_a_hundredth_of_the_time(save_seconds, state_bytes, expected):
    assert default_interval(save_seconds, state_bytes) == pytest.approx(expected)
