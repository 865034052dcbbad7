"""Tells which files must never be copied into a run directory, where more people may be able to read them."""

import os
import re
import stat
from functools import cache

_WORD = r"(secrets?|credentials?|creds|passwords?|passwd|api[-_]?keys?|(hf|auth|access|api)[-_]?token|service.?account)"
_SECRET_NAME = re.compile(
    rf"""(.*[-_.])?{_WORD}([-_.].*)?
    | \.env([-_.].*)? | \.envrc | .*\.env | env\.sh | \.?token(\.txt)? | kaggle\.json
    | [._]netrc | \.(pgpass|pypirc|npmrc|s3cfg|boto|htpasswd) | rclone\.conf | kubeconfig
    | id_(rsa|dsa|ecdsa|ed25519)(_sk)? | .*\.(pem|key|p12|pfx|jks|keytab)""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_SECRET_FOLDERS = {".ssh", ".aws", ".gnupg", ".kube", ".docker", "secrets", ".secrets", "credentials"}


@cache
def _readers_of_a_copy() -> int:
    """Return the read bits for group and others that a new file gets. The umask is read by setting it."""
    os.umask(umask := os.umask(0o077))
    return 0o044 & ~umask


def looks_secret(name: str) -> bool:
    """Whether a relative path is named as files of passwords and keys are."""
    *folders, base = name.split("/")
    return bool(_SECRET_NAME.fullmatch(base)) or not _SECRET_FOLDERS.isdisjoint(folders)


def is_private(root: str, name: str) -> bool:
    """Whether a copy could be read by someone who cannot read the file, or enter a folder between `root` and it."""
    readers, path = _readers_of_a_copy(), root
    for part in name.split("/"):
        try:
            mode = os.lstat(path := os.path.join(path, part)).st_mode
        except OSError:
            return False  # there is nothing to copy
        needed = readers >> 2 if stat.S_ISDIR(mode) else readers
        if mode & needed != needed:
            return True
    return False
