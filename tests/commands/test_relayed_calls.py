"""Which of the gateway pod's calls are passed to the user's kubectl."""

import shlex

import pytest

from containerrun.backends.kubernetes.relayed_calls import is_allowed


@pytest.mark.parametrize(
    ("call", "allowed"),
    [
        ("get --output=json jobs,pods -l app.kubernetes.io/managed-by=containerrun", True),
        ("get persistentvolumeclaim/shared --ignore-not-found -o json", True),
        ("""patch job cr-a-1 --type=merge -p '{"spec": {"suspend": false}}'""", True),
        ("exec --stdin --tty --container=main cr-a-1-0-x -- sh -c 'ls --all'", True),
        ("config view --raw", False),
        ("cp cr-a-1-0-x:file here", False),
        ("get nodes", False),
        ("get pods --all-namespaces", False),
        ("get pods --namespace=other", False),
        ("get pods -o go-template-file=notes", False),
        ("create -f notes", False),
        ("create token default", False),
        ("delete persistentvolumeclaim/shared", False),
        ("", False),
    ],
)
def test_only_the_backends_own_calls_are_passed_on(call, allowed):
    assert is_allowed(shlex.split(call)) == allowed
