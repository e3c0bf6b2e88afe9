"""deploy/slurm.sbatch on a real Slurm, between test hosts: `make check-slurm`.

It is too slow for every change, so its name keeps it out of the suite.
"""

import json
import re
import shlex
from contextlib import closing, suppress

import psutil
import pytest

from benchmarks.runs import eventually
from tests.system.network import Network
from tests.system.support import (
    ROOT,
    SLOW_COUNTER,
    assert_counters_are_whole,
    require,
    saved_rows,
)

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(900)]

# Only the save at a run's end can then account for what is in the replay buffer's files.
TRAIN = f"{SLOW_COUNTER} --device cpu --actors 1 --set checkpoint.replay_every_s=3600"
ON_NODES = "RUNNING", "SIGNALING", "COMPLETING"
CONFIG = """
ClusterName=test
SlurmctldHost=laptop
SlurmUser=root
StateSaveLocation=/run/tmp
SlurmdSpoolDir=/run/slurmd
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
MailProg=/bin/true
# A requeued job waits this long.
AuthInfo=cred_expire=10
SchedulerParameters=sched_interval=2,batch_sched_delay=0
# It signals all of a job's processes, which is the harder case, and needs no cgroups.
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=head,worker CPUs=4 Gres=gpu:2
PartitionName=low Nodes=ALL Default=YES
# Longer than any wait here, so a job has to requeue itself.
PartitionName=graceful Nodes=ALL GraceTime=600
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


class Slurm:
    def __init__(self, network, folder):
        self.network, self.folder = network, folder
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
        # Any device will do for a GPU that is only counted.
        (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
        self.run("mungekey --create --keyfile=munge.key")
        for host in self.network.laptop, *self.nodes:
            daemon = "slurmctld" if host is network.laptop else "slurmd"
            files = "--log-file=/run/munge/log --seed-file=/run/munge/seed"
            munged = f"munged --force --key-file={folder}/munge.key {files}"
            self.run(f"mkdir /run/munge /run/slurmd; {munged}; {daemon}", host)
        eventually(lambda: self.run("sinfo -h -p low -o '%D %T'") == "2 idle")

    @property
    def nodes(self):
        return self.network.head, self.network.worker

    def run(self, script, host=None):
        prefix = f"cd {self.folder}; export SLURM_CONF=$PWD/slurm.conf PYTHONPATH={ROOT}"
        return (host or self.network.laptop).run(f"{prefix}; {script}").strip()

    def submit(self, options, *arguments, run_dir=None):
        words = [*TRAIN.split(), *arguments, *(["--run-dir", run_dir] if run_dir else [])]
        file = ROOT / "deploy/slurm.sbatch"
        number = self.run(f"sbatch --parsable {options} {file} {shlex.join(words)}")
        return Job(self, number, self.folder / (run_dir or f"runs/slurm-{number}"))

    def leftovers(self):
        find = "pgrep -a 'ray|gcs_server|python|repertory|srun' || :; ls -d /run/tmp/ray* || :"
        return "".join(host.run(find) for host in self.nodes)


class Job:
    def __init__(self, slurm, number, run_dir):
        self.slurm, self.number, self.dir = slurm, number, run_dir

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S*)", self.slurm.run(f"scontrol show job {self.number}"))[1]

    @property
    def log(self):
        return (self.slurm.folder / f"slurm-{self.number}.out").read_text()

    @property
    def summary(self):
        file = self.dir / "summary.json"
        return json.loads(file.read_text()) if file.exists() else {"status": None}

    def until_training(self, beyond=300):
        def check():
            assert self["JobState"] in ("PENDING", *ON_NODES), self.log
            now = self.summary
            return now["status"] == "running" and now["replay_size"] > beyond and now

        return eventually(check, 240)

    def until(self, state, restarts):
        eventually(lambda: self["JobState"] not in ON_NODES, 180)
        assert (self["JobState"], int(self["Restarts"])) == (state, restarts), self.log

    def saved(self):
        """The summary of a run that a signal has ended, with every env step in its files."""
        summary = self.summary
        assert (summary["status"], summary["reason"]) == ("stopped", "received SIGUSR1"), self.log
        steps = sum(assert_counters_are_whole(saved_rows(self.dir)).values())
        assert steps == summary["replay_size"] > 0.9 * summary["env_steps"], self.log
        assert not any(summary["restarts"].values()), self.log
        return summary

    def carries_on_from(self, saved):
        first = self.until_training(beyond=0)
        assert first["env_steps"] >= saved["env_steps"]
        assert first["replay_size"] >= saved["replay_size"]
        self.until_training(beyond=saved["replay_size"] + 100)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    require("slurmctld", "slurmd", "sbatch", "munged", "sshd", "nsenter", "ip", root=True)
    folder = tmp_path_factory.mktemp("slurm")
    with closing(Network(folder)) as network:
        yield Slurm(network, folder)


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.run("scancel --user=root")
    eventually(lambda: not cluster.run("squeue --noheader"), 90)
    with suppress(TimeoutError):
        eventually(lambda: not cluster.leftovers(), 20)
    assert not cluster.leftovers()


def processes(name):
    return [each for each in psutil.process_iter() if each.name() == name]


@pytest.mark.parametrize(("nodes", "partition"), [(1, "low"), (2, "low"), (2, "graceful")])
def test_a_preempted_job_resumes_and_a_cancelled_one_does_not(slurm, nodes, partition):
    job = slurm.submit(f"--nodes={nodes} --partition={partition}", f"--shards={nodes}")
    workers = job.until_training()["workers"]
    assert len({worker["host"] for worker in workers if worker["role"] == "shard"}) == nodes
    urgent = slurm.run("sbatch --parsable -p high --nodes=2 --exclusive --wrap 'sleep 600'")
    job.until("PENDING", restarts=1)
    saved = job.saved()
    slurm.run(f"scancel {urgent}")
    job.carries_on_from(saved)
    slurm.run(f"scancel {job.number}")
    job.until("CANCELLED", restarts=1)
    assert job.saved()["env_steps"] > saved["env_steps"]


def test_a_requeued_run_keeps_its_folder_and_counts_its_time_limit_across_resumes(slurm):
    name = """it's a "run" $HOME *"""
    job = slurm.submit("", "--time-limit=30", run_dir=name)
    eventually(lambda: job.until_training()["wall_s"] > 15)
    slurm.run(f"scontrol requeue {job.number}")
    job.until("PENDING", restarts=1)
    job.carries_on_from(job.saved())
    job.until("COMPLETED", restarts=1)
    assert job.summary["status"] == "finished"
    assert 30 <= job.summary["wall_s"] < 42


@pytest.mark.parametrize(
    ("nodes", "warning"), [(2, ""), (1, "--signal=B:CONT@1")], ids=["warned", "unwarned"]
)
def test_a_job_is_requeued_at_its_time_limit(slurm, nodes, warning):
    job = slurm.submit(f"--nodes={nodes} --time=30 {warning}", f"--shards={nodes}")
    job.until_training()
    slurm.run(f"scontrol update job {job.number} TimeLimit={1 if warning else 3}")
    job.until("PENDING", restarts=1)
    assert ("DUE TO TIME LIMIT" in job.log) == bool(warning)
    saved = job.saved()
    slurm.run(f"scontrol update job {job.number} TimeLimit=30")
    job.carries_on_from(saved)
    slurm.run(f"scancel {job.number}")
    job.until("CANCELLED", restarts=1)


def test_a_task_of_an_array_is_requeued_alone(slurm):
    array = slurm.submit("--array=0-1 --output=slurm-%A_%a.out").number
    names = f"{array}_0", f"{array}_1"
    first, last = (Job(slurm, name, slurm.folder / f"runs/slurm-{name}") for name in names)
    first.until_training()
    last.until_training()
    slurm.run(f"scancel --batch --signal=USR1 {last.number}")
    last.until("PENDING", restarts=1)
    assert (first["JobState"], first["Restarts"]) == ("RUNNING", "0")


def test_two_jobs_share_nodes_each_with_its_own_resources_and_secrets(slurm):
    first = slurm.submit("--nodes=2 --gpus=2", "--shards=2")
    second = slurm.submit("--nodes=2 --cpus-per-task=3", "--shards=2")
    first.until_training()
    second.until_training()
    given, tokens = [], set()
    for raylet in processes("raylet"):
        words = re.search(r"--static_resource_list=(\S+)", " ".join(raylet.cmdline()))[1].split(",")
        amounts, variables = dict(zip(words[::2], words[1::2], strict=True)), raylet.environ()
        given.append((variables["SLURM_JOB_ID"], amounts["CPU"], amounts.get("GPU")))
        assert (variables["RAY_USE_TLS"], variables["RAY_AUTH_MODE"]) == ("1", "token")
        tokens.add(variables["RAY_AUTH_TOKEN"])
    assert sorted(given) == sorted([(first.number, "1", "1"), (second.number, "3", None)] * 2)
    assert len(tokens) == 2
    lines = " ".join(str(each.info) for each in psutil.process_iter(["cmdline"]))
    assert not [token for token in tokens if token in lines]
    assert not [host.name for host in slurm.nodes if host.path(".ray/tls").exists()]

    slurm.run(f"repertory stop {first.dir}", slurm.network.head)
    first.until("COMPLETED", restarts=0)
    later = second.until_training(beyond=second.summary["replay_size"] + 100)
    assert not any(later["restarts"].values())


def test_a_job_that_its_user_ends_with_a_signal_is_not_requeued(slurm):
    job = slurm.submit("--nodes=2", "--shards=2")
    job.until_training()
    slurm.run(f"scancel --signal=TERM {job.number}")
    job.until("FAILED", restarts=0)
    job.saved()


def test_a_node_whose_ray_cannot_start_fails_the_job_at_once(slurm):
    worker = slurm.network.worker
    worker.run("mount -t tmpfs -o ro tmpfs /run/tmp")
    try:
        job = slurm.submit("--nodes=2")
        eventually(lambda: job["JobState"] != "PENDING")
        job.until("FAILED", restarts=0)
    finally:
        worker.run("umount /run/tmp")
    assert "error: Ray started on only" in job.log
    assert "Read-only file system" in job.log


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_run_that_fails_is_not_requeued(slurm, nodes):
    job = slurm.submit(f"--nodes={nodes}", "--set=algo.no_such_setting=1")
    eventually(lambda: job["JobState"] != "PENDING")
    job.until("FAILED", restarts=0)
    assert job["ExitCode"] == "2:0"
    assert "no_such_setting" in job.log
