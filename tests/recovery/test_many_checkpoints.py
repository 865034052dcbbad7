"""A driver stops looking at the checkpoints that its attempts have left far behind, until they matter again."""

TRAIN = """
echo "from ${2:-0}"
if [ -e "$1/cleared" ]; then exit 0; fi
if [ "${2:-0}" = 60 ]; then for step in $(seq 31 60); do rm "$1/step_$step.pt"; done; touch "$1/cleared"; exit 1; fi
for step in $(seq $((${2:-0} + 1)) $((${2:-0} + 30))); do echo weights >"$1/step_$step.pt"; done
exit 1
"""


def test_an_old_checkpoint_is_taken_when_all_the_recent_ones_are_gone(project):
    project.write("train.sh", TRAIN)
    project.add_run(
        "job",
        command="sh train.sh ${run_dir}",
        checkpoint_glob="${run_dir}/step_*.pt",
        resume_args="${checkpoint_step}",
        retries=2,
        retry_delay=0,
    )
    project.ok("up", "job")
    assert project.log(0).split()[1::2] == ["0", "30", "60", "30"]
