"""Loops that run side by side until they are told to stop."""

import contextlib
import threading
import traceback


@contextlib.contextmanager
def side_by_side(history, loops):
    """Run each loop in a thread, with an Event that tells it to stop, and yield the threads."""
    stop = threading.Event()

    def run(loop):
        try:
            loop(stop)
        except Exception:
            history.crashes.append(traceback.format_exc())

    threads = [threading.Thread(target=run, args=(loop,), daemon=True) for loop in loops]
    for thread in threads:
        thread.start()
    try:
        yield threads
    finally:
        stop.set()
        for thread in threads:
            thread.join()
