#!/bin/sh
# Runs a build, then copies its outputs into the run's own folder.
#
#   build.sh FOLDER CAPABILITY COUNT OUTPUT... COMMAND...
#
# shellcheck disable=SC2329 # each_output calls them by name
set -eu
folder=$1 capability=$2 count=$3 code=0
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
make_old() { [ ! -f "$1" ] || { touch -r "$1" "$old.$left" && touch -r "$old" "$1"; }; }
# shellcheck disable=SC3013 # every sh that we support has -nt
is_new() { [ "$1" -nt "$old" ]; }
restore_time() { [ ! -f "$1" ] || is_new "$1" || touch -r "$old.$left" "$1"; }

keep() {
    if [ ! -d "$1" ] && ! is_new "$1"; then
        echo "containerrun: the build did not write ${1#./}. Correct build.outputs or the command."
        code=1
        return
    fi
    mkdir -p "$folder/$(dirname "$1")"
    cp -RLp "$1" "$folder/$(dirname "$1")/"
}

touch -t 198001020000 "$old"
each_output make_old "$@"
(
    shift "$count"
    if [ "${1-} ${2-} ${3-}" = 'bash -eo pipefail' ] && ! command -v bash >/dev/null; then
        shift 3
        set -- sh -e "$@"
    fi
    exec "$@"
) || code=$?
[ "$code" != 0 ] || each_output keep "$@"
each_output restore_time "$@"
rm -f "$old" "$old".*
exit "$code"
