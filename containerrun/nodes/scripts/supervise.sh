#!/bin/sh
# Starts one node's ranks, and stops them all at the first failure. POSIX sh: the CUDA image has no Python.
#
#   supervise.sh run JOB NAME gpus=UUID,...   supervise the job that JOB/job.sh describes; the rest is for `ps`
#   supervise.sh worker JOB                   be one rank's wrapper, under torchrun or accelerate
#   supervise.sh ranks JOB                    start those wrappers in torchrun's place (see ranks.sh)
#
# job.sh sets cr_name, cr_workspace, cr_logs, cr_ranks, cr_grace, cr_mark and the optional values below, and defines
# cr_environment, and cr_launch RANK, which ends by calling cr_exec. Everything here is named cr_*, so that no
# variable of the user's is overwritten. What happens is appended to JOB/journal:
#
#   up | start RANK PID | ready | exit RANK CODE | oom RANK | stopping WHY | at TIME | signalled | killing | done
#   saving PATH | saved | awaiting RANK COMMAND | left RANK COMMAND   (see spare.sh)
#
# Exits arrive over a FIFO, because `wait -n` is not POSIX and misses early deaths.
# Each second it reads the requests in JOB/.. (see record/requests.py), and under Slurm the lease (slurm/lease.py).
#
# shellcheck disable=SC2154,SC2030,SC2031 # set by job.sh; exported only in subshells, on purpose

cr_self=$0 cr_job=$2
cr_launcher='' cr_own_python='' cr_meta='' cr_lease='' cr_log='' cr_unnoted='' cr_time_limit=''
# job.sh may have something to do once the ranks have ended, and notes that too: see nodes/task_ending.py.
cr_finish() { :; }
cr_checkpoints=none cr_checkpoint_folder='' cr_seen_folders=''
# shellcheck source=containerrun/nodes/scripts/spare.sh
. "${cr_self%/*}/spare.sh" || exit
# shellcheck source=/dev/null
. "$cr_job/job.sh" || exit

cr_tell() { printf '%s\n' "$*" >&3; }

# A note that cannot be written is kept, so that a passing error loses no exit.
cr_flush() { [ -z "$cr_unnoted" ] || { printf %s "$cr_unnoted" >>"$cr_job/journal" && cr_unnoted=; }; }
cr_note() {
    cr_unnoted="$cr_unnoted$*
"
    cr_flush
}

cr_flush_at_last() {
    for _ in 1 2 3 4 5 6 7 8 9 10; do
        cr_flush && return
        sleep 1
    done
    return 1
}

# Opening a file gets past NFS's cache, and testing for one does not.
cr_read_requests() {
    cr_asked_to_stop='' cr_asked_signal='' cr_asked_to_hurry='' cr_has_notice=''
    while read -r cr_key cr_value; do
        case $cr_key in
            *stop) cr_asked_to_stop=1 ;;
            now) cr_asked_to_stop=1 cr_asked_to_hurry=1 ;;
            fenced) [ "$cr_value" != "${cr_job##*/}" ] || cr_asked_to_stop=1 cr_asked_to_hurry=1 ;;
            signal) cr_asked_signal=$cr_value ;;
            *notice) cr_has_notice=1 ;;
        esac
    done <"$cr_job/../requests"
    [ ! -e "$cr_job/../stop" ] || cr_asked_to_stop=1
} 2>/dev/null

cr_exec() {
    if [ "${1-} ${2-} ${3-}" = 'bash -eo pipefail' ] && ! command -v bash >/dev/null; then
        shift 3
        set -- sh -e "$@"
    fi
    if [ "$1" = python ] && [ -n "${cr_python-}" ]; then
        shift
        set -- "$cr_python" "$@"
    fi
    if command -v stdbuf >/dev/null; then set -- stdbuf -oL -- "$@"; fi
    if command -v setsid >/dev/null; then set -- setsid -- "$@"; fi
    exec "$@"
}

# cr_rank RANK LOG: run one process in a session of its own, and report its start and its exit.
cr_rank() {
    (
        trap - HUP TERM USR1 USR2
        export CONTAINERRUN_JOB="$cr_name" CONTAINERRUN_RANK="$cr_name:$1"
        # The limit on file locks carries the mark (see record/processes.py). Shells name it differently.
        # shellcheck disable=SC3045
        { ulimit -S -x "$cr_mark" || ulimit -S -w "$cr_mark"; } 2>/dev/null
        cr_launch "$1"
    ) </dev/null >>"$2" 2>&1 3>&- &
    cr_pid=$!
    cr_tell start "$1" "$cr_pid"
    cr_interrupted=1
    while [ -n "$cr_interrupted" ]; do
        cr_interrupted=
        wait "$cr_pid" 2>/dev/null
        cr_code=$?
    done
    cr_tell exit "$1" "$cr_code"
    return "$cr_code"
}

cr_worker() {
    exec 3>"$CONTAINERRUN_FIFO" || exit
    # The launcher's interpreter is the one with torch, whatever `python` means on the PATH.
    if [ -n "$cr_own_python" ]; then
        cr_python=${PYTHON_EXEC:-$(tr '\0' '\n' <"/proc/$PPID/cmdline" | head -n 1)}
        case ${cr_python##*/} in python*) ;; *) cr_python= ;; esac
    fi
    trap 'cr_interrupted=1; cr_tell stop launcher' HUP INT TERM
    cr_rank "${RANK:-0}" "$cr_logs/rank${RANK:-0}.log"
}

# cr_signal SIGNAL ENTRY...: a process that has yet to call setsid has no group of its own.
cr_signal() {
    cr_sig=$1
    shift
    for cr_entry; do
        kill "-$cr_sig" "-${cr_entry#*:}" || kill "-$cr_sig" "${cr_entry#*:}"
    done 2>/dev/null
}

cr_count_oom_kills() {
    cr_oom_kills=0
    for cr_file in $cr_oom_files; do
        [ -r "$cr_file" ] || continue
        while read -r cr_key cr_value; do
            [ "$cr_key" != oom_kill ] || cr_oom_kills=$cr_value
        done <"$cr_file"
        return
    done
}

cr_find_oom_files() {
    cr_oom_files='/sys/fs/cgroup/memory/memory.oom_control /sys/fs/cgroup/memory.events'
    while IFS=: read -r _ cr_key cr_value; do
        case $cr_key in
            memory) cr_oom_files="/sys/fs/cgroup/memory$cr_value/memory.oom_control $cr_oom_files" ;;
            '') cr_oom_files="/sys/fs/cgroup$cr_value/memory.events $cr_oom_files" ;;
        esac
    done </proc/self/cgroup
}

# Kill what the ranks left behind: only they and their children carry this job's name or mark.
cr_sweep() {
    for _ in 1 2 3 4 5 6 7 8 9 10; do
        cr_any=''
        cr_left=$(grep -lsF -e "CONTAINERRUN_JOB=$cr_name" -e "Max file locks            ${cr_mark:-none} " /proc/[0-9]*/environ /proc/[0-9]*/limits)
        for cr_file in $cr_left; do
            cr_file=${cr_file#/proc/} cr_file=${cr_file%/*}
            cr_lives "$cr_file" && kill -KILL "$cr_file" 2>/dev/null && cr_any=1
        done
        [ -n "$cr_any" ] || return 0
    done
}

# cr_helper CMD...: run something beside the ranks, marked so that the sweep ends it.
cr_helper() {
    (
        export CONTAINERRUN_JOB="$cr_name"
        "$@"
    ) </dev/null 2>/dev/null &
    cr_helpers="$cr_helpers $!"
}

cr_tick() { while sleep 1 3>&-; [ -e "/proc/$cr_loop_pid" ]; do cr_tell tick; done; }
cr_time_lease() { sleep "$cr_lease" 3>&- && cr_tell kill; }

# The task can put a pipe into a container's own /dev/shm only once the container runs.
cr_await_pipe() {
    while [ -e "/proc/$cr_loop_pid" ]; do
        for cr_pipe in "$cr_job/lease.pipe" "/dev/shm/containerrun-$cr_name.lease"; do
            [ ! -p "$cr_pipe" ] || return 0
        done
        sleep 1 3>&-
    done
    return 1
}

# The pipe ends when the job's task dies. Its one line proves that it is the task's own, and that it is held.
cr_watch_lease() {
    cr_await_pipe || return
    # shellcheck disable=SC2094 # opening it only to read would wait for a writer
    exec 4<>"$cr_pipe" 5<"$cr_pipe" 4>&-
    rm -f "$cr_pipe"
    read -r _ <&5 || return
    cr_tell held
    read -r _ <&5
    # Outside a container, whatever killed the task is about to kill us, and is the better cause.
    sleep 1 3>&-
    cr_tell unleased
}

# With no pipe, the lease ends when its file has not changed for so long. Ticks pile up while a file server pauses, so
# the time is the kernel's, and a gap between two looks counts for little.
cr_look_at_lease() {
    { read -r cr_renewal <"$cr_job/lease"; } 2>/dev/null
    IFS=. read -r cr_now _ </proc/uptime
    cr_gap=$((cr_now - ${cr_looked_at:-$cr_now})) cr_looked_at=$cr_now
    cr_unrenewed=$((cr_unrenewed + (cr_gap > 2 ? 2 : cr_gap)))
    [ "$cr_renewal" = "$cr_renewed" ] || cr_unrenewed=0 cr_renewed=$cr_renewal
    [ -n "$cr_held" ] || [ "$cr_unrenewed" -lt "$cr_lease" ] || cr_on_unleased
    # The job's next start waits for this to stop changing.
    { echo "$cr_now" 1<>"$cr_job/lease.seen"; } 2>/dev/null
}

cr_on_unleased() {
    cr_held=ended
    cr_stop lease
    cr_helper cr_time_lease
}

cr_write_meta() {
    {
        echo "container_start_time=$(date -Iseconds)"
        echo "hostname=$(uname -n)"
        cat "$cr_job/meta"
        for cr_tool in 'nvcc --version' nvidia-smi; do
            printf '\n'
            if command -v "${cr_tool% *}" >/dev/null; then $cr_tool; else echo "$cr_tool: not found"; fi
        done
    } >"$cr_meta" 2>&1 3>&-
    cr_tell meta
}

# cr_stacks MODE [LOGS]: say where the ranks are.
cr_stacks() {
    # shellcheck disable=SC2086 # a list
    CONTAINERRUN_JOB=$cr_name sh "$cr_job/stacks/stacks.sh" "$1" "$cr_job/stacks" ${2:+"$2"} $cr_running </dev/null 3>&-
}

cr_stop() {
    [ -z "$cr_stopping" ] || return 0
    cr_stopping=$1
    [ ! -e "$cr_job/stacks/lost-peer" ] || cr_stacks stopping "$cr_logs"
    cr_clock
    cr_stopped_at=$cr_now
    if [ "$1" = lease ]; then cr_term; else cr_term_unless_saving; fi
    cr_read_requests
    if [ "$1" = signal ] && [ -n "$cr_asked_to_stop" ]; then cr_stopping=request; fi
    cr_note stopping "$cr_stopping"
    # Nodes that share this folder stop too, with no driver needed.
    true >>"$cr_job/../stop"
    [ -n "$cr_asked_to_stop" ] || echo stop >>"$cr_job/../requests"
    cr_note at "$(date +%s.%N)"
}

cr_term() {
    [ -z "$cr_lease" ] || true >"$cr_job/termed"
    # shellcheck disable=SC2086 # a list
    cr_signal TERM $cr_running
    cr_termed=${cr_running:- }
    cr_helper cr_time_grace
}

cr_kill() {
    [ -n "$cr_killed" ] || cr_note killing
    cr_killed=1 cr_lingering=''
    # shellcheck disable=SC2086 # a list
    cr_signal KILL $cr_running
}

# Once the ranks have exited, what they left running is judged, or given the rest of the grace.
cr_see_to_leftovers() {
    # The shell above a rank has died of Slurm's SIGTERM, and the rank is still to save.
    if [ -n "$cr_is_holding" ] && [ -z "$cr_stopping" ]; then
        cr_lingering=1
        if cr_find_leftovers; then return; fi
        cr_stop signal
    fi
    cr_task=cr_judge_leftovers
    [ -z "$cr_stopping" ] || cr_task=cr_await_stopped_leftovers
    [ -z "$cr_killed" ] && [ "$cr_task" != "$cr_last_task" ] || return 0
    [ -z "$cr_signalled" ] || [ -n "$cr_stopping" ] || return 0
    cr_lingering=1
    [ -z "$cr_stopping" ] || [ -n "$cr_termed" ] || return 0
    [ -z "$cr_judge" ] || kill -KILL "$cr_judge" 2>/dev/null
    cr_last_task=$cr_task
    if cr_find_leftovers; then cr_helper "$cr_task" && cr_judge=$!; else cr_lingering=; fi
}

# Until a rank has started, its wrapper is the process to watch.
cr_has_started() {
    case $cr_starting in *" $1:"*) ;; *) return ;; esac
    cr_rest=${cr_starting#*" $1:"}
    cr_starting=${cr_starting%%" $1:"*}${cr_rest#"${cr_rest%% *}"}
}

cr_on_exit() {
    cr_others=
    for cr_entry in $cr_running; do
        if [ "${cr_entry%:*}" = "$1" ]; then cr_ended="$cr_ended $cr_entry"; else cr_others="$cr_others $cr_entry"; fi
    done
    cr_running=$cr_others
    # Once our first process has been killed, the ranks are swept away, and that is no failure of theirs.
    [ "$2" != 137 ] || cr_lives $$ || cr_stop supervisor
    cr_note exit "$1" "$2"
    # After a time-limit signal, ranks leave in their own way, and one may still be saving.
    [ "$2" = 0 ] || [ -n "$cr_signalled" ] || { [ "$2" = 143 ] && cr_is_held; } || cr_stop failure
    if [ "$2" = 137 ]; then
        cr_count_oom_kills
        [ "$cr_oom_kills" = "$cr_oom_kills_before" ] || cr_note oom "$1"
    fi
}

# The state is the first thread's, which may end before the others.
cr_lives() {
    { read -r cr_stat <"/proc/$1/stat"; } 2>/dev/null || return
    # shellcheck disable=SC2086 # its fields
    set -- ${cr_stat##*) }
    [ "$1" != Z ] || [ "${18}" -gt 1 ]
}

cr_on_tick() {
    cr_flush
    cr_read_requests
    [ -z "$cr_asked_to_stop" ] || cr_stop request
    [ -z "$cr_asked_to_hurry" ] || cr_kill
    cr_lives $$ || cr_stop supervisor
    cr_clock
    [ -z "$cr_time_limit" ] || [ $((cr_now - cr_began)) -lt "$cr_time_limit" ] || cr_stop "$cr_time_limit_is"
    [ ! -s "$cr_job/stacks/wanted" ] || (cr_stacks asked &)
    if [ -z "$cr_signalled" ] && [ -n "$cr_asked_signal" ]; then
        cr_signalled=$cr_asked_signal
        cr_note signalled
        for cr_entry in $cr_running; do
            [ "${cr_entry%:*}" = launcher ] || kill "-$cr_signalled" "${cr_entry#*:}" 2>/dev/null
        done
    fi
    [ -z "$cr_lease" ] || cr_look_at_lease
    # A wrapper that was killed reports nothing. Two ticks and the FIFO let a report on its way come first.
    cr_missing_before=$cr_missing cr_missing=
    for cr_entry in $cr_running $cr_starting; do
        if ! cr_lives "${cr_entry#*:}"; then
            cr_missing="$cr_missing $cr_entry "
            case $cr_missing_before in *" $cr_entry "*) cr_tell gone "$cr_entry" ;; esac
        fi
    done
    if [ -z "$cr_running" ] && [ "$((cr_idle += 1))" -ge 5 ]; then cr_meta=; fi
}

cr_loop() {
    read -r cr_loop_pid _ </proc/self/stat
    cr_starting='' cr_running='' cr_ended='' cr_helpers='' cr_stopping='' cr_signalled='' cr_missing=''
    cr_idle=0 cr_unrenewed=0 cr_held='' cr_renewal='' cr_renewed='' cr_looked_at=''
    cr_termed='' cr_killed='' cr_lingering='' cr_last_task='' cr_judge='' cr_is_holding=''
    cr_clock
    cr_began=$cr_now
    cr_find_oom_files
    cr_count_oom_kills
    cr_oom_kills_before=$cr_oom_kills
    cr_read_requests
    if [ -n "$cr_asked_to_stop" ]; then
        cr_note stopping request
        return
    fi
    for cr_one in ${cr_launcher:+launcher} $cr_ranks; do
        cr_rank "$cr_one" "${cr_log:-$cr_logs/rank$cr_one.log}" &
        cr_starting="$cr_starting $cr_one:$!"
    done
    [ -z "$cr_meta" ] || cr_helper cr_write_meta
    if [ -n "$cr_lease" ]; then
        cr_look_at_lease
        cr_helper cr_watch_lease
    fi
    cr_helper cr_tick
    [ -z "${cr_stall-}" ] || cr_helper cr_watch_activity
    [ -z "${cr_is_service-}" ] || { cr_helper cr_await_ready && cr_helper cr_await_last_client; }
    [ -z "${cr_services-}" ] || cr_helper cr_watch_services

    while [ -n "$cr_starting$cr_running$cr_meta$cr_lingering" ]; do
        read -r cr_what cr_who cr_how <&3 || continue
        case $cr_what in
            start)
                cr_running="$cr_running $cr_who:$cr_how"
                cr_note start "$cr_who" "$cr_how"
                [ -z "$cr_termed" ] || cr_signal TERM "$cr_who:$cr_how"
                if [ -n "$cr_starting" ]; then
                    cr_has_started "$cr_who"
                    [ -n "$cr_starting" ] || cr_note ready
                fi
                ;;
            exit) cr_on_exit "$cr_who" "$cr_how" ;;
            gone)
                case "$cr_running$cr_starting " in *" $cr_who "*)
                    cr_has_started "${cr_who%:*}"
                    cr_on_exit "${cr_who%:*}" unknown
                    ;;
                esac
                ;;
            stop) cr_is_held || cr_stop "$cr_who" ;;
            tick) cr_on_tick ;;
            meta) cr_meta= ;;
            held) cr_held=1 ;;
            unleased) cr_on_unleased ;;
            look) cr_term_unless_saving ;;
            term) cr_term ;;
            kill) cr_kill ;;
            saving | saved | awaiting | serving | unready) cr_note "$cr_what" "$cr_who${cr_how:+ $cr_how}" ;;
            left)
                cr_judge=
                [ -n "$cr_stopping" ] || cr_note left "$cr_who" "$cr_how"
                cr_stop failure
                ;;
            settled) cr_lingering='' cr_judge='' ;;
        esac
        [ -n "$cr_starting$cr_running" ] || cr_see_to_leftovers
        # With its workers gone, a launcher has nothing left to save.
        if [ -n "$cr_stopping" ] && [ -n "$cr_running" ] && [ "${cr_running# launcher:}" = "${cr_running##*:}" ]; then
            cr_signal KILL "${cr_running# }"
        fi
    done
    # A group that still has members keeps its id, so this can reach only the ranks' own children.
    for cr_entry in $cr_ended; do
        [ -e "/proc/${cr_entry#*:}" ] || kill -KILL "-${cr_entry#*:}" 2>/dev/null
    done
    # shellcheck disable=SC2086 # a list
    kill -KILL $cr_helpers 2>/dev/null
    cr_flush_at_last
}

cr_run() {
    exec 2>>"$cr_job/supervisor.log"
    cr_note up
    cd "$cr_workspace" || exit
    cr_environment
    # Most releases of torch keep their flight recorder off, and only it tells which collectives NCCL has completed.
    [ -z "${CONTAINERRUN_STACKS-}" ] || export TORCH_NCCL_TRACE_BUFFER_SIZE="${TORCH_NCCL_TRACE_BUFFER_SIZE:-2000}"
    [ -z "$cr_lease" ] || export CONTAINERRUN_SLURM_TASK="$cr_job"
    # Workers reach the FIFO through /proc, so it needs no name that could be left behind.
    for cr_fifo in "$cr_job/fifo" "/tmp/containerrun-$cr_name" "/dev/shm/containerrun-$cr_name"; do
        mkfifo -m 600 "$cr_fifo" && break
    done
    [ -p "$cr_fifo" ] || exit
    # shellcheck disable=SC2094 # read and write, so that it never reaches its end
    exec 3<>"$cr_fifo"
    rm -f "$cr_fifo"
    export CONTAINERRUN_FIFO="/proc/$$/fd/3"

    # Only this process takes signals: one that interrupted the loop's `read` would tear a message in two.
    trap '' HUP TERM USR1 USR2
    cr_loop &
    cr_main=$! cr_unnoted=
    trap 'cr_interrupted=1; cr_tell stop signal' TERM INT
    cr_interrupted=1
    while [ -n "$cr_interrupted" ]; do
        cr_interrupted=
        wait "$cr_main"
        cr_code=$?
    done
    cr_sweep
    (cr_finish)
    [ "$cr_code" != 0 ] || cr_note 'done' || cr_flush_at_last
}

case $1 in
    run) cr_run ;;
    worker) cr_worker ;;
    ranks) cr_start_ranks ;;
    *) echo "usage: $cr_self run|worker|ranks JOB" >&2 && exit 2 ;;
esac
