"""A Ceph RADOS Gateway on loopback, with one monitor and one OSD that keeps its data in memory."""

import os
import subprocess
import uuid
from pathlib import Path

from . import E2E, debian
from .process import free_port, reap, run, spawn
from .stores import Store
from .toolchain import ensure

# bookworm has Ceph 16.2, and trixie has 18.2.
RELEASE = os.environ.get("SLUICE_CEPH_RELEASE", "bookworm")
# Above the ports that `free_port` gives, and below the kernel's ephemeral range. An OSD takes the first that are free.
OSD_PORTS = (30_000, 32_000)


def programs() -> Path:
    """Fetches them on first use."""

    def install(folder: Path, pins: Path) -> None:
        debian.unpack(folder, RELEASE, [line for line in pins.read_text().splitlines() if not line.startswith("#")])

    return ensure(E2E / "ceph.txt", install, salt=RELEASE)


class Ceph(Store):
    """`start`, `stop` and `kill` act on the gateway alone; `close` ends the monitor and the OSD too."""

    flavor = "Ceph"

    def __init__(self) -> None:
        super().__init__()
        self._programs = programs()
        self._id, self._monitor = str(uuid.uuid4()), f"[v2:127.0.0.1:{free_port()}]"
        self._daemons: list[subprocess.Popen[bytes]] = []
        self.command = [*self._command("radosgw"), "-f"]
        self.env = {"CEPH_CONF": str(self.folder / "ceph.conf")}
        lines = [f"{name} = {value}" for name, value in self._settings().items()]
        (self.folder / "ceph.conf").write_text("\n".join(["[global]", *lines, ""]))

    def _command(self, program: str) -> list[str | Path]:
        return debian.command(self._programs, program, "ceph")

    def _settings(self) -> dict[str, object]:
        libraries = self._programs / "usr/lib" / debian.TRIPLET
        cluster = {"fsid": self._id, "mon_host": self._monitor, "public_addr": "127.0.0.1", "cluster_addr": "127.0.0.1"}
        network = {"ms_bind_msgr1": "false", "ms_bind_port_min": OSD_PORTS[0], "ms_bind_port_max": OSD_PORTS[1]}
        no_keys = {f"auth_{who}_required": "none" for who in ("cluster", "service", "client")}
        data = {f"{daemon}_data": self.folder / daemon for daemon in ("mon", "osd", "rgw")}
        return {
            **cluster,
            **network,
            **no_keys,
            **data,
            **dict.fromkeys(["run_dir", "crash_dir"], self.folder),
            **dict.fromkeys(["log_file", "mon_cluster_log_file"], self.folder / "$name.log"),
            "admin_socket": "",
            "keyring": os.devnull,
            "ms_mon_client_mode": "crc",
            "plugin_dir": libraries / "ceph",
            "erasure_code_dir": libraries / "ceph/erasure-code",
            "osd_class_dir": libraries / "rados-classes",
            "mon_data_avail_crit": 0,
            # The gateway makes its pools one after the other, and each waits for a proposal.
            "paxos_propose_interval": 0.02,
            "paxos_min_wait": 0.01,
            "osd_objectstore": "memstore",
            "memstore_device_bytes": 2 << 30,
            "osd_crush_chooseleaf_type": 0,
            "osd_pool_default_size": 1,
            "osd_pool_default_pg_num": 1,
            "osd_pool_default_pg_autoscale_mode": "off",
            "rgw_frontends": f"beast endpoint=127.0.0.1:{self.port} tcp_nodelay=1",
            "rgw_thread_pool_size": 32,
        }

    def _run(self, program: str, *args: str | Path) -> str:
        return run(*self._command(program), *args, env=self.env, cwd=self.folder).stdout

    def _spawn(self, program: str, *args: str) -> None:
        with self.log_path.open("ab") as log:
            self._daemons.append(spawn([*self._command(program), "-f", *args], self.env, stdout=log, stderr=log))

    def launch(self) -> None:
        if not self._daemons:
            for daemon in ("mon", "osd", "rgw"):
                (self.folder / daemon).mkdir()
            self._run("monmaptool", "--create", "--fsid", self._id, "--addv", "a", self._monitor, "monmap")
            self._run("ceph-mon", "--id=a", "--mkfs", "--monmap=monmap")
            self._spawn("ceph-mon", "--id=a", f"--public-addrv={self._monitor}")
            self._run("ceph-osd", "--id=0", "--mkfs")
            self._spawn("ceph-osd", "--id=0")
            keys = [
                f"--access-key={self.root.access_key}",
                f"--secret={self.root.secret_key}",
                "--caps=users=*;buckets=*",
            ]
            self._run("radosgw-admin", "user", "create", "--uid=root", "--display-name=root", "--max-buckets=0", *keys)
        super().launch()

    def close(self) -> None:
        self.kill()
        while self._daemons:
            reap(self._daemons.pop())
