"""Runs the guest under software emulation, on a network that has no way out."""

import shutil
import socket
import subprocess
from pathlib import Path

from support.guest.debian import run
from support.guest.disk import DISK, INITRD, KERNEL

HOST = "10.200.0.1"
GUEST = "10.200.0.2"
PODS = "10.201.0.0/24"
SERVICES = "10.96.0.0/24"
REGISTRY_PORT = 5000
REGISTRY = f"{HOST}:{REGISTRY_PORT}"
NODE = "guest"
# The host gives only what the guest touches.
MEMORY = "16G"


def make_network():
    """Join this network namespace to the guest, and to its pods and Services."""
    names = [name for _, name in socket.if_nameindex()]
    routes = subprocess.check_output(["ip", "route"], text=True)
    assert "tap0" not in names and not routes, "run these tests with `make test-kubelet`"
    for command in (
        "link set lo up",
        "tuntap add tap0 mode tap",
        f"address add {HOST}/24 dev tap0",
        "link set tap0 up",
        f"route add {PODS} via {GUEST}",
        f"route add {SERVICES} via {GUEST}",
    ):
        run("ip", *command.split())


class Machine:
    """`folder` has the kubeconfig and the logs. The guest mounts its parent at the same path."""

    def __init__(self, folder):
        self._share = folder.parent
        self._folder = folder

    def __enter__(self):
        self._boot()
        return self

    def keep_booting(self):
        """Boot again after a lockup. QEMU 7 may cause one as the kernel patches its own code."""
        if self.process.poll() is not None:
            console = self.console.read_text()
            assert "soft lockup" in console, console[-3000:]
            self._boot()

    def _boot(self):
        shutil.copy(Path(__file__).with_name("boot.sh"), self._folder)
        variables = {"SHARE": self._share, "FOLDER": self._folder}
        variables |= {"HOST": HOST, "GUEST": GUEST, "PODS": PODS, "REGISTRY": REGISTRY}
        line = "root=/dev/vda init=/sbin/guest-init console=ttyS0 panic=-1 quiet net.ifnames=0"
        line += " softlockup_panic=1 mitigations=off"
        line += "".join(f" {k}={v}" for k, v in variables.items())
        command = ["qemu-system-x86_64", "-accel", "tcg,thread=multi", "-smp", "2"]
        # Programs use AVX where they find it, and emulating that is slower than doing without.
        command += ["-cpu", "Westmere"]
        command += ["-m", MEMORY, "-nodefaults", "-display", "none", "-serial", "stdio"]
        command += ["-no-reboot", "-kernel", KERNEL, "-initrd", INITRD, "-append", line]
        command += ["-drive", f"file={DISK},format=raw,if=virtio,cache=unsafe"]
        command += ["-netdev", "tap,id=net,ifname=tap0,script=no,downscript=no"]
        command += ["-device", "virtio-net-pci,netdev=net,romfile="]
        command += ["-virtfs", f"local,path={self._share},mount_tag=share,security_model=none"]
        self.console = self._folder / "console.log"
        with self.console.open("w") as log:
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)

    def __exit__(self, *failure):
        try:
            self.process.communicate(b"\n", timeout=300)
        finally:
            self.process.kill()
            self.process.wait()
