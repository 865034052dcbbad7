#!/bin/sh
# Says where one node's ranks are, with no ptrace. The supervisor starts it, so it sees them under every runtime.
#
#   stacks.sh asked FOLDER RANK:PID...          answer the requests in FOLDER/wanted, each in FOLDER/NAME.answer
#   stacks.sh stopping FOLDER LOGS RANK:PID...  if a log in LOGS tells of a lost peer, write FOLDER/last.answer
#
# An answer has these lines for each process, of which diagnosis/hangs/stacks.py makes sense:
#
#   process RANK PID | stat TEXT | wchan NAME | cwd PATH | listens RANK... | report JSON |
#   the lines of a faulthandler dump
#
# It ends with `left RANK OWNER JSON` for each rank that has died of an exception, and `end`.

mode=$1 folder=$2 bereft=''
shift 2
export LC_ALL=C

# family PID: it and its descendants, parents first.
family() {
    echo "$1"
    for child in $(echo "$parents" | sed -n "s/ $1\$//p"); do (family "$child"); done
}

# patiently CMD...: try it until it succeeds, for about two seconds.
patiently() {
    for pause in 0.01 0.02 0.05 0.1 0.2 0.3 0.5 0.8; do
        sleep "$pause"
        "$@" && return
    done
    return 1
}

# A process that is dying of a lost peer has left its stack. Python's own exit may take seconds, and gives no answer.
has_left_its_stack() { [ -n "$is_bereft" ] && [ -s "$folder/$pid.last" ]; }

# or_ended CMD...: true too once the process has ended. It will never answer, and a retry may be waiting.
or_ended() {
    "$@" || has_left_its_stack || ! read -r stat <"/proc/$pid/stat" || case ${stat##*) } in Z*) true ;; *) false ;; esac
}

ask_the_thread() {
    read -r own_rank owner descriptor inode <"$folder/$pid.listens" || return
    # The pid or the descriptor may be something else's by now.
    [ "$(readlink "/proc/$pid/fd/$descriptor")" = "pipe:[$inode]" ] || return
    echo "listens $own_rank"
    [ "$state" != T ] || return
    true >"$folder/$pid.report"
    echo >"/proc/$pid/fd/$descriptor"
    patiently or_ended test -s "$folder/$pid.report"
    [ -s "$folder/$pid.report" ] && echo "report $(cat "$folder/$pid.report")"
}

has_settled() {
    earlier=$size size=$(wc -c <"$dump")
    [ "$size" -gt "$start" ] && [ "$size" = "$earlier" ]
}

# A stopped process takes a signal in whichever thread wakes first, and only the main one has a stack to give.
# sh cannot signal one thread, but the process's own Python can.
signal_main_thread() {
    python=$(readlink "/proc/$pid/exe")
    case ${python##*/} in
        python*) "$python" -I -S -c "import ctypes, signal, sys; sys.exit(ctypes.CDLL(None).tgkill($pid, $pid, signal.SIGURG))" && return ;;
    esac
    kill -URG "$pid"
}

# Only a process that still has our file open is signalled. A rank's processes share it, and so take turns.
ask_by_signal() {
    # shellcheck disable=SC2012 # one process reads all the links
    dump=$(ls -l "/proc/$pid/fd" | sed -n 's|.* -> .*/\(rank[0-9]*\.stackdump\)$|\1|p' | head -n 1)
    [ -n "$dump" ] || return
    # Any signal would end such a wait, and the program would go on as if its own had come.
    [ -n "$is_final" ] || ! grep -qE 'pause|sigsuspend' "/proc/$pid/wchan" || return
    dump=$folder/$dump
    start=$(wc -c <"$dump") size=
    case $state in
        R | S) kill -URG "$pid" && patiently or_ended has_settled ;;
        # A stopped process must run for a moment to answer, so it is asked only when the attempt is over, and
        # after the others have answered.
        T) [ -z "$is_final" ] || { sleep 1 && signal_main_thread && kill -CONT "$pid" && patiently or_ended has_settled; } ;;
    esac
    tail -c "+$((start + 1))" "$dump"
    echo
}

describe() {
    case $bereft in *" $1 "*) is_bereft=1 ;; *) is_bereft= ;; esac
    for pid in $(family "$2"); do
        read -r stat <"/proc/$pid/stat" || continue
        state=${stat##*) }
        state=${state%% *}
        [ "$state" != Z ] || continue
        printf '%s\n' "process $1 $pid" "stat $stat" "wchan $(cat "/proc/$pid/wchan")" "cwd $(readlink "/proc/$pid/cwd")"
        # The thread cannot answer while native code holds the interpreter's lock.
        ask_the_thread || has_left_its_stack || ask_by_signal
    done
}

look() {
    parents=$(cat /proc/[0-9]*/stat | sed -n 's/^\([0-9]*\) (.*) . \([0-9]*\) .*/\1 \2/p')
    for entry; do
        [ "${entry%:*}" = launcher ] || describe "${entry%:*}" "${entry#*:}" >"$folder/part.$$.${entry%:*}" &
    done
    wait
    cat "$folder/part.$$".*
    rm -f "$folder/part.$$".*
    for file in "$folder"/*.last; do
        read -r own_rank owner _ <"${file%.last}.listens" && printf '%s\n' "left $own_rank $owner $(cat "$file")"
    done
    echo end
}

# Attempts share their logs, so only what this one has printed counts. The first test spares most stops the loop.
has_lost_a_peer() {
    tail -q -c 16384 "$1"/rank*.log | grep -qEif "$folder/lost-peer" || return
    while read -r rank offset; do
        size=$(wc -c <"$1/rank$rank.log") || continue
        tail -c "$((size - offset < 16384 ? size - offset : 16384))" "$1/rank$rank.log" | grep -qEif "$folder/lost-peer" && bereft="$bereft $rank "
    done <"$folder/offsets"
    [ -n "$bereft" ]
}

# One look at a time. The lock of one that was killed is passed by.
lock() { patiently mkdir "$folder/lock" || patiently mkdir "$folder/lock"; }

exec 2>/dev/null
case $mode in
    asked)
        mv "$folder/wanted" "$folder/wanted.$$" || exit
        true >>"$folder/wanted"
        lock
        names=$(cat "$folder/wanted.$$")
        rm -f "$folder/wanted.$$"
        case $names in *final*) is_final=1 ;; esac
        answer=$(look "$@")
        # The asker has made the file, and removes it when it gives up.
        for name in $names; do
            [ ! -e "$folder/$name.answer" ] || printf '%s\n' "$answer" >"$folder/$name.answer"
        done
        ;;
    stopping)
        is_final=1
        has_lost_a_peer "$1" || exit 0
        shift
        lock
        look "$@" >"$folder/last.answer"
        ;;
esac
rmdir "$folder/lock"
