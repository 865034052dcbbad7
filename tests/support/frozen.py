"""git in a project's workspace."""

import subprocess


def git(project, *words, folder="."):
    command = ["git", "-C", project.dir / folder, "-c", "user.name=t", "-c", "user.email=t@localhost", *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit(project, folder="."):
    """Commit all that is there, and return the commit's id."""
    for words in (["init"], ["add", "-A"], ["commit", "--allow-empty", "-m", "work"]):
        git(project, *words, folder=folder)
    return git(project, "rev-parse", "HEAD", folder=folder)
