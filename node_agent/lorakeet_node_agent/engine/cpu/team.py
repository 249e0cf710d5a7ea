"""The compiled kernels, and the threads that run them."""

import weakref
from ctypes import CDLL

from lorakeet_node_agent.engine.cpu.abi import declare


class Team:
    """The thread that calls is one of its members."""

    def __init__(self, library: CDLL, threads: int) -> None:
        self.library = declare(library)
        self.handle: int = library.new_team(threads)
        # At exit, the engine's thread may be amid a step.
        weakref.finalize(self, library.delete_team, self.handle).atexit = False
