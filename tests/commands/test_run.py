"""`run -- CMD`, which needs no runs.toml."""

WORDS = ["${name}", "$${x}", "$HOME", "a b", "|", "", '"\\\n\x7f\N{SNOWMAN}\U0001f600', "--set"]


def test_a_command_is_one_recorded_process_with_its_words_as_typed(project):
    script = 'printf "%s\\0" "$@" >words; echo "rank=${RANK-none}"; test -e mended'
    project.run("run", "--set", "retires=1", "--", "true").expect(2)
    project.run("run", "--", "sh", "-c", script, "sh", *WORDS).expect(1)

    assert (project.dir / "words").read_text().split("\0")[:-1] == WORDS
    assert project.log() == "rank=none\n"
    assert not (project.dir / "runs.toml").exists()
    assert [project.status()[key] for key in ("name", "tag", "state")] == ["run", "1", "failed"]


def test_near_a_file_its_keys_are_not_used_and_the_run_is_found(project):
    project.config('[defaults]\nruntime = "docker"\n')
    project.write("sub/file")
    assert project.ok("run", "pwd", cwd="sub").stdout == f"{project.dir}/sub\n"
    project.ok("run", "-d", "--", "sleep", "600")
    project.ok("down")
    assert [row["state"] for row in project.ok("ps", "run:*", "--json").json()] == ["succeeded", "stopped"]
