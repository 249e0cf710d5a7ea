"""Builds what the guest needs. This comes before the tests, whose network has no way out."""

import os
import shutil
import sys

from support.guest import CACHE
from support.guest.disk import build_disk
from support.guest.images import build_images
from support.programs import find_programs

PROGRAMS = ("qemu-system-x86_64", "debootstrap", "buildah", "ip", "mkfs.ext4", "micromamba")

if missing := [name for name in PROGRAMS if not shutil.which(name)]:
    sys.exit(f"the kubelet's tests need {', '.join(missing)}: see tests/e2e/kubelet/README.md")
if os.geteuid():
    sys.exit("the kubelet's tests need root, for debootstrap and a network namespace")
CACHE.mkdir(exist_ok=True)
find_programs()
build_disk()
build_images()
