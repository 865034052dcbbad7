# Compares one look at a node's processes with the last, for activity.sh. It keeps to what mawk and busybox know.
#
# It reads:   was KEY VALUE (its own last output) | root RANK PID | member PID (of a process group) | launcher PID |
#             python PID | zombie STAT | lines of /proc as `grep -H` prints them | `ls -l` of /proc/PID/fd | socket INODE BYTES
# It prints:  was KEY VALUE | moved | busy | computes PID WHEN | front PID RANK WCHAN |
#             dead PID PARENT
#
# Times are in hundredths of a second. A process is in "front" if the rank is waiting for it: only what the main thread
# of such a process reads or writes is movement, whatever its size. Anything else may be a logger's.

function grown(key, value, if_new) {
    printf "was %s %.0f\n", key, value
    return (key in was) ? value - was[key] : (if_new && passed) ? value : 0
}

# A logger sends a little now and then. A transfer is large, or goes on from one look to the next.
function transfers(key, bytes, per_second) {
    if (bytes <= 0 || bytes * 100 < per_second * passed) return 0
    print "was steady" key, 1
    return ("steady" key) in was || bytes >= 1000 * per_second
}

function is_wrapper(pid) {
    return pid in launchers || name[pid] ~ /^(uv|pixi|(micro)?mamba|conda|parallel|mpi(run|exec).*|orte.*|prte.*|hydra_.*)$/
}

function is_relay(pid) { return name[pid] ~ /^(tee|cat|[ef]?grep|sed|[gm]?awk|ts|tail|cut|tr|logger)$/ }
function is_helper(pid) { return name[pid] ~ /^(wandb.*|gpu_stats|tensorboard|nvidia-smi|nvitop|dcgm.*|tail|watch|top|.*stat)$/ }

function waits_for_disk(pid) { return state[pid] == "D" || wchan[pid] ~ /request_wait_answer|fuse|nfs|rpc_wait/ }

function is_younger(pid, other) {
    if (is_relay(pid) != is_relay(other)) return is_relay(other)
    return born[pid] != born[other] ? born[pid] > born[other] : pid + 0 > other + 0
}

# A shell waits for its youngest child. The older ones were put in the background.
function is_in_front(pid,    above) {
    if (pid in roots || pid in members) return 1
    above = parent[pid]
    if (!(above in name) || !is_in_front(above)) return 0
    return is_wrapper(above) || (youngest[above] == pid && wchan[above] ~ /do_wait|sigsuspend|^$/ && state[above] != "R")
}

function rank_of(pid) {
    while (pid in name && !(pid in roots)) pid = parent[pid]
    return (pid in roots) ? roots[pid] : "launcher"
}

function split_stat(text) {
    named = text
    sub(/^[^(]*\(/, "", named)
    sub(/\) [^)]*$/, "", named)
    sub(/^.*\) /, "", text)
    split(text, field, " ")
}

function judge_front(pid,    written) {
    print "front", pid, rank_of(pid), wchan[pid]
    if (!((pid, "main", "wchar") in count)) print "blind"
    # Answering a request for its stack is no work of its own.
    written = grown("written" pid, count[pid, "main", "wchar"], 1)
    if (written > dumped || grown("read" pid, count[pid, "main", "rchar"]) > 0) moved = 1
    # With one thread, the process's count is the main thread's, with that of the children that have ended.
    if (threads[pid] == 1 && grown("children" pid, count[pid, "all", "wchar"]) > dumped) moved = 1
    if (!(pid in pythons) && threads[pid] > 1)
        if (transfers("in" pid, grown("in" pid, count[pid, "all", "rchar"]), 1024)) moved = 1
    # Only an answer wakes a thread from these. /proc/PID/io counts neither send and recv, nor listing folders.
    if (waits_for_disk(pid) || (wchan[pid] ~ /sk_wait_data|sk_stream_wait|wait_woken/ && !(pid in members)))
        if (grown("woken" pid, count[pid, "main", "voluntary_ctxt_switches"]) > 0 && !dumped) moved = 1
    # The work of these clients is out of sight.
    if (name[pid] ~ /^(docker|podman|nerdctl|srun|sbatch|kubectl)$/) {
        print "blind"
        if (is_default) moved = 1
    }
}

function judge(pid,    is_front, ticks, runs) {
    if (is_front = is_in_front(pid)) judge_front(pid)
    if (transfers(pid, grown("io" pid, count[pid, "all", "rchar"] + count[pid, "all", "wchar"]), 262144)) moved = 1
    if (is_helper(pid) && !is_front) return
    if (transfers("disk" pid, grown("disk" pid, count[pid, "all", "read_bytes"]), 4096)) moved = 1
    if (name[pid] == "pt_data_worker" && grown("fetched" pid, count[pid, "main", "rchar"]) > 0) moved = 1
    if (waits_for_disk(pid)) print "was blocked" pid, 1
    if (waits_for_disk(pid) && ("blocked" pid) in was) print "busy"
    ticks = grown("ticks" pid, own_ticks[pid], 1)
    if (is_front && threads[pid] == 1) ticks += grown("child_ticks" pid, child_ticks[pid])
    if (runs = is_front && state[pid] == "R") print "was runs" pid, 1
    # An idle process with gloo's threads uses about 0.4% of a core.
    if (ticks > 1 + 0.03 * passed || (runs && ("runs" pid) in was)) computed[pid] = now
}

$1 == "was" { was[$2] = $3; next }
$1 == "computes" { computed[$2] = $3; next }
$1 == "root" { roots[$3] = $2; next }
$1 == "member" { members[$2]; next }
$1 == "python" { pythons[$2]; next }
$1 == "launcher" { launchers[$2]; next }
$1 == "socket" { sockets[$2] = $3; next }
$1 == "zombie" {
    split_stat($0)
    # Not one that exited 0, or was asked to end.
    if (field[50] != 0 && field[50] != 15 && field[18] <= 1) { zombies[$2] = field[2]; zombie_name[$2] = named }
    next
}
/^\/proc\/[0-9]+\/fd\/:$/ { split($0, path, "/"); listed = path[3]; next }
/^l.* -> / {
    at = index($0, " -> ")
    target = substr($0, at + 4)
    descriptor = substr($0, 1, at - 1)
    sub(/^.* /, "", descriptor)
    gsub(/[ \t]/, "_", target)
    if (target ~ /^socket:/) { gsub(/[^0-9]/, "", target); socket_owner[target] = listed }
    else if (/^lr-/ && target ~ /^\// && target !~ /^\/(proc|sys|dev)\/|\.log$/) reading[listed, descriptor] = target
    next
}
/^\/proc\// {
    at = index($0, ":")
    parts = split(substr($0, 1, at - 1), path, "/")
    pid = path[3]
    text = substr($0, at + 1)
    if (path[4] == "stat") {
        split_stat(text)
        name[pid] = named; state[pid] = field[1]; parent[pid] = field[2]; threads[pid] = field[18]; born[pid] = field[20] + 0
        own_ticks[pid] = field[12] + field[13]; child_ticks[pid] = field[14] + field[15]
    } else if (path[4] == "wchan") {
        wchan[pid] = text == "0" ? "" : text
    } else {
        split(text, field, /:[ \t]*/)
        if (path[4] == "fdinfo") position[pid, path[5]] = field[2]
        else count[pid, (path[4] == "task" || path[4] == "status") ? "main" : "all", field[1]] = field[2]
    }
}

END {
    passed = grown("time", now)
    for (pid in name) if (!(parent[pid] in youngest) || is_younger(pid, youngest[parent[pid]])) youngest[parent[pid]] = pid
    for (pid in name) judge(pid)
    for (key in reading) {
        split(key, path, SUBSEP)
        if (is_helper(path[1]) || !(key in position)) continue
        if (grown("file" path[1] reading[key] path[2], position[key] + 1, "descriptors" in was)) moved = 1
    }
    if (listed) print "was descriptors", 1
    for (inode in socket_owner) {
        if (!(inode in sockets)) continue
        bytes = grown("socket" inode, sockets[inode], "descriptors" in was)
        # One key for a process, since each request may have a connection of its own.
        if (bytes > most[socket_owner[inode]]) most[socket_owner[inode]] = bytes
    }
    for (pid in most) if (transfers("sent" pid, most[pid], is_helper(pid) ? 32768 : 512)) moved = 1
    for (pid in zombies) {
        if (!(zombies[pid] in name)) continue
        if (zombie_name[pid] == name[zombies[pid]] || zombie_name[pid] ~ /^(python|pt_)/) print "dead", pid, zombies[pid]
    }
    for (pid in computed) if (pid in name) printf "computes %d %.0f\n", pid, computed[pid]; else if (computed[pid] > ended) ended = computed[pid]
    if (ended) printf "computes 0 %.0f\n", ended
    if (moved) print "moved"
}
