"""Every key of runs.toml, with its kind, default and meaning. The JSON Schema and the docs are made from this."""

from functools import cache
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Struct

from containerrun import limits
from containerrun.config import kinds as k

BUILD = ".build"
"""The build's name among the stages. No other starts with a dot."""


class RuntimeKind(NamedTuple):
    """What planning must know of a runtime without loading it."""

    implementation: str
    """MODULE:CLASS, below containerrun.nodes.runtimes."""
    is_container: bool = True
    uses_image_files: bool = False
    """Whether `image` is a file, or a name with :// that is pulled to one."""
    builds_dockerfiles: bool = False
    has_engine: bool = False
    """Whether a daemon starts its containers: outside the job's cgroup, and with a file system of their own."""
    is_made_by_cluster: bool = False
    """Whether the cluster makes its containers, from images in a registry. Users do not name such a runtime."""


RUNTIMES = {
    "docker": RuntimeKind("docker.runtime:DockerRuntime", builds_dockerfiles=True, has_engine=True),
    "host": RuntimeKind("host:HostRuntime", is_container=False),
    "apptainer": RuntimeKind("apptainer:ApptainerRuntime", uses_image_files=True),
    "enroot": RuntimeKind("enroot:EnrootRuntime", uses_image_files=True),
    "pod": RuntimeKind("pod:PodRuntime", is_made_by_cluster=True),
}


class Key(NamedTuple):
    kind: k.Kind | type[Struct]
    meaning: str


class Data(Struct, frozen=True, kw_only=True):
    train: Annotated[str, Key(k.TEXT, "A glob of the training shards: llm.c's, `.npy` or Megatron's.")] = ""
    val: Annotated[str, Key(k.TEXT, "A glob of the validation shards.")] = ""
    total_batch_size: Annotated[int | None, Key(k.whole(1), "The tokens in one step, over all ranks.")] = None
    epochs: Annotated[int, Key(k.whole(1), "How often to pass over the training tokens.")] = 1
    format: Annotated[str, Key(k.choice("auto", "uint16", "uint32"), "The token type of headerless shards.")] = "auto"
    pin: Annotated[bool, Key(k.FLAG, "Keep shards that arrive later out of this run.")] = True
    settle: Annotated[float, Key(k.LIMIT, "Leave out shards modified more recently than this.")] = 0.0
    only_new: Annotated[bool, Key(k.FLAG, "Train only on shards that the promoted model has not seen.")] = False
    after: Annotated[str, Key(k.TEXT, "Read the data when this stage has made it.")] = ""


class Build(Struct, frozen=True, kw_only=True):
    command: Annotated[list[str], Key(k.WORDS, "The words that build, run in the workspace and the image.")] = []
    shell: Annotated[str, Key(k.SCRIPT, "A script that builds, instead of `command`.")] = ""
    outputs: Annotated[list[str], Key(k.TEXTS, "What the build makes; each is copied to `${build_dir}`.")] = []
    inputs: Annotated[list[str], Key(k.TEXTS, "Globs of what it reads. Without them it is never cached.")] = []


class Docker(Struct, frozen=True, kw_only=True):
    context: Annotated[str, Key(k.LINE, "The Docker context to use, instead of the current one.")] = ""
    options: Annotated[dict[str, Any], Key(k.TABLE, "Arguments for docker-py's create, such as `shm_size`.")] = {}
    build_context: Annotated[str, Key(k.TEXT, "The folder that `COPY` reads. Default: the Dockerfile's.")] = ""
    build_args: Annotated[dict[str, Any], Key(k.TABLE, "Values for the Dockerfile's `ARG`s.")] = {}
    use_entrypoint: Annotated[bool, Key(k.FLAG, "Use the image's `ENTRYPOINT`. Unless set, it is tried first.")] = True


class Apptainer(Struct, frozen=True, kw_only=True):
    options: Annotated[list[str], Key(k.WORDS, "Extra words for `apptainer exec`.")] = []


class Cluster(Struct, frozen=True, kw_only=True):
    """A table that hands the run to a cluster, which chooses its nodes. Its key names a folder in backends/."""

    tells_mpi_the_nodes = False
    makes_containers = False
    """If so, every stage has the `pod` runtime, and a list of cards means only that many."""

    @property
    def path(self) -> str:
        """Where every such container has the cluster's shared files."""
        return ""


class Slurm(Cluster, frozen=True, kw_only=True):
    tells_mpi_the_nodes = True

    partition: Annotated[str, Key(k.LINE, "sbatch's `--partition`.")] = ""
    account: Annotated[str, Key(k.LINE, "sbatch's `--account`.")] = ""
    qos: Annotated[str, Key(k.LINE, "sbatch's `--qos`.")] = ""
    time: Annotated[str, Key(k.SLURM_TIME, 'The limit: "3-00:00:00", "36h", or a number of minutes.')] = ""
    cpus_per_node: Annotated[
        int | None, Key(k.whole(1), "The CPUs that a node's ranks share. Raise it for data loaders.")
    ] = None
    memory: Annotated[str, Key(k.LINE, "sbatch's `--mem`: memory on each node.")] = ""
    constraint: Annotated[str, Key(k.LINE, "sbatch's `--constraint`.")] = ""
    requeue: Annotated[bool | None, Key(k.FLAG, "Allow requeueing, and requeue before the time limit.")] = None
    signal: Annotated[str, Key(k.SLURM_SIGNAL, 'Signal the ranks before the time limit, as in "USR2@5m".')] = ""
    options: Annotated[list[str], Key(k.LINES, "Any other sbatch flags. They win over ours.")] = []


class Kubernetes(Cluster, frozen=True, kw_only=True):
    makes_containers = True

    context: Annotated[str, Key(k.LINE, "kubectl's `--context`. Default: the current one.")] = ""
    namespace: Annotated[str, Key(k.LINE, "kubectl's `--namespace`. Default: the context's.")] = ""
    volume: Annotated[str, Key(k.LINE, "A ReadWriteMany claim, for the runs and the data.")] = ""
    mount: Annotated[str, Key(k.LINE, "Where the pods mount it. Default: `/VOLUME`.")] = ""
    queue: Annotated[str, Key(k.LINE, "The Kueue queue to wait in.")] = ""
    driver_image: Annotated[str, Key(k.LINE, "An image with your Python. Default: `python:3.X-slim`.")] = ""
    cpus_per_node: Annotated[int | None, Key(k.whole(1), "CPUs to request for each pod.")] = None
    memory: Annotated[str, Key(k.LINE, 'The memory of each pod, such as "64Gi".')] = ""
    node_selector: Annotated[dict[str, Any], Key(k.TABLE, "Labels that the nodes must have.")] = {}
    tolerations: Annotated[list[dict[str, Any]], Key(k.TABLES, "The pods' tolerations.")] = []
    pod: Annotated[dict[str, Any], Key(k.TABLE, "Merged into the pod's spec. Yours is the container `main`.")] = {}

    @property
    def path(self) -> str:
        return (self.mount or f"/{self.volume}").rstrip("/")


class Sweep(Struct, frozen=True, kw_only=True):
    grid: Annotated[
        dict[str, Any], Key(k.TABLE, "A list of values for each key or param. Each combination is a trial.")
    ] = {}
    trials: Annotated[list[dict[str, Any]], Key(k.TABLES, "The overrides of each trial.")] = []
    search: Annotated[str, Key(k.choice("random", "tpe"), "How `space` is searched, in place of a grid.")] = ""
    space: Annotated[
        dict[str, Any], Key(k.TABLE, 'For each key, "log(A, B)", "uniform(A, B)", "int(A, B[, STEP])" or a list.')
    ] = {}
    count: Annotated[int, Key(k.whole(1), "How many trials a search has.")] = 20
    seed: Annotated[int | None, Key(k.whole(0), "The same seed repeats a search's trials.")] = None


_RUNTIME = k.choice(*(name for name, kind in RUNTIMES.items() if not kind.is_made_by_cluster))
_LAUNCHER = k.choice("per-rank", "llmc", "torchrun", "accelerate", "own", "per-node", "once")
_TRAINER = k.choice("llmc", "hf", "lightning", "nanogpt", "nanochat", "generic")
_GPU_IDS = k.choice("uuid", "index")
_RANKS = k.whole(1, limits.RANKS_PER_NODE)
_Stall = float | Literal["auto"] | None


class Work(Struct, frozen=True, kw_only=True):
    """The keys that a run has, and that each of its stages may set for itself."""

    runtime: Annotated[str, Key(_RUNTIME, "What the commands run in.")] = "docker"
    image: Annotated[
        str,
        Key(k.LINE, "The image, which is pulled if missing. Apptainer and enroot take a file or a `docker://` name."),
    ] = ""
    dockerfile: Annotated[str, Key(k.TEXT, "Build the image from this file, whenever it has changed.")] = ""
    gpus: Annotated[list[int | str] | int | str, Key(k.GPUS, "The cards on each node. 0 means none.")] = 0
    gpu_id_format: Annotated[str, Key(_GPU_IDS, "How CUDA_VISIBLE_DEVICES names cards. Default: index.")] = ""
    ranks_per_node: Annotated[int, Key(_RANKS, "The ranks on each node. Default: one for each GPU, or 1.")] = 0
    command: Annotated[list[str], Key(k.WORDS, "What to run, as a string or an array. No shell reads it.")] = []
    shell: Annotated[str, Key(k.SCRIPT, "A script for `bash -eo pipefail`, instead of `command`.")] = ""
    launcher: Annotated[str, Key(_LAUNCHER, "How the command is started.")] = "per-rank"
    trainer: Annotated[str, Key(_TRAINER, "Which program trains. `generic` turns detection off.")] = ""
    skip_checks: Annotated[list[str], Key(k.NAMES, "The trainer's pre-flight checks to let through, by name.")] = []
    launcher_args: Annotated[list[str], Key(k.WORDS, "Words for torchrun or accelerate. They win over ours.")] = []
    env: Annotated[dict[str, str], Key(k.ENVIRONMENT, "Environment variables, which are recorded unless secret.")] = {}
    prelude: Annotated[str, Key(k.SCRIPT, "What to run before each command, such as `module load`.")] = ""
    grace: Annotated[float, Key(k.DURATION, "The time between SIGTERM and SIGKILL. A save is waited for.")] = 10.0
    timeout: Annotated[float, Key(k.LIMIT, "Fail when an attempt, or this stage, takes longer.")] = 0.0
    stall_timeout: Annotated[
        _Stall, Key(k.STALL, "End the attempt when nothing moves for this long. Default: 30m, or 15m for llm.c.")
    ] = None
    stacks: Annotated[bool | None, Key(k.FLAG, "Turn it off if your program uses SIGURG, which asks for stacks.")] = (
        None
    )
    progress_regex: Annotated[
        str,
        Key(k.REGEX, "Read log lines by its groups `step`, `total`, `loss` and `val_loss`. Other groups are metrics."),
    ] = ""
    fail_on_nan: Annotated[bool, Key(k.FLAG, "Fail when training diverges.")] = True
    retries: Annotated[int, Key(k.whole(0), "How often to try again after a failure.")] = 0
    save_every: Annotated[float | None, Key(k.LIMIT, "Ask the ranks for a checkpoint this often.")] = None
    retry_delay: Annotated[
        float | None, Key(k.DURATION, "The pause before a retry. Default: none at first, then 10s.")
    ] = None
    checkpoint_glob: Annotated[str, Key(k.TEMPLATE, "Where checkpoints appear. A `trainer` does not need it.")] = ""
    checkpoint_requires: Annotated[list[str], Key(k.TEXTS, "Globs that a folder must hold to be a checkpoint.")] = []
    resumes_itself: Annotated[bool, Key(k.FLAG, "The script finds its own checkpoint.")] = False
    resume_args: Annotated[list[str], Key(k.WORDS, "Words to add when there is a `${checkpoint}`.")] = []


class Stage(Work, frozen=True, kw_only=True):
    name: Annotated[str, Key(k.NAME, "The stage's name.")] = "train"
    background: Annotated[bool, Key(k.FLAG, "Run beside the later stages, without GPUs.")] = False
    wait_for: Annotated[list[str], Key(k.NAMES, "Background stages that must finish first.")] = []
    service: Annotated[bool, Key(k.FLAG, "Run beside the later stages, and be stopped after them.")] = False
    ready: Annotated[str, Key(k.SCRIPT, "A service's shell line that succeeds once they may start.")] = ""
    own_node: Annotated[bool, Key(k.FLAG, "Give a service the last node, which later stages leave out.")] = False
    on_checkpoint: Annotated[bool, Key(k.FLAG, "Run for each new `${checkpoint}` while training goes on.")] = False

    @property
    def is_beside(self) -> bool:
        """Whether it is a service or an evaluation. Those are background stages that may have cards."""
        return self.service or self.on_checkpoint

    @property
    def is_build(self) -> bool:
        return self.name == BUILD

    @property
    def public_name(self) -> str | None:
        """The name that a status shows, or None for the build, which is no stage of the user's."""
        return None if self.is_build else self.name

    @property
    def runtime_kind(self) -> RuntimeKind:
        return RUNTIMES[self.runtime]

    @property
    def image_name(self) -> str:
        return (self.image or self.dockerfile) if self.runtime_kind.is_container else ""

    @property
    def names_image_file(self) -> bool:
        return self.runtime_kind.uses_image_files and "://" not in self.image


class Run(Work, frozen=True, kw_only=True):
    extends: Annotated[str, Key(k.NAME, "Another run, whose keys this one inherits.")] = ""
    workspace: Annotated[str, Key(k.TEXT, "The project's folder. Default: this file's.")] = ""
    on: Annotated[str, Key(k.HOST, "Run this run's commands on that ssh host, as `--on` does.")] = ""
    remote_workspace: Annotated[str, Key(k.TEXT, "The project's folder on that host, which has its data.")] = ""
    workspace_mount: Annotated[str, Key(k.TEXT, "Where a container sees the workspace.")] = "/workspace"
    snapshot: Annotated[bool, Key(k.FLAG, "Run a copy of the source, frozen when `up` is typed.")] = True
    shared: Annotated[list[str], Key(k.TEXTS, "Workspace paths that runs read and write in place.")] = []
    run_root: Annotated[str, Key(k.TEXT, "Where the run directories go. Default: `log_NAME_runs`.")] = ""
    mounts: Annotated[list[str], Key(k.TEXTS, 'More host paths for the container: "src:dst[:ro]".')] = []
    gpu_pool: Annotated[list[int | str], Key(k.GPU_LIST, 'The GPUs that a count or "all" picks from.')] = []
    allow_busy_gpus: Annotated[bool, Key(k.FLAG, "Share GPUs that are in use, as `--allow-busy-gpus` does.")] = False
    runs_per_gpu: Annotated[int, Key(k.whole(1, 64), "How many of your runs with this key may share a card.")] = 1
    gpu_health: Annotated[bool, Key(k.FLAG, "Keep off bad cards, and end an attempt whose card fails.")] = True
    nodes: Annotated[int, Key(k.whole(1, limits.RANKS), "The number of machines. Default: one, or all `hosts`.")] = 0
    hosts: Annotated[list[str], Key(k.HOSTS, "Machines to reach over ssh. The first is node 0.")] = []
    spare_hosts: Annotated[list[str], Key(k.HOSTS, "Machines to replace one that is lost or has a bad card.")] = []
    master_addr: Annotated[str, Key(k.LINE, "Where the ranks meet. Default: node 0's address.")] = ""
    master_port: Annotated[int | None, Key(k.whole(1, 65535), "Their port. Default: a free one.")] = None
    node_timeout: Annotated[float, Key(k.DURATION, "How long a node may be unreachable before it is lost.")] = 300.0
    pass_env: Annotated[list[str], Key(k.VARIABLES, "Names of secrets to pass on from your environment.")] = []
    env_file: Annotated[str, Key(k.TEXT, "A file of NAME=value secrets.")] = ""
    params: Annotated[dict[str, Any], Key(k.PARAMS, "Your own values, for placeholders and `--set`.")] = {}
    requires: Annotated[list[str], Key(k.TEXTS, "Paths that must exist.")] = []
    min_free_disk: Annotated[int, Key(k.SIZE, "Refuse to start with less space under `run_root`.")] = 0
    schedule: Annotated[str, Key(k.CRON, "When `schedule install` has cron start the run.")] = ""
    if_changed: Annotated[list[str], Key(k.CHANGES, "What `--if-changed` and `--cron` count. Default: all.")] = []
    objective: Annotated[
        str, Key(k.OBJECTIVE, "What makes a run good, such as `max accuracy`. Default: `min val_loss`.")
    ] = ""
    promote_if: Annotated[str, Key(k.TEXT, "The condition on which a success is promoted.")] = ""
    keep: Annotated[int | None, Key(k.whole(0), "How many finished runs to keep. Default: all.")] = None
    on_success: Annotated[
        str | list[str], Key(k.HOOK, "A host command to run after a success. It gets the status JSON on stdin.")
    ] = ""
    on_failure: Annotated[str | list[str], Key(k.HOOK, "The same, for a failed, lost or refused run.")] = ""
    notify: Annotated[
        list[str], Key(k.VARIABLES, "Secrets that hold Apprise URLs, which are told of endings, retries and hangs.")
    ] = []
    hook_timeout: Annotated[float, Key(k.INTERVAL, "How long a hook may take.")] = 60.0
    metrics_interval: Annotated[float, Key(k.INTERVAL, "The time between GPU samples.")] = 30.0
    data: Annotated[Data | None, Key(Data, "The steps are worked out from these token shards.")] = None
    build: Annotated[Build | None, Key(Build, "This is compiled before the ranks start.")] = None
    docker: Annotated[Docker, Key(Docker, "These settings are for the docker runtime.")] = Docker()
    apptainer: Annotated[Apptainer, Key(Apptainer, "These settings are for the apptainer runtime.")] = Apptainer()
    slurm: Annotated[Slurm | None, Key(Slurm, "With this table, the run is a Slurm job.")] = None
    kubernetes: Annotated[Kubernetes | None, Key(Kubernetes, "With this table, the run is a Kubernetes Job.")] = None
    sweep: Annotated[Sweep | None, Key(Sweep, "These are the trials of `sweep`, which `up` ignores.")] = None
    stages: Annotated[list[Stage], Key(Stage, "A pipeline's stages run in order.")] = []

    @property
    def cluster(self) -> str:
        """The key of the run's cluster table, such as "slurm". Empty if it has none."""
        return next((name for name in CLUSTERS if getattr(self, name)), "")

    @property
    def cluster_files(self) -> str:
        """The folder that the cluster gives to every container at its own path, if there is one."""
        return str(getattr(self, self.cluster).path) if self.cluster else ""


@cache
def keys(table: type[Struct]) -> dict[str, Key]:
    return {
        name: annotation.__metadata__[0]
        for base in reversed(table.__mro__)
        if issubclass(base, Struct) and base is not Struct
        for name, annotation in base.__annotations__.items()
    }


CLUSTERS = {
    name: key.kind for name, key in keys(Run).items() if isinstance(key.kind, type) and issubclass(key.kind, Cluster)
}
