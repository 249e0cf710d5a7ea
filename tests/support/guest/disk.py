"""Makes the guest's disk, once. It keeps the layers that the guest has pulled."""

import shutil

from support.guest import CACHE
from support.guest.debian import bootstrap, run
from support.programs import PACKAGES as CONDA_PACKAGES

DISK = CACHE / "disk.img"
KERNEL = CACHE / "vmlinuz"
INITRD = CACHE / "initrd.img"
# The cloud kernel is smaller, but cannot mount the host's folder.
PACKAGES = "linux-image-amd64 udev kmod containerd runc containernetworking-plugins iptables"
PACKAGES += " iproute2 conntrack"
# All else that the guest does at boot comes from the host's folder, so it needs no new disk.
INIT = """#!/bin/sh
export PATH=/usr/local/bin:/usr/sbin:/usr/bin
mount -o remount,rw /
modprobe -a 9pnet_virtio 9p
mkdir -p "$SHARE"
mount -t 9p -o trans=virtio,msize=512000,cache=mmap share "$SHARE"
exec bash "$FOLDER/boot.sh"
"""


def build_disk():
    if DISK.exists():
        return
    root = bootstrap(CACHE / "guest", *PACKAGES.split())
    conda = ["--yes", "--quiet", "--override-channels", "--channel=conda-forge"]
    conda += [CONDA_PACKAGES["kube-apiserver"], "coredns"]
    run("micromamba", "create", f"--prefix={CACHE}/programs", *conda)
    for name in ("kubelet", "kube-proxy", "coredns"):
        shutil.copy(CACHE / "programs/bin" / name, root / "usr/local/bin")
    (root / "sbin/guest-init").write_text(INIT)
    (root / "sbin/guest-init").chmod(0o755)
    shutil.copy(root / "vmlinuz", KERNEL)
    shutil.copy(root / "initrd.img", INITRD)
    unfinished = DISK.with_suffix(".part")
    run("mkfs.ext4", "-q", "-F", "-d", root, unfinished, "80G")
    unfinished.rename(DISK)
    for folder in (root, CACHE / "programs"):
        shutil.rmtree(folder)
