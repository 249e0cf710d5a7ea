"""A limit on memory as a container has one, for machines that give tests no cgroup."""

import contextlib
import threading

import psutil


def resident_bytes(processes):
    """Sum resident memory but for pages of files, which the kernel reclaims before it kills."""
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
    """Kill the processes and fail the test if they grow by more than `room` bytes together."""
    before = resident_bytes(find_processes())
    stop = threading.Event()
    growths = [0]

    def watch():
        while not stop.wait(0.005) and growths[-1] <= room:
            processes = find_processes()
            growths.append(resident_bytes(processes) - before)
            if growths[-1] > room:
                for process in processes:
                    process.kill()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        stop.set()
        watcher.join()
        assert max(growths) <= room, f"they were killed after growing by {max(growths):,} bytes"
