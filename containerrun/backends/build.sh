#!/bin/sh
# Runs a build, then copies its outputs into the run's own folder.
#
#   build.sh FOLDER CAPABILITY COUNT OUTPUT... COMMAND...
set -eu
folder=$1 capability=$2 count=$3
shift 3

# An older nvcc rejects a newer GPU's number, but the code that it makes for its own newest still runs there.
if [ -n "$capability" ] && [ -z "${GPU_COMPUTE_CAPABILITY-}" ]; then
    best=
    for known in $(nvcc --list-gpu-code 2>/dev/null | sed -n 's/^sm_\([0-9]*\)$/\1/p'); do
        if [ "$known" -le "$capability" ] && [ "$known" -gt "${best:-0}" ]; then best=$known; fi
    done
    export GPU_COMPUTE_CAPABILITY="${best:-$capability}"
    echo "containerrun: GPU_COMPUTE_CAPABILITY=$GPU_COMPUTE_CAPABILITY"
fi

# each_output FUNCTION OUTPUT... COMMAND...
each_output() {
    action=$1 left=$count
    shift
    while [ "$((left -= 1))" -ge 0 ]; do
        "$action" "./$1"
        shift
    done
}

# Another run may have built this file with other flags. Made to look old, it is built again, and none is deleted.
old=$folder.old
make_old() { [ ! -f "$1" ] || touch -r "$old" "$1"; }

keep() {
    # shellcheck disable=SC3013 # every sh that we support has -nt
    if [ ! -d "$1" ] && [ ! "$1" -nt "$old" ]; then
        echo "containerrun: the build did not write ${1#./}. Correct build.outputs or the command."
        exit 1
    fi
    mkdir -p "$folder/$(dirname "$1")"
    cp -RLp "$1" "$folder/$(dirname "$1")/"
}

trap 'rm -f "$old"' EXIT
touch -t 198001020000 "$old"
each_output make_old "$@"
(
    shift "$count"
    if [ "${1-} ${2-} ${3-}" = 'bash -eo pipefail' ] && ! command -v bash >/dev/null; then
        shift 3
        set -- sh -e "$@"
    fi
    exec "$@"
)
each_output keep "$@"
