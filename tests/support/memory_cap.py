"""A limit on memory as a container has one, for machines that give tests no cgroup."""

import contextlib
import threading

import psutil


def resident_bytes(processes):
    """Without pages of files, which the kernel would reclaim before it killed anything."""
    total = 0
    own_command = psutil.Process().cmdline()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            # Between fork and exec, a child shows all of this process's memory as its own.
            if process.cmdline() not in ([], own_command):
                memory = process.memory_info()
                total += memory.rss - memory.shared
    return total


@contextlib.contextmanager
def memory_cap(find_processes, room):
    """Kills them all if they grow by more than `room` bytes together."""
    before = resident_bytes(find_processes())
    stop = threading.Event()
    growths = [0]

    def watch():
        while not stop.wait(0.005) and growths[-1] <= room:
            processes = find_processes()
            growths.append(resident_bytes(processes) - before)
            for process in processes if growths[-1] > room else ():
                process.kill()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        stop.set()
        watcher.join()
        assert max(growths) <= room, f"they were killed after growing by {max(growths):,} bytes"
