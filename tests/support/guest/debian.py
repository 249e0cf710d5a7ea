"""Makes the root folder of a small Debian system, for an image or for the guest."""

import shutil
import subprocess


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, **options)


def bootstrap(root, *packages):
    shutil.rmtree(root, ignore_errors=True)
    # In a mount namespace, no mount outlives a failure, where deleting the folder would follow it.
    options = ["--variant=minbase", f"--include={','.join(packages)}"]
    run("unshare", "--mount", "debootstrap", *options, "bookworm", root)
    run("chroot", root, "apt-get", "clean")
    return root
