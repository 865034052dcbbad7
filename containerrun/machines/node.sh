# shellcheck shell=sh
# Functions for the shell that we keep open on a node over ssh. They are sent with each connection: nothing is installed.

exec 4>&2

# cr_identify PID: print the host, the boot id and the start time of a process that has a live thread.
cr_identify() {
    read -r stat <"/proc/$1/stat" && read -r boot </proc/sys/kernel/random/boot_id || return 0
    read -r host </proc/sys/kernel/hostname || host=$(uname -n)
    set -f
    # shellcheck disable=SC2086 # its fields
    set -- ${stat##*) }
    case $1${18} in [ZX][01]) ;; *) echo "$host $boot ${20}" ;; esac
} 2>/dev/null

# cr_sweep NAME=VALUE [MARK]: kill the processes that have it in their environment, or the mark (see record/processes.py).
cr_sweep() {
    for _ in 1 2 3 4 5 6 7 8 9 10; do
        left=$(grep -lsF "$1" /proc/[0-9]*/environ; [ -z "${2-}" ] || grep -lsE "^Max file locks +$2" /proc/[0-9]*/limits)
        [ -n "$left" ] || return 0
        for file in $left; do
            file=${file#/proc/}
            kill -KILL "${file%/*}" 2>/dev/null
        done
        sleep 0.02
    done
}

# cr_glob PATTERN [NAME]: print the size, time, mode and name of each match, or of all that match NAME below them.
cr_glob() {
    IFS='' below=${2-}
    # shellcheck disable=SC2086 # a pattern
    set -- $1
    if [ -n "$below" ]; then find -L "$@" -name "$below" -print0; else printf '%s\0' "$@"; fi 2>/dev/null |
        xargs -0 stat -L -c '%s %Y %f %n' -- 2>/dev/null
    return 0
}

# cr_sizes FILE...: print each size, or 0.
cr_sizes() {
    for file; do
        if [ -s "$file" ]; then wc -c <"$file"; else echo 0; fi
    done
}

# cr_pad FILE SIZE: our copy of a log is appended to by offset, so the node's must not be shorter.
cr_pad() { [ "$(cr_sizes "$1")" -ge "$2" ] || dd if=/dev/null of="$1" bs=1 seek="$2" 2>/dev/null; }

# cr_draws UUID PID: whether the process also uses the card for graphics.
cr_draws() {
    nvidia-smi -q -d PIDS --id="$1" |
        awk -v pid="$2" '/Process ID/ {at = $NF} $1 == "Type" && at == pid && $NF ~ /G/ {yes = 1} END {exit !yes}'
}

# cr_turn FOLDER: wait for the turn to look at the claims, as gpu/claims.py does. It lasts as long as this subshell.
cr_turn() {
    stuck=$1/stuck.$(id -u) seconds=5
    [ ! -L "$stuck" ] || seconds=0.05
    exec 8<"$1"
    if flock -w "$seconds" 8; then [ ! -L "$stuck" ] || rm -f "$stuck"; else ln -sn turn "$stuck"; fi 2>/dev/null
}

# cr_gpu_users FOLDER UUID...: print what computes on the cards, what supervises them and who has claimed them.
cr_gpu_users() {
    folder=$1
    shift
    query=--query-compute-apps=gpu_uuid,pid,used_memory
    # With a lost card among those asked for, some drivers answer for none.
    apps=$(nvidia-smi $query --format=csv,noheader,nounits) ||
        apps=$(for uuid; do nvidia-smi $query --format=csv,noheader,nounits --id="$uuid"; done)
    echo "$apps" | while IFS=', ' read -r uuid pid memory _; do
        case $pid in '' | *[!0-9]*) continue ;; esac
        case $memory in '' | *[!0-9]*) memory=0 ;; esac
        [ "$memory" -lt 1024 ] && cr_draws "$uuid" "$pid" && continue # a desktop's daemon, as in gpu/health.py
        echo "process $uuid $(cat "/proc/$pid/comm") (pid $pid, user $(stat -c %U "/proc/$pid"))"
    done
    grep -lsF /.containerrun/supervise.sh /proc/[0-9]*/cmdline | while IFS=/ read -r _ _ pid _; do
        printf 'supervisor %s %s\n' "$pid" "$(tr '\0\n' '  ' <"/proc/$pid/cmdline")"
    done
    [ -d "$folder" ] && command -v flock >/dev/null || return 0
    cr_turn "$folder"
    for uuid; do
        # shellcheck disable=SC2012 # the names are ours, and only ls sorts by time
        [ ! -d "$folder/$uuid" ] || flock -n 9 9<"$folder/$uuid" ||
            printf 'claim %s %s\n' "$uuid" "$(readlink "$(ls -dt "$folder/$uuid".* | head -n 1)")"
    done
    return 0
} 2>/dev/null

# cr_held_seats FOLDER UUID: print the seats that this user's runs hold on the card. The caller has the turn.
cr_held_seats() {
    # shellcheck disable=SC2231 # the UUID may be a pattern
    for seat in "$1"/$2+"$(id -u)"+*+*; do
        [ ! -d "$seat" ] || flock -n 6 6<"$seat" || echo "${seat##*/}"
    done
}

# cr_seats FOLDER: print them for every card.
cr_seats() {
    [ -d "$1" ] && command -v flock >/dev/null || return 0
    cr_turn "$1"
    cr_held_seats "$1" '*'
}

# cr_with_room FOLDER RUNS_PER_GPU UUID...: print the cards that are unclaimed or have a seat left, the emptiest first.
cr_with_room() {
    folder=$1 each=$2
    shift 2
    for uuid; do
        taken=0 most=$each
        for seat in $(cr_held_seats "$folder" "$uuid"); do
            taken=$((taken + 1)) seat=${seat%+*}
            [ "${seat##*+}" -ge "$most" ] || most=${seat##*+}
        done
        [ "$taken" -gt 0 ] || [ ! -d "$folder/$uuid" ] || flock -n 6 6<"$folder/$uuid" || continue
        [ "$taken" -ge "$most" ] || echo "$taken $uuid"
    done | sort -s -n -k 1,1 | cut -d ' ' -f 2
}

# cr_claim FOLDER MARK COUNT HOLDER RUNS_PER_GPU UUID...: claim so many of the cards, as gpu/claims.py does, and print them.
# A claim lasts as long as this shell. Its holder writes now and then, so that sshd notices a client that is gone.
cr_claim() {
    folder=$1 mark=$2 count=$3 holder=$4 each=$5
    shift 5
    cr_sweep "CONTAINERRUN_CLAIM=$mark"
    if ! command -v flock >/dev/null; then
        printf '%s\n' "$@" | head -n "$count"
        return
    fi
    mkdir -m 1777 "$folder" 2>/dev/null
    cr_turn "$folder"
    # shellcheck disable=SC2046 # a UUID a word
    [ "$each" = 1 ] || set -- $(cr_with_room "$folder" "$each" "$@")
    for uuid; do
        [ "$count" -gt 0 ] || break
        mkdir -m 755 "$folder/$uuid" 2>/dev/null
        exec 9<"$folder/$uuid"
        if [ "$each" = 1 ]; then flock -n 9; else flock -sn 9; fi || continue
        number=0
        while [ "$each" != 1 ] && [ "$number" -lt "$each" ]; do
            seat=$folder/$uuid+$(id -u)+$each+$number number=$((number + 1))
            mkdir -m 700 "$seat" 2>/dev/null
            exec 7<"$seat"
            ! flock -n 7 || break
        done
        # shellcheck disable=SC2016 # for the inner shell
        CONTAINERRUN_CLAIM=$mark sh -c 'while kill -0 "$1" && echo; do sleep 1 7<&- 9<&-; done' - $$ 8<&- >&4 2>/dev/null &
        rm -f "$folder/$uuid.$(id -u)" 2>/dev/null && ln -sn -- "$holder" "$folder/$uuid.$(id -u)" 2>/dev/null
        echo "$uuid"
        count=$((count - 1))
    done
}

# cr_listen PROGRAM UUID...: start xids.py for as long as this shell lives. Print its file once it listens.
cr_listen() {
    program=$1
    shift
    command -v python3 >/dev/null && file=$(mktemp) || return 0
    { python3 -I -S -c "$program" "$file" $$ "$@"; rm -f "$file"; } </dev/null >/dev/null 2>&1 4>&- &
    tries=400
    while [ -e "$file" ] && [ ! -s "$file" ] && [ $((tries -= 1)) -gt 0 ]; do sleep 0.05; done
    [ ! -s "$file" ] || echo "$file"
}
