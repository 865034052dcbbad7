# shellcheck shell=sh
# Runs beside the ranks, as part of supervise.sh, and notes in JOB/activity/seen for how long nothing has moved:
#
#   at TIME | still TIME | calm TIME | quiet TIME | computes PID TIME | sure | group | saving | certain WHY | end
#
# Times are in hundredths of a second. `still` leaves the CPU aside, since only the ranks' stacks can tell whether
# that is spent in a collective. `calm` is since anything waited for a disk. `quiet` is this node's own verdict.
# `sure`: three thorough looks in a row have found nothing, however slow the machine. The first has nothing to compare.
# The driver judges all nodes together. Once it has stopped asking, this script applies the limit itself.
#
# shellcheck disable=SC2154,SC2034,SC2086,SC2013 # variables are shared with supervise.sh; lists are split on purpose

cr_here=$cr_job/activity
cr_certain_after=$((cr_minute * 2 / 3))
export LC_ALL=C QUOTING_STYLE=literal

# cr_between LEAST VALUE MOST: set cr_bounded.
cr_between() { cr_bounded=$(($2 < $1 ? $1 : $2 > $3 ? $3 : $2)); }

# A suspended job or a paused file server holds up the ranks too, so a long gap counts for little.
cr_advance_clock() {
    IFS='. ' read -r cr_whole cr_part _ </proc/uptime
    cr_uptime=$((cr_whole * 100 + 1$cr_part - 100))
    cr_between 0 $((cr_uptime - ${cr_last_uptime:-$cr_uptime})) 800
    cr_watched=$((cr_watched + cr_bounded)) cr_last_uptime=$cr_uptime
}

cr_read_ranks() {
    cr_running=''
    while read -r cr_what cr_who cr_how; do
        case $cr_what in
            start) cr_running="$cr_running $cr_who:$cr_how" ;;
            exit)
                cr_others=''
                for cr_entry in $cr_running; do [ "${cr_entry%:*}" = "$cr_who" ] || cr_others="$cr_others $cr_entry"; done
                cr_running=$cr_others
                ;;
            stopping) exit ;;
        esac
    done <"$cr_job/journal"
    [ -n "$cr_running" ]
}

# The cheap look, which starts no process: whether a main thread has read or written since the last.
cr_has_done_io() {
    cr_io_before=$cr_io cr_io=''
    for cr_pid in $cr_front; do
        { read -r _ cr_read && read -r _ cr_written; } <"/proc/$cr_pid/task/$cr_pid/io" || return
        cr_io="$cr_io $cr_read $cr_written"
    done
    [ "$cr_io" != "$cr_io_before" ]
}

cr_dump_bytes() { cat "$cr_job"/stacks/*.stackdump | wc -c; }

cr_describe() {
    for cr_entry in $cr_running; do
        [ "${cr_entry%:*}" = launcher ] && [ "$cr_running" != " $cr_entry" ] || echo root "${cr_entry%:*}" "${cr_entry#*:}"
    done
    cr_files='' cr_commands='' cr_folders='' cr_programs=''
    for cr_pid in $cr_pids; do
        [ ! -e "$cr_job/stacks/$cr_pid.listens" ] || echo member "$cr_pid"
        cr_files="$cr_files /proc/$cr_pid/stat /proc/$cr_pid/wchan /proc/$cr_pid/io /proc/$cr_pid/task/$cr_pid/io"
        cr_files="$cr_files /proc/$cr_pid/status" cr_commands="$cr_commands /proc/$cr_pid/cmdline"
        cr_folders="$cr_folders /proc/$cr_pid/fd/" cr_programs="$cr_programs /proc/$cr_pid/exe"
    done
    grep -HsE '^([0-9]+ \(|[rw]char|read_bytes|voluntary|[a-z_][a-z0-9_.]*$)' $cr_files
    for cr_file in $(grep -lsE 'torchrun|torch\.distributed\.(run|launch)|bin/(accelerate|deepspeed)|deepspeed\.launcher' $cr_commands); do
        cr_file=${cr_file%/*}
        echo launcher "${cr_file##*/}"
    done
    # shellcheck disable=SC2012 # one process reads all the links
    cr_pythons=$(ls -ln $cr_programs | sed -n 's|.* /proc/\([0-9]*\)/exe -> .*/python[^/]*$|\1|p')
    for cr_pid in $cr_pythons; do echo python "$cr_pid"; done
    grep -hsE '\) Z ' /proc/[0-9]*/stat | sed 's/^/zombie /'
    [ -n "$cr_is_thorough" ] || return 0
    # With two folders or more, ls names each.
    cr_descriptors=$(ls -ln $cr_folders /proc/self/fd/)
    printf '%s\n' "$cr_descriptors"
    for cr_pid in $cr_pids; do grep -Hs '^pos' "/proc/$cr_pid/fdinfo/"*; done
    case $cr_descriptors in *socket:*) ;; *) return 0 ;; esac
    for cr_pid in $cr_pythons; do
        ! "$(readlink "/proc/$cr_pid/exe")" -I -S "$cr_here/sockets.py" || break
    done
}

# cr_note_death PID KIND: that process has lost a worker.
cr_note_death() { cr_bereaved=$1 cr_lost=$2 cr_died_at=$cr_watched; }

cr_look_at_processes() {
    cr_find_processes || return
    cr_dumped_first=$(cr_dump_bytes)
    cr_described=$(cr_describe)
    cr_dumped=$(($(cr_dump_bytes) - cr_dumped_before)) cr_dumped_before=$cr_dumped_first
    cr_found=$(printf '%s\n' "$cr_found" "$cr_described" |
        awk -v now="$cr_watched" -v dumped="$cr_dumped" -v is_default="$cr_stall_is_default" -f "$cr_here/movement.awk") || exit
    cr_front='' cr_computing='' cr_is_blind='' cr_stuck='' cr_crashed=''
    while read -r cr_what cr_who cr_how cr_wchan; do
        case $cr_what in
            moved) cr_moved_at=$cr_watched ;;
            busy) cr_busy_at=$cr_watched ;;
            blind) cr_is_blind=1 ;;
            computes) cr_computing="$cr_computing $cr_who:$cr_how" ;;
            dead) case $cr_mourned in *" $cr_who "*) ;; *) cr_mourned="$cr_mourned$cr_who " && cr_note_death "$cr_how" process ;; esac ;;
            front)
                cr_front="$cr_front $cr_who"
                [ ! -e "$cr_here/$cr_who.crashed" ] || cr_crashed=$cr_how
                # One that sleeps by the clock, or waits for a server, is not waiting for its worker.
                case $cr_who:$cr_lost:$cr_wchan in
                    "$cr_bereaved":*futex* | "$cr_bereaved":process:*pipe_read | "$cr_bereaved":process:*poll* | \
                        "$cr_bereaved":process:unix_stream*) cr_stuck=$cr_how ;;
                esac
                ;;
        esac
    done <<END
$cr_found
END
    # Where /proc cannot say who printed, all output counts.
    if [ -n "$cr_is_blind" ]; then
        cr_sizes_before=${cr_sizes-} cr_sizes=$(wc -c "$cr_logs"/rank*.log)
        [ "$cr_sizes" = "$cr_sizes_before" ] || cr_moved_at=$cr_watched
    fi
}

# trainers/in_rank/fatal.py leaves these marks.
cr_read_marks() {
    cr_has_crash=''
    for cr_file in "$cr_here"/[0-9]*.*; do
        cr_pid=${cr_file##*/} cr_pid=${cr_pid%.*}
        case $cr_file in
            *.thread | *.process) rm "$cr_file" && cr_note_death "$cr_pid" "${cr_file##*.}" ;;
            *.crashed) if cr_lives "$cr_pid"; then cr_has_crash=1; else rm -f "$cr_file"; fi ;;
        esac
    done
}

# Set cr_last_steps, and cr_fatal to a rank whose program, in this attempt, has printed that it is about to exit.
cr_look_at_logs() {
    cr_fatal='' cr_steps_before=${cr_last_steps-} cr_last_steps=''
    for cr_entry in $cr_offsets; do
        cr_file=$cr_logs/rank${cr_entry%:*}.log
        cr_size=$(wc -c <"$cr_file") || continue
        cr_between 0 $((cr_size - ${cr_entry#*:})) 8192
        cr_last=$(tail -c "$cr_bounded" "$cr_file" | tr '\r\000' '[\n*]' |
            grep -oE '^\[(CUDA|NCCL|cuBLAS) ERROR\]|^terminate called|^Fatal Python error|[Ss]tep[ :=]+[0-9]+' | tail -n 1)
        case $cr_last in '' | ?tep*) cr_last_steps="$cr_last_steps $cr_last" ;; *) cr_fatal=${cr_entry%:*} ;; esac
    done
    [ -z "$cr_steps_before" ] || [ "$cr_last_steps" = "$cr_steps_before" ] || cr_active_at=$cr_watched
}

# With no driver to read the stacks, a rank waits if it twice gives the same report of an unfinished collective.
cr_look_at_collectives() {
    cr_reports_before=$cr_reports cr_reports=$(grep -Hs '"pending": true' "$cr_job"/stacks/*.report)
    cr_waiting=$(printf '%s\n' "$cr_reports_before" "$cr_reports" | awk 'seen[$0]++' | sed 's|\.report:.*||; s|.*/||' | tr '\n' ' ')
    echo unwatched >>"$cr_job/stacks/wanted"
}

# A lone rank may sleep while its card works, as with JAX. Among peers, a busy card may only be in a collective.
cr_look_at_cards() {
    [ -z "$cr_group$cr_has_peers" ] && [ $((cr_watched - cr_active_at)) -ge $((5 * cr_minute)) ] &&
        timeout 10 nvidia-smi -i "$cr_own_cards" --query-gpu=utilization.gpu --format=csv,noheader,nounits |
        grep -qxE '[5-9][0-9]|100' && cr_active_at=$cr_watched cr_cards_computed=-1:$cr_watched
}

# Listing folders is dear, so it is done less often.
cr_look_further() {
    cr_looked_further_at=$cr_watched cr_changed_at='' cr_vain_looks=$((cr_vain_looks + 1))
    cr_is_saving cr_may_be_model wide
    [ -z "$cr_changed_at" ] || cr_moved_at=$cr_watched
    if cr_first_that cr_may_be_model "$cr_open"; then cr_saving=saving; else cr_saving=''; fi
    cr_look_at_logs
    [ -z "$cr_own_cards" ] || cr_look_at_cards
    [ -z "$cr_is_unwatched" ] || [ -z "$cr_group" ] || cr_look_at_collectives
}

cr_look() {
    if [ "$cr_moved_at" = "$cr_looked_at" ] && [ -z "$cr_has_crash" ] &&
        [ $((cr_watched - cr_described_at)) -lt 3000 ] && cr_has_done_io; then
        cr_moved_at=$cr_watched cr_found='' cr_looked=''
        return
    fi
    cr_described_at=$cr_watched cr_group=''
    for cr_file in "$cr_job"/stacks/*.listens; do [ ! -e "$cr_file" ] || cr_group=group; done
    # A rank that has no peers waits in no collective, so while it computes nothing more need be known.
    cr_is_thorough=1
    [ -n "$cr_group$cr_has_peers" ] || [ "$cr_active_at" != "$cr_looked_at" ] || [ "$cr_moved_at" = "$cr_looked_at" ] ||
        cr_is_thorough='' cr_looked='' cr_vain_looks=0
    if ! { cr_read_ranks && cr_look_at_processes; }; then
        cr_moved_at=$cr_watched
        return
    fi
    cr_has_done_io
    for cr_entry in $cr_computing; do
        case " $cr_waiting " in *" ${cr_entry%:*} "*) continue ;; esac
        [ -z "$cr_counts_cpu" ] || [ "${cr_entry#*:}" != "$cr_watched" ] || cr_active_at=$cr_watched
    done
    if [ "$cr_moved_at" = "$cr_watched" ]; then
        cr_looked=''
    elif [ -n "$cr_is_thorough" ] && [ $((cr_watched - cr_looked_further_at)) -ge "$cr_further" ]; then
        cr_look_further
    fi
}

cr_write_seen() {
    cr_text="at $cr_watched${cr_lines}still $((cr_watched - cr_moved_at))${cr_lines}calm $((cr_watched - cr_busy_at))"
    for cr_entry in $cr_computing $cr_cards_computed; do
        cr_text="$cr_text${cr_lines}computes ${cr_entry%:*} $((cr_watched - ${cr_entry#*:}))"
    done
    # In place, so that it needs no room on a full disk.
    printf '%s\n' "$cr_text" "quiet $cr_quiet" "$cr_sure" "$cr_group" "$cr_saving" "${cr_certain:+certain $cr_certain}" end 1<>"$cr_here/seen"
}

# Of nodes that cannot see each other, only the first decides: its ranks are those that print.
cr_peers_agree() {
    for cr_peer in $cr_peers; do
        ! grep -qsx 'done' "$cr_job/../node$cr_peer/journal" || continue
        cr_theirs=$(sed -n 's/^quiet //p; /^end$/q' "$cr_job/../node$cr_peer/activity/seen")
        [ -n "$cr_theirs$cr_is_first$cr_certain" ] && [ "${cr_theirs:-$1}" -ge "$1" ] || return
    done
}

# cr_give_up WHY: keep the stacks, and have the ranks stopped.
cr_give_up() {
    true >"$cr_job/stacks/final-hang.answer"
    echo final-hang >>"$cr_job/stacks/wanted"
    for _ in 1 2 3 4 5 6 7 8 9 10; do
        ! grep -qx end "$cr_job/stacks/final-hang.answer" || break
        cr_nap 1
    done
    cr_tell stop "$1"
    exit
}

cr_decide() {
    [ -n "$cr_crashed" ] || cr_sound_at=$cr_watched
    [ $((cr_watched - cr_sound_at)) -lt "$cr_certain_after" ] || cr_give_up "crash.$cr_crashed"
    [ -n "$cr_is_unwatched" ] && [ -n "$cr_ends_itself" ] || return 0
    cr_limit_now=$cr_stall
    [ -z "$cr_certain" ] || [ "$cr_stall" -lt "$cr_certain_after" ] || cr_limit_now=$cr_certain_after
    # A driver that is alive is given time to come first.
    [ "$cr_quiet" -lt $((cr_limit_now + 500)) ] || ! cr_peers_agree "$cr_limit_now" || cr_give_up "${cr_certain:-stall}"
}

cr_watched=0 cr_looked_at=0 cr_moved_at=0 cr_busy_at=0 cr_active_at=0 cr_sound_at=0 cr_asked_at=0 cr_died_at=0
cr_described_at=0 cr_looked_further_at=0 cr_dumped_before=0 cr_mourned=' ' cr_bereaved=none cr_lost='' cr_asked=''
cr_found='' cr_front='' cr_io='' cr_computing='' cr_waiting='' cr_reports='' cr_group='' cr_saving=''
cr_stuck='' cr_crashed='' cr_fatal='' cr_ended='' cr_vain_looks=0 cr_cards_computed=''
cr_shortest=$((cr_stall < cr_minute ? cr_stall : cr_minute))
cr_between 20 $((cr_shortest / 6)) 250
cr_pause=$((cr_bounded / 100)).$((cr_bounded % 100 / 10)) cr_further=$((cr_shortest / 5))
cr_between 500 "$cr_stall" 3000
cr_patience=$cr_bounded
cr_advance_clock
while cr_nap "$cr_pause" && [ -e "/proc/$cr_loop_pid" ]; do
    cr_advance_clock
    read -r cr_asking <"$cr_here/asked"
    [ "$cr_asking" = "$cr_asked" ] || cr_asked=$cr_asking cr_asked_at=$cr_watched cr_waiting=''
    if [ $((cr_watched - cr_asked_at)) -ge "$cr_patience" ]; then cr_is_unwatched=1; else cr_is_unwatched=''; fi
    cr_read_marks
    # A look takes some 50 ms, so a long pause gets fewer.
    [ -n "$cr_has_crash" ] || [ $((cr_watched - cr_moved_at)) -lt $((2 * cr_minute)) ] ||
        [ $((cr_watched - cr_looked_at)) -ge $((cr_shortest / 6)) ] || continue
    cr_look
    [ "$cr_moved_at" != "$cr_watched" ] || cr_active_at=$cr_watched cr_fatal='' cr_vain_looks=0
    cr_looked_at=$cr_watched cr_quiet=0 cr_sure='' cr_certain=${cr_fatal:+crash.$cr_fatal}
    [ "$cr_vain_looks" -lt 3 ] || cr_quiet=$((cr_watched - cr_active_at)) cr_sure=sure
    # A rank is given time to notice that its worker has died. One that went on for long did not need it.
    [ -z "$cr_stuck" ] || [ $((cr_watched - cr_died_at)) -lt $((cr_shortest / 3)) ] ||
        [ $((cr_active_at - cr_died_at)) -gt $((2 * cr_minute)) ] || cr_certain=worker.$cr_stuck
    [ -z "$cr_crashed" ] || cr_certain=crash.$cr_crashed
    cr_write_seen
    cr_decide
done
