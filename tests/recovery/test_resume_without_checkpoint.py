"""`--resume` does not quietly train from the start again."""

import pytest

RESUMES = {"checkpoint_glob": "${run_dir}/ckpt_*", "resume_args": "${checkpoint}"}


@pytest.mark.cluster  # for its time
@pytest.mark.parametrize("keys", [{}, RESUMES], ids=["no way to resume", "resumes"])
def test_a_run_that_is_given_no_checkpoint_says_so(project, keys):
    project.add_run("job", shell='echo "step 4/9 loss 2.5"; echo >"$CR_RUN_DIR/ckpt_4"; exit 1', **keys)
    project.run("up", "job").expect(1)
    said = project.run("up", "job", "--resume").expect(1).stderr
    assert ("is given no checkpoint, so it starts over" in said) == (not keys)
