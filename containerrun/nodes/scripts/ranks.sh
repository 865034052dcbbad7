# shellcheck shell=sh
# Part of job.sh: `supervise.sh ranks JOB` starts a node's ranks as torchrun would, without its import of torch.
# It runs in torchrun's place, so the prelude has run, once. own_ranks.py sets the values, and defines cr_torchrun.
# shellcheck disable=SC2154,SC2034 # variables are shared with job.sh and supervise.sh

# Set cr_python to the Python that torchrun runs on. Fail if it is a wrapper, which may do more than choose one.
cr_find_torch_python() {
    if ! cr_script=$(command -v torchrun); then
        cr_python=$(command -v python || command -v python3)
        return
    fi
    { read -r cr_python cr_argument _ && read -r cr_second _; } <"$cr_script" || return
    cr_python=${cr_python#'#!'}
    case $cr_script:$cr_second in
        */shims/torchrun:*) cr_python=${cr_script%/*}/python ;;
        # pip and uv write this for a path that is too long for the first line, or that may move.
        *":'''exec'") cr_script=$(readlink -f "$cr_script") && cr_python=${cr_script%/*}/python ;;
        *) [ "${cr_python##*/}" != env ] || cr_python=$(command -v -- "$cr_argument") ;;
    esac
    case ${cr_python##*/} in python*) [ -x "$cr_python" ] ;; *) false ;; esac
} 2>/dev/null

# These ask for something that only torchrun's own process does.
cr_wants_agent() { env | grep -qE '^(PET_[A-Z_]*|TORCHELASTIC_(ENABLE_FILE_TIMER|HEALTH_CHECK_PORT))='; }

# torchrun holds the ranks back until each node has run its prelude, which may prepare what all of them read.
# The nodes meet at the master's port. After an error or torchrun's ten minutes the ranks start, and meet it themselves.
cr_await_preludes() {
    "$cr_python" -IS -c '
import signal, socket, sys, time
node, nodes, host, port = sys.argv[1:]
signal.alarm(600)
if node == "0":
    both = {"family": socket.AF_INET6, "dualstack_ipv6": True} if socket.has_dualstack_ipv6() else {}
    with socket.create_server(("", int(port)), backlog=int(nodes), **both) as server:
        others = [server.accept() for _ in range(1, int(nodes))]
else:
    while True:
        try:
            first = socket.create_connection((host, port), 5)
            break
        except OSError:
            time.sleep(0.05)
    first.settimeout(None)
    first.recv(1)
' "$GROUP_RANK" "$GROUP_WORLD_SIZE" "$MASTER_ADDR" "$MASTER_PORT"
} 2>/dev/null

cr_start_ranks() {
    if cr_wants_agent || ! cr_find_torch_python; then cr_torchrun; fi
    cr_torchrun_variables
    [ -z "$cr_has_prelude" ] || [ "$GROUP_WORLD_SIZE" = 1 ] || cr_await_preludes
    if [ -n "$cr_own_python" ]; then cr_python=${PYTHON_EXEC:-$cr_python}; else cr_python=; fi
    cr_own_python='' cr_wrappers='' cr_local=0
    export TORCHELASTIC_RUN_ID="${TORCHELASTIC_RUN_ID:-$cr_name}"
    export TORCH_NCCL_ASYNC_ERROR_HANDLING="${TORCH_NCCL_ASYNC_ERROR_HANDLING-1}"
    [ "$LOCAL_WORLD_SIZE" = 1 ] || export OMP_NUM_THREADS="${OMP_NUM_THREADS-1}"
    while [ "$cr_local" -lt "$LOCAL_WORLD_SIZE" ]; do
        export LOCAL_RANK="$cr_local" RANK=$((GROUP_RANK * LOCAL_WORLD_SIZE + cr_local))
        export ROLE_RANK="$RANK" TORCHELASTIC_ERROR_FILE="$cr_job/error$RANK.json"
        cr_worker &
        cr_wrappers="$cr_wrappers $!" cr_local=$((cr_local + 1))
    done
    for cr_wrapper in $cr_wrappers; do wait "$cr_wrapper" || exit 1; done
}
