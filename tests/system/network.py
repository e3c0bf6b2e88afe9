"""Test hosts: each has its own network, processes, name and home, and none has a route out.

The laptop's namespace holds the bridge that joins them. Only the installed software is shared.
"""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

ADDRESSES = {"laptop": "10.99.0.1", "head": "10.99.0.2", "worker": "10.99.0.3"}
HOME = "/run/home"
ENVIRONMENT = {
    "HOME": HOME,
    "PATH": f"{Path(sys.executable).parent}:/usr/bin:/usr/sbin:/bin:/sbin",
    "TMPDIR": "/run/tmp",
    "RAY_TMPDIR": "/run/tmp",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
}


class Host:
    def __init__(self, name, folder):
        self.name = name
        boot = (
            f"hostname {name}; ip link set lo up; mount -t tmpfs tmpfs /run; "
            f"mkdir -p {HOME} /run/tmp /run/sshd; "
            f"mount --bind {folder}/passwd /etc/passwd; mount --bind {folder}/hosts /etc/hosts; "
            f"echo 'export PATH={ENVIRONMENT['PATH']}' > {HOME}/.bashrc; "
            f"/usr/sbin/sshd -f {folder}/sshd_config; echo up; read -r _"
        )
        namespaces = ["--net", "--mount", "--uts", "--pid", "--mount-proc"]
        self._root = subprocess.Popen(
            ["unshare", *namespaces, "--fork", "--kill-child", "bash", "-ec", boot],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=ENVIRONMENT,
        )
        assert self._root.stdout.readline() == b"up\n"
        self.pid = int(Path(f"/proc/{self._root.pid}/task/{self._root.pid}/children").read_text())

    def command(self, script):
        return [
            "nsenter",
            f"--target={self.pid}",
            "--net",
            "--mount",
            "--uts",
            "--pid",
            "bash",
            "-ec",
            f"cd; {script}",
        ]

    def run(self, script, timeout_s=200, check=True):
        result = subprocess.run(
            self.command(script),
            env=ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout_s,
        )
        assert not (check and result.returncode), (
            f"{script}\n{result.stdout[-3000:]}\n{result.stderr[-3000:]}"
        )
        return result.stdout

    def path(self, name):
        """Where the test's own process finds a file in this host's home."""
        return Path(f"/proc/{self.pid}/root{HOME}", name)

    @contextmanager
    def capture(self):
        """Yields a buffer, which afterwards holds every packet that this host's link carried."""
        script = f"exec python {Path(__file__).with_name('capture.py')} packets"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(self.command(script), env=ENVIRONMENT, **pipes) as capturing:
            assert capturing.stdout.readline() == b"ready\n"
            yield (packets := bytearray())
        packets += self.path("packets").read_bytes()

    def close(self):
        self._root.communicate(timeout=60)


class Network:
    def __init__(self, folder):
        self.key = folder / "key"
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.key], check=True, timeout=60
        )
        (folder / "passwd").write_text(
            f"root:*:0:0::{HOME}:/bin/bash\nsshd:*:100:65534::/run/sshd:/bin/false\n"
        )
        names = {"localhost": "127.0.0.1"} | ADDRESSES
        (folder / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in names.items()))
        variables = " ".join(f"{name}={value}" for name, value in ENVIRONMENT.items())
        (folder / "sshd_config").write_text(
            f"HostKey {self.key}\nAuthorizedKeysFile {self.key}.pub\n"
            f"StrictModes no\nUsePAM no\nSetEnv {variables}\n"
        )
        self.laptop, self.head, self.worker = self._hosts = [
            Host(name, folder) for name in ADDRESSES
        ]
        self._ip(self.laptop, "link add eth0 type bridge")
        for host in self._hosts:
            if host is not self.laptop:
                self._ip(
                    self.laptop,
                    f"link add {host.name} master eth0 type veth peer name eth0 netns {host.pid}",
                )
                self.connect(host, True)
            self._ip(host, f"address add {ADDRESSES[host.name]}/24 dev eth0")
            self._ip(host, "link set eth0 up")

    @staticmethod
    def _ip(host, arguments):
        command = ["nsenter", f"--target={host.pid}", "--net", "ip", *arguments.split()]
        subprocess.run(command, check=True, timeout=30, env=ENVIRONMENT)

    def connect(self, host, connected):
        """A host that is off the bridge keeps its link, so its packets vanish as in a partition."""
        self._ip(
            self.laptop, f"link set {host.name} up {'master eth0' if connected else 'nomaster'}"
        )

    def close(self):
        for host in self._hosts:
            host.close()
