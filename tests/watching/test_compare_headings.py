"""The headings of `compare` tell a param from the figure that the script prints under the same name."""


def test_a_printed_rate_is_not_headed_like_the_param(project):
    project.add_run("job", command="echo step 1 loss ${lr} lr 0.25", params={"lr": 1})
    for rate in ("1", "2"):
        project.ok("up", "job", "--tag", f"t{rate}", "--set", f"lr={rate}")
    heading, row, _ = map(str.split, project.ok("compare", "job:*").stdout.splitlines())
    cells = dict(zip(heading, row, strict=True))
    assert cells["lr"] in ("1", "2") and cells["last_lr"] == "0.25"
