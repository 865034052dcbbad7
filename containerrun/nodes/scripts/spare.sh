# shellcheck shell=sh
# The part of supervise.sh that keeps it from killing a save, or a trainer that a rank has left in the background.
# It knows both from /proc and the files alone, so it holds for any program, and with no driver.
#
# shellcheck disable=SC2154,SC2086 # set by supervise.sh; lists are split on purpose

cr_longest_wait=600 # journal.py has it too
cr_lines='
'

cr_clock() { IFS=. read -r cr_now _ </proc/uptime; }
cr_nap() { sleep "$1" 3>&- || sleep 1 3>&-; }
cr_words_of() { cr_words=$(tr '\0\n' '  ' <"/proc/$1/cmdline"); } 2>/dev/null

# Set cr_pids to the ranks and all that they started: what has their variable or mark, or is in a session of theirs.
cr_find_processes() {
    # An empty mark would match every process.
    cr_pattern="CONTAINERRUN_RANK=$cr_name:|^Max file locks +${cr_mark:-none} " cr_pids=' '
    for cr_entry in $cr_running $cr_ended; do
        case "$cr_running " in *" $cr_entry "*) ;; *) [ ! -e "/proc/${cr_entry#*:}" ] || continue ;; esac
        cr_pattern="$cr_pattern|^[0-9]+ \(.*\) [A-Y] [0-9]+ [0-9]+ ${cr_entry#*:} "
    done
    # shellcheck disable=SC2013 # the names have no spaces
    for cr_file in $(grep -lsE "$cr_pattern" /proc/[0-9]*/environ /proc/[0-9]*/stat /proc/[0-9]*/limits); do
        cr_file=${cr_file#/proc/} cr_file=${cr_file%/*}
        case $cr_pids in *" $cr_file "*) ;; *) ! cr_lives "$cr_file" || cr_pids="$cr_pids$cr_file " ;; esac
    done
    [ "$cr_pids" != ' ' ]
}

# The same, without the programs that only ever serve or watch a trainer.
cr_find_leftovers() {
    # A process that is just forking, or loading its program, may slip through one look.
    cr_find_processes || cr_find_processes || return
    set -- $cr_pids
    cr_pids=
    for cr_pid; do
        cr_words_of "$cr_pid"
        cr_program=$cr_words
        cr_first=${cr_program%% *}
        case ${cr_first##*/} in python* | sh | bash | node) cr_program=${cr_program#* } ;; esac
        cr_program=${cr_program#-u } cr_program=${cr_program#-m } cr_program=${cr_program%% *}
        case ${cr_program##*/} in
            sleep | tail | tee | watch | top | *stat | nvidia-smi | nvidia-cuda-mps* | nvitop | dcgm* | py-spy) continue ;;
            tensorboard* | wandb* | mlflow | jupyter* | http.server | ssh | sshd* | *-agent | sccache | Xvfb) continue ;;
            vllm* | VLLM* | sglang* | ollama | redis-server | raylet | gcs_server | ray::* | torch_shm_manager) continue ;;
        esac
        case $cr_words in
            *multiprocessing.resource_tracker* | *multiprocessing.forkserver* | */compile_worker/*) continue ;;
            */site-packages/ray/* | */tensorboard_data_server/*) continue ;;
        esac
        cr_pids="$cr_pids $cr_pid"
    done
    [ -n "$cr_pids" ]
}

# Saves

# The patterns of names are those of trainers/in_rank/model_files.py.
cr_is_named_as_model() {
    # shellcheck disable=SC2254 # a pattern
    case $1 in $cr_checkpoints | $cr_checkpoints/*) return 0 ;; esac
    printf '%s\n' "$1" | grep -Eqi "$cr_save_names"
}

# Under any other name, what is not lines of text may be one too.
cr_may_be_model() {
    cr_is_named_as_model "$1" && return
    case $1 in *.bin | *.np[yz] | *.pkl | *.h5) return 0 ;; esac
    cr_head=$(head -c 4096 "$1" | tr -c '\000\n' x | tr '\000\n' 0n)
    case $cr_head in *0*) ;; *n*) return 1 ;; *) [ ${#cr_head} = 4096 ] ;; esac
}

# Print the files that the processes have open for writing. The link's own mode says how it was opened.
cr_open_files() {
    set --
    for cr_pid in $cr_pids; do set -- "$@" "/proc/$cr_pid/fd/"; done
    # shellcheck disable=SC2012 # find cannot print a link's target everywhere
    [ $# = 0 ] || QUOTING_STYLE=literal ls -ln "$@" | sed -n 's,^l.w[^>]* -> /,/,p' | sort -u
}

# Print the files that have changed lately where a save may go, since a folder's are each open for only a moment.
cr_recent_files() {
    set -- "${cr_self%/*/*}" "$cr_workspace" "${cr_checkpoint_folder:-$cr_workspace}"
    cr_named=$(for cr_pid in $cr_pids; do tr '\0=' '[\n*]' <"/proc/$cr_pid/cmdline"; done | grep '^/..*/.' | sort -u)
    while read -r cr_file; do
        [ ! -d "$cr_file" ] || set -- "$@" "$cr_file"
    done <<END
$cr_named
$cr_seen_folders
END
    cr_limit=$(command -v timeout)
    for cr_folder; do printf '%s\n' "$cr_folder"; done | awk '!seen[$0]++' | while read -r cr_folder; do
        ${cr_limit:+timeout 2} find "$cr_folder/" -maxdepth 6 \( -name '.[cgv]*' -o -name 'log_*_runs' \) \
            ! -path "$cr_folder/" -prune -o -type f -mmin -5 -print
    done
}

# cr_first_that TEST LINES: set cr_path to the first of these files that is no log, and passes.
cr_first_that() {
    [ -n "$2" ] || return
    while read -r cr_path; do
        [ ! -f "$cr_path" ] || ! "$1" "$cr_path" || return 0
    done <<END
$(printf '%s\n' "$2" | grep -Ev "$cr_log_names")
END
    return 1
}

# cr_is_saving TEST [wide]: whether a file that passes the test is being saved, as far as this and the earlier looks
# show. A save is over when nothing has changed for a few seconds, or for longer while one of its files is still open.
cr_is_saving() {
    cr_clock
    cr_open=$(cr_open_files) cr_before=${cr_listing-}
    cr_listing=$({ printf '%s\n' "$cr_open"; [ -z "${2-}" ] || cr_recent_files; } | tr '\n' '\0' |
        xargs -0 stat -c '%s %Y %n' --)
    cr_changed=
    [ -z "${cr_looked-}" ] || cr_changed=$(printf '%s\n' "$cr_before" = "$cr_listing" |
        awk '$0 == "=" {later = 1} !seen[$0]++ && later {sub(/^[^\/]*/, ""); print}')
    cr_looked=${cr_looked:-$cr_now}
    if cr_first_that "$1" "$cr_changed"; then cr_changed_at=$cr_now cr_save=$cr_path; fi
    if cr_first_that "$1" "$cr_open"; then
        case $cr_seen_folders$cr_lines in *"$cr_lines${cr_path%/*}$cr_lines"*) ;; *)
            cr_seen_folders=$cr_seen_folders$cr_lines${cr_path%/*} ;;
        esac
        cr_save=$cr_path
        [ $((cr_now - ${cr_changed_at:-$cr_looked})) -lt 20 ]
    else
        [ -n "${2-}" ] && [ $((cr_now - ${cr_changed_at:--9})) -lt 4 ]
    fi
}

# Whether Slurm has just signalled the whole job, and the ranks have outlived that: see trainers/in_rank/shield.py.
# The driver then has them save, and asks for the stop.
cr_is_held() {
    for _ in 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15; do
        cr_read_requests
        [ -e "$cr_job/shielded" ] && [ -z "$cr_stopping$cr_asked_to_stop" ] || return
        # shellcheck disable=SC2034 # supervise.sh reads it
        [ -z "$cr_has_notice" ] || { cr_is_holding=1 && return; }
        cr_nap 0.1
    done
    return 1
}

# SIGTERM ends a program that has no handler, so it too waits for a save that is under way.
# The ranks are paused from the look until the signal, or a save could begin between the two.
cr_term_unless_saving() {
    cr_paused='' cr_to_wake=''
    cr_find_processes
    for cr_pid in $cr_pids; do
        read -r cr_stat <"/proc/$cr_pid/stat" || continue
        set -- ${cr_stat##*) }
        case $1 in [Tt]) continue ;; esac
        cr_paused="$cr_paused $cr_pid"
        # A group such as that of `timeout` wakes first. Still paused when its shell dies, it would get SIGHUP.
        if [ "$3" = "$4" ]; then cr_to_wake="$cr_to_wake $cr_pid"; else cr_to_wake="$cr_pid $cr_to_wake"; fi
    done
    [ -z "$cr_paused" ] || kill -STOP $cr_paused
    if cr_first_that cr_is_named_as_model "$(cr_open_files)"; then cr_helper cr_term_after_save; else cr_term; fi
    [ -z "$cr_paused" ] || kill -CONT $cr_to_wake
} 2>/dev/null

cr_term_after_save() {
    cr_tell saving "$cr_path"
    cr_misses=0
    while [ "$cr_misses" -lt 3 ]; do
        cr_find_processes
        if cr_is_saving cr_is_named_as_model; then cr_misses=0; else cr_misses=$((cr_misses + 1)); fi
        [ $((cr_now - cr_stopped_at)) -lt "$cr_longest_wait" ] || break
        cr_nap 0.2
    done
    cr_tell saved
    # A model that is still open has been waited for long enough.
    if [ "$cr_misses" -lt 3 ] || cr_first_that cr_is_named_as_model "$cr_open"; then cr_tell term; else cr_tell look; fi
}

# torchrun and its kin kill their workers 30 seconds after SIGTERM, unless they are paused.
cr_signal_launchers() {
    for cr_pid in $cr_pids; do
        cr_words_of "$cr_pid"
        case $cr_words in */torchrun\ * | *-m\ torch.distributed.* | */accelerate\ launch* | *deepspeed.launcher.*)
            kill "-$1" "$cr_pid" ;;
        esac
    done
}

cr_time_grace() {
    sleep "$cr_grace" 3>&- &
    cr_timer=$! cr_told='' cr_looks=0
    cr_clock
    cr_termed_at=$cr_now
    while [ $((cr_now - cr_stopped_at)) -lt $((cr_longest_wait + ${cr_grace%.*})) ]; do
        # Most ranks are gone before the first look, and it takes two to see a change.
        if [ $((cr_looks += 1)) -le 2 ]; then cr_nap 0.3; else cr_nap 0.7; fi
        cr_find_processes
        if cr_is_saving cr_may_be_model wide; then
            [ -n "$cr_told" ] || cr_tell saving "$cr_save"
            cr_told=1
            [ $((cr_now - cr_termed_at)) -lt 24 ] || cr_signal_launchers STOP
        else
            [ -z "$cr_told" ] || { cr_signal_launchers CONT; cr_tell saved; }
            cr_told=
            [ "$cr_looks" -lt 2 ] || cr_lives "$cr_timer" || break
        fi
    done
    cr_tell kill
}

# A rank's shell dies of SIGTERM at once, while the trainer that it started may still be saving.
cr_await_stopped_leftovers() {
    for cr_pid in $cr_pids; do
        read -r cr_stat <"/proc/$cr_pid/stat" || continue
        set -- ${cr_stat##*) }
        case "$cr_termed " in *":$3 "*) ;; *) kill -TERM "$cr_pid" ;; esac
    done
    while cr_find_leftovers; do cr_nap 0.1; done
    cr_tell settled
}

# What ranks that exited 0 have left running

cr_last_progress() {
    for cr_file; do
        [ ! -f "$cr_file" ] || tail -c 2000 "$cr_file" | tr '\r' '\n' |
            grep -aiE '(loss|step|epoch|iter)[^a-z]{0,6}[0-9]|[0-9](it/s|s/it)' | tail -n 1
    done
}

# Set cr_progress to the last step lines of the processes, and cr_busy to one that has used a tenth of a core lately.
cr_look_at_leftovers() {
    cr_progress='' cr_busy='' cr_earlier=${cr_times-} cr_times=' '
    for cr_pid in $cr_pids; do
        cr_lines_of_one=$(cr_last_progress "/proc/$cr_pid/fd/1" "/proc/$cr_pid/fd/2")
        [ -z "$cr_lines_of_one" ] || cr_progress=$cr_progress$cr_lines_of_one cr_printer=$cr_pid
        read -r cr_stat <"/proc/$cr_pid/stat" || continue
        set -- ${cr_stat##*) }
        cr_time=$((${12} + ${13})) cr_times="$cr_times$cr_pid:$cr_time "
        case $cr_earlier in *" $cr_pid:"*)
            cr_rest=${cr_earlier#*" $cr_pid:"}
            [ $((cr_time - ${cr_rest%% *})) -lt 5 ] || cr_busy=$cr_pid
            ;;
        esac
    done
}

cr_suspect() {
    cr_words_of "$1"
    [ -n "$cr_words" ] || return 0
    cr_suspect=$(tr '\0' '\n' <"/proc/$1/environ" | sed -n 's/^CONTAINERRUN_RANK=.*://p')
    # Only the program and its script: the other words may hold a secret.
    cr_script=$(tr '\0' '\n' <"/proc/$1/cmdline" | sed 1d | grep -E '^[[:alnum:]_./-]+\.(py|sh)$' | head -n 1)
    cr_program=${cr_words%% *}
    cr_suspect="${cr_suspect:-launcher} ${cr_program##*/}${cr_script:+ $cr_script}"
}

cr_suspect_by_name() {
    for cr_pid in $cr_pids; do
        cr_words_of "$cr_pid"
        case $cr_words in
            'bash -eo pipefail '* | 'sh -e '*) ;; # a copy of the rank's own shell, with all of its script
            *monitor*.py\ * | *watch*.py\ * | *plot*.py\ * | *monitor*.sh\ * | *watch*.sh\ *) ;; # watch_training.py
            *) if printf %s "$cr_words" | grep -qiE '(train|finetun)[^ /]*\.(py|sh) |^[^ ]*train[^ /]* |torchrun'; then
                cr_suspect "$cr_pid"
                return 0
            fi ;;
        esac
    done
    return 1
}

# Nobody can learn an orphan's exit code. So a trainer fails the run: at once if the run has only just begun, and else
# when it has ended. Other work, such as a last save or an upload, is waited for. What is idle is a helper.
cr_judge_leftovers() {
    cr_clock
    cr_since=$cr_now cr_active_at=$cr_now cr_is_young='' cr_only_launched='' cr_steps=0 cr_said=''
    [ $((cr_now - cr_began)) -ge 60 ] || cr_is_young=1
    [ -z "$cr_is_young" ] || [ -n "$(cr_last_progress "$cr_logs"/rank*.log)" ] || cr_only_launched=1
    cr_look_at_leftovers
    cr_shown=$cr_progress cr_suspect='' cr_is_active=''
    # A trainer may crash as it starts.
    cr_suspect_by_name || { cr_nap 0.05 && cr_find_leftovers && cr_suspect_by_name; }
    while cr_nap 0.5 && cr_find_leftovers; do
        [ -n "$cr_suspect" ] || cr_suspect_by_name || cr_suspect "${cr_pids##* }"
        cr_look_at_leftovers
        cr_is_active=
        if [ -n "$cr_progress" ] && [ "$cr_progress" != "$cr_shown" ]; then
            cr_shown=$cr_progress cr_steps=$((cr_steps + 1)) cr_is_active=1
            cr_suspect "$cr_printer"
        fi
        [ -z "$cr_busy" ] || [ "$cr_steps" -ge 2 ] || cr_suspect "$cr_busy"
        if cr_is_saving cr_may_be_model wide || [ -n "$cr_busy" ]; then cr_is_active=1; fi
        [ -z "$cr_is_active" ] || cr_active_at=$cr_now
        cr_waited=$((cr_now - cr_since)) cr_idle_for=$((cr_now - cr_active_at))
        if [ "$cr_steps" -ge 2 ]; then
            [ -z "$cr_is_young" ] && [ "$cr_idle_for" -lt "$cr_longest_wait" ] || break
        elif [ -n "$cr_only_launched" ]; then
            [ "$cr_waited" -ge 6 ] || continue
            [ "$cr_idle_for" -lt 2 ] || cr_suspect_by_name || cr_suspect=
            break
        elif [ "$cr_idle_for" -ge 3 ] && { [ "$cr_idle_for" -ge 10 ] || ! cr_suspect_by_name; }; then
            break
        elif [ "$cr_waited" -ge "$cr_longest_wait" ]; then
            cr_steps=2
            break
        fi
        # There is no name yet if the process that was looked at had just ended.
        if [ -z "$cr_said" ] && [ -n "$cr_suspect" ] && [ "$cr_waited" -ge 5 ]; then
            cr_said=1 && cr_tell awaiting "$cr_suspect"
        fi
    done
    # Often only rank 0 prints steps. On a node that cannot see its log, silence is no reason to suspect a mere subshell.
    case $cr_suspect in *' bash') [ -f "$cr_logs/rank0.log" ] || cr_only_launched= ;; esac
    if [ -n "$cr_suspect" ] && { [ -n "$cr_only_launched" ] || [ "$cr_steps" -ge 2 ]; }; then
        cr_tell left "$cr_suspect"
    else
        cr_tell settled
    fi
}
