#!/bin/sh
# The part of supervise.sh that stops a stage once a service has died, if no driver does. job.sh sets cr_services,
# cr_heartbeat and cr_patience. A node that does not share the run directory sees only its own services.
#
# shellcheck disable=SC2154 # set by job.sh and supervise.sh

cr_has_died() {
    cr_died=''
    while read -r cr_line; do
        case $cr_line in
            'stopping request' | 'stopping unneeded') return 1 ;;
            'stopping '* | 'done') cr_died=1 ;;
        esac
    done <"$1"
    [ -n "$cr_died" ]
}

# A service whose container was killed notes nothing, but its pulse stops. Only one of this node keeps our time.
cr_has_no_pulse() {
    cr_pulse='' cr_still=0
    [ "${1##*/}" = "${cr_job##*/}" ] && read -r cr_pulse <"$1/pulse" || return
    cr_rest=${cr_pulses#*"|$2 $cr_pulse "}
    [ "$cr_rest" = "$cr_pulses" ] || cr_still=$((${cr_rest%%|*} + 1))
    cr_next="$cr_next|$2 $cr_pulse $cr_still"
    [ "$cr_still" -ge "$cr_patience" ]
}

cr_watch_services() {
    cr_before='' cr_beat='' cr_quiet=0 cr_pulses=''
    while cr_nap 1; [ -e "/proc/$cr_loop_pid" ]; do
        cr_any='' cr_next=''
        for cr_service in $cr_services; do
            for cr_folder in "$cr_job/../../$cr_service"/node*; do
                if cr_has_died "$cr_folder/journal" || cr_has_no_pulse "$cr_folder" "$cr_service"; then cr_any=1; fi
            done
        done
        cr_pulses=$cr_next
        read -r cr_beat <"$cr_heartbeat"
        # A driver knows better: at a pre-emption it lets the ranks save first.
        [ -n "$cr_any" ] && [ "$cr_beat" = "$cr_before" ] || cr_quiet=0 cr_before=$cr_beat
        [ "$((cr_quiet += 1))" -le 3 ] || cr_tell stop service
    done
}
