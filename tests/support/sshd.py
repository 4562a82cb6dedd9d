"""Real sshd servers. Each runs as a user with no privileges, in namespaces of its own."""

import itertools
import shlex

import psutil

from testbed.harness import ENVIRONMENT, call, is_gone, run, wait_for
from tests.support.servers import required

_FIRST_USER, _PORT = 61000, 2222
# The tests' Python and folders may lie where only root can look.
_MAY_READ = "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"


class Lab:
    """A laptop, and the hosts that its ssh config names."""

    def __init__(self, cluster, laptop):
        self._cluster, self.folder, self._networks = cluster, cluster.folder, itertools.count(1)
        self.machines, self.users, self.homes = {"laptop": laptop}, {}, {}
        self.config, self.known_hosts = self.folder / "ssh_config", self.folder / "known_hosts"
        self._key = self._new_key(self.folder / "key")
        self.config.write_text(
            f"IdentityFile {self.folder}/key\nUserKnownHostsFile {self.known_hosts}\nPort {_PORT}\n"
        )
        cluster.callback(self._kill_all, "laptop")

    def _new_key(self, path):
        call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path)
        return path.with_suffix(".pub").read_text()

    def connect(self, near, far):
        """Lays a cable between two machines, and returns the address of the far one."""
        network = next(self._networks)
        one, other = self.machines[near], self.machines[far]
        ends = f"to-{far}", "type", "veth", "peer", "name", f"to-{near}", "netns", other[-1]
        call(*one, "ip", "link", "add", *ends)
        for machine, card, number in ((one, f"to-{far}", 1), (other, f"to-{near}", 2)):
            call(*machine, "ip", "address", "add", f"10.77.{network}.{number}/24", "dev", card)
            call(*machine, "ip", "link", "set", card, "up")
        return f"10.77.{network}.2"

    def add_host(self, name, via="laptop", is_known=True, variables=()):
        """With another `via`, that is its jump host, and it has no route to the laptop."""
        sshd, user = required("sshd"), _FIRST_USER + len(self.users)
        self.machines[name], self.users[name] = self._cluster.machine(), user
        self._cluster.callback(self._kill_all, name)
        (home := self.folder / name).mkdir()
        self.homes[name], address = home, self.connect(via, name)
        host_key = self._new_key(home / "host_key")
        (home / "authorized_keys").write_text(self._key)
        (home / "passwd").write_text(
            f"root:x:0:0::/root:/bin/sh\n{name}:x:{user}:{user}::{home}:/bin/bash\n"
        )
        (home / ".bashrc").write_text("echo Welcome!\n")
        shown = ENVIRONMENT | {"HF_HUB_OFFLINE": "1"} | dict(variables)
        (home / "sshd_config").write_text(
            f"Port {_PORT}\nHostKey {home}/host_key\nAuthorizedKeysFile {home}/authorized_keys\n"
            "StrictModes no\nPidFile none\nUseDNS no\n"
            f"SetEnv {' '.join(f'{key}={value}' for key, value in shown.items())}\n"
        )
        call("chown", "-R", f"{user}:{user}", home)
        drop = "setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", *_MAY_READ
        serve = shlex.join([*drop, sshd, "-D", "-e", "-f", f"{home}/sshd_config"])
        script = f"mount --bind {home}/passwd /etc/passwd && exec {serve}"
        server = self._cluster.spawn(f"sshd-{name}", [*self.machines[name], "sh", "-c", script])
        wait_for(lambda: "listening" in server.log.read_text())
        with self.config.open("a") as config, self.known_hosts.open("a") as known:
            config.write(f"Host {name}\n  HostName {address}\n  User {name}\n")
            config.write("" if via == "laptop" else f"  ProxyJump {via}\n")
            known.write(f"[{address}]:{_PORT} {host_key}" if is_known else "")

    def processes(self, name, word=""):
        """Those in the machine's namespace whose command has that word, without sshd's own."""
        numbers = run("ip", "netns", "pids", self.machines[name][-1]).stdout.split()
        found = []
        for number in numbers:
            try:
                command = " ".join((process := psutil.Process(int(number))).cmdline())
            except psutil.Error:
                continue
            if word in command and "[listener]" not in command and not is_gone(process):
                found.append(process)
        return found

    def _kill_all(self, name):
        for process in self.processes(name):
            run("kill", "-KILL", process.pid)
