#!/bin/sh
# The part of supervise.sh that looks after a service. job.sh defines cr_probe, which is the stage's `ready`, and sets
# cr_heartbeat and cr_patience. It notes in the journal:
#
#   serving | unready CODE
#
# shellcheck disable=SC2154 # set by job.sh and supervise.sh

cr_await_ready() {
    cr_before='' cr_tries=0
    while [ -e "/proc/$cr_loop_pid" ]; do
        cr_said=$(cr_probe 2>&1 3>&-) && cr_tell serving && return
        cr_code=$?
        if [ "$cr_code $cr_said" != "$cr_before" ]; then
            printf '%s\n' "$cr_said" | tail -n 1 >>"$cr_job/supervisor.log"
            [ "$cr_code" = "${cr_before%% *}" ] || cr_tell unready "$cr_code"
            cr_before="$cr_code $cr_said"
        fi
        if [ "$((cr_tries += 1))" -lt 25 ]; then cr_nap 0.2; else cr_nap 1; fi
    done
}

cr_is_needed() {
    for cr_journal in "$cr_job"/../../*/node*/journal; do
        [ ! -s "$cr_journal" ] || [ -e "${cr_journal%/*}/service.sh" ] || grep -qx 'done' "$cr_journal" || return 0
    done
    return 1
}

# A service never ends by itself, so with no driver it would hold its cards for ever. The pulse is for await_services.sh.
cr_await_last_client() {
    cr_before='' cr_quiet=0 cr_pulse=0
    while echo "$((cr_pulse += 1))" 1<>"$cr_job/pulse"; cr_nap 1; [ -e "/proc/$cr_loop_pid" ]; do
        read -r cr_beat <"$cr_heartbeat" || continue
        [ "$cr_beat" = "$cr_before" ] || cr_quiet=0 cr_before=$cr_beat
        [ "$((cr_quiet += 1))" -lt "$cr_patience" ] || cr_is_needed || cr_tell stop unneeded
    done
}
