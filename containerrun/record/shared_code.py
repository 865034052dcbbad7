"""A sweep's one copy of the code. Trials share it through hard links, but never while they could write into it."""

import os

from containerrun.plan.code_hashes import hash_file
from containerrun.record.layout import RunDir
from containerrun.record.snapshot import copy_file, link_or_copy, originals, originals_folder, read_manifest


def keep_originals(run: RunDir) -> None:
    """Before the first trial starts. The others take their code from these."""
    originals_folder(run).mkdir(exist_ok=True)
    for name, original in originals(run, read_manifest(run)).items():
        link_or_copy(f"{run.code}/{name}", original)


def unshare(run: RunDir) -> None:
    """Give a trial that is about to start its own copy of each file that it shares."""
    originals_folder(run).mkdir(exist_ok=True)
    (run.private / "next_file").unlink(missing_ok=True)
    spare, code = f"{run.private}/next_file", str(run.code)
    for name, original in originals(run, read_manifest(run)).items():
        if os.path.isfile(path := f"{code}/{name}") and os.lstat(path).st_nlink > 1:
            if not os.path.exists(original):
                link_or_copy(path, original)
            copy_file(path, spare)
            os.unlink(path)  # ext4 writes a file to disk at once if it is renamed over another
            os.rename(spare, path)


def share_again(run: RunDir) -> None:
    """Once nothing of the trial runs, give up its copies of the files that it has not changed."""
    manifest, code = read_manifest(run), str(run.code)
    for name, original in originals(run, manifest).items():
        try:
            own, kept = os.lstat(path := f"{code}/{name}"), os.lstat(original)
        except OSError:
            continue
        looks_alike = (own.st_mode, own.st_size, own.st_mtime_ns) == (kept.st_mode, kept.st_size, kept.st_mtime_ns)
        if looks_alike and own.st_nlink == 1 and hash_file(path) == manifest.files[name]:
            os.unlink(path)
            link_or_copy(original, path)
