# shellcheck shell=bash
# Sourced by testbed: writes a new test bed's keys and programs, and the files laid over every host's /etc.

configure_users() {
    local etc=$DIR/etc user uid=47000
    awk -F: -v OFS=: -v home="$DIR/home" '$1 == "root" {$6 = home} 1' /etc/passwd >"$etc/passwd"
    awk -F: -v OFS=: '$1 == "docker" {$4 = "alice"} 1' /etc/group >"$etc/group"
    # cron and sshd want an entry here; no password matches it.
    echo 'root:*:19000::::::' | install -m 600 /dev/stdin "$etc/shadow"
    for user in alice bob; do
        uid=$((uid + 1))
        echo "$user:x:$uid:$uid::$DIR/users/$user:/bin/bash" >>"$etc/passwd"
        echo "$user:x:$uid:" >>"$etc/group"
        echo "$user:*:19000::::::" >>"$etc/shadow"
        mkdir -p "$DIR/users/$user"
        cp -a "$DIR/home/.ssh" "$DIR/users/$user/"
        chown -R "$uid:$uid" "$DIR/users/$user"
    done
}

configure_ssh() {
    local etc=$DIR/etc ssh=$DIR/home/.ssh h
    rm -f "$ssh"/id_ed25519* "$etc"/ssh/host_key*
    ssh-keygen -qt ed25519 -N '' -C testbed -f "$ssh/id_ed25519"
    ssh-keygen -qt ed25519 -N '' -C testbed -f "$etc/ssh/host_key"
    cp "$ssh/id_ed25519.pub" "$ssh/authorized_keys"
    for h in "$@"; do
        echo "$h,$(address "$h") $(<"$etc/ssh/host_key.pub")"
    done >"$ssh/known_hosts"
    printf '%s\n' 'HostKey /etc/ssh/host_key' 'PasswordAuthentication no' 'UsePAM no' 'StrictModes no' \
        'Subsystem sftp internal-sftp' >"$etc/ssh/sshd_config"
}

configure_slurm() {
    local n=$1 etc=$DIR/etc i
    (umask 077; head -c 128 /dev/urandom >"$etc/munge/testbed.key")
    for i in {0..7}; do [[ -e $DIR/gpu/gpu$i ]] || mknod "$DIR/gpu/gpu$i" c 1 3; done
    echo "Name=gpu File=$DIR/gpu/gpu[0-7] Flags=nvidia_gpu_env" >"$etc/slurm/gres.conf"
    cat >"$etc/slurm/slurm.conf" <<CONF
ClusterName=${TESTBED_CLUSTER:-testbed}
SlurmctldHost=login
SlurmUser=root
StateSaveLocation=/var/spool/slurmctld
SlurmdSpoolDir=/var/spool/slurmd
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
GresTypes=gpu
# Believe the node sizes below instead of the hardware.
SlurmdParameters=config_overrides
# A requeued job is held back for cred_expire seconds (default 120).
AuthInfo=cred_expire=${TESTBED_CRED_EXPIRE:-10}
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdTimeout=${TESTBED_NODE_TIMEOUT:-30}
KillWait=${TESTBED_KILL_WAIT:-10}
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node[1-$n] CPUs=32 Sockets=1 CoresPerSocket=32 RealMemory=64000 Gres=gpu:8
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE
# The partitions that the example runs name.
PartitionName=llmc Nodes=ALL MaxTime=INFINITE
PartitionName=mllm_safety Nodes=ALL MaxTime=INFINITE
# A job in urgent pre-empts any other: it is requeued, at once or after a warning, or cancelled.
PartitionName=urgent Nodes=ALL MaxTime=INFINITE PriorityTier=2 PreemptMode=OFF
PartitionName=warning Nodes=ALL MaxTime=INFINITE GraceTime=60
PartitionName=cancelling Nodes=ALL MaxTime=INFINITE PreemptMode=CANCEL
CONF
    if [[ ${TESTBED_NO_GRES:-} ]]; then
        sed -i '/^GresTypes=/d; s/ Gres=gpu:8//' "$etc/slurm/slurm.conf"
        rm "$etc/slurm/gres.conf"
    fi
}

configure_programs() {
    # dockerd accepts GPU requests if it finds this hook on its PATH.
    printf '#!/bin/sh\n' | install /dev/stdin "$DIR/nvidia/nvidia-container-runtime-hook"
    gcc -shared -fPIC -Wl,-soname,libnvidia-ml.so.1 -o "$DIR/nvidia/libnvidia-ml.so.1" "$HERE/nvml.c"
    # These are laid over each node's /usr/bin, the one folder on the PATH of ssh, Slurm and cron alike.
    install "$HERE/nvidia-smi" "$DIR/bin/"
    install /dev/stdin "$DIR/bin/apptainer" <<SH
#!/bin/sh
PATH=\$PATH:$DIR/apptainer/bin exec $DIR/apptainer/bin/apptainer "\$@"
SH
    cat >"$DIR/etc/docker/registry.yml" <<YAML
version: 0.1
http: {addr: "127.0.0.1:5000"}
storage: {filesystem: {rootdirectory: /var/spool/registry}}
YAML
}

configure() {
    local n=$1 etc=$DIR/etc h hosts
    mapfile -t hosts < <(echo login; seq -f node%g "$n")
    mkdir -p "$etc"/{slurm,munge,ssh,docker} "$DIR"/{home/.ssh,gpu,nvidia,bin}
    { echo 127.0.0.1 localhost; for h in "${hosts[@]}"; do echo "$(address "$h") $h"; done; } >"$etc/hosts"
    echo nameserver 127.0.0.1 >"$etc/resolv.conf"
    : >"$etc/crontab"
    echo '{}' >"$etc/docker/daemon.json"
    configure_ssh "${hosts[@]}"
    configure_users
    configure_slurm "$n"
    configure_programs
    echo "$n" >"$DIR/count"
}
