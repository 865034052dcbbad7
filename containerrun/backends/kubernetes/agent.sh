#!/bin/sh
# The first process of a container in the user's image, which may have no Python. It runs the scripts that the pod's
# `driver` container names on a pipe, and ends, with all that it started, when that container does. See agent.py.
#
#   agent.sh FOLDER NAME

cr_pipe=$1/$2
# An eviction signals every container. The ranks are not to hear it before the driver has decided how they stop.
trap 'cr_interrupted=1' TERM
cr_waited=0 cr_interrupted=''
until [ -p "$cr_pipe.orders" ]; do
    [ -z "$cr_interrupted" ] || exit 1
    if [ "$((cr_waited += 1))" -gt 600 ]; then
        echo "the pod's driver container did not start" >&2
        exit 1
    fi
    sleep 0.2
done
# shellcheck disable=SC2094 # opening a pipe only to read would wait for a writer
exec 5<>"$cr_pipe.orders" 3<"$cr_pipe.orders" 5>&- 4<>"$cr_pipe.alive"
echo >&4

while :; do
    cr_interrupted=
    if read -r cr_script <&3; then
        {
            sh "$cr_script" >"$cr_script.out" 2>&1
            true >"$cr_script.done"
        } </dev/null 3<&- 4>&- &
    elif [ -z "$cr_interrupted" ]; then
        break
    fi
done
# A pod that fails is replaced, and one that succeeds is not.
[ -e "$1/over" ]
