"""One rank's link to its agent. It has threads of its own, so no step ever waits for it."""

import logging
import mmap
import os
import socket
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from lorakeet_connector.copier import Copier
from lorakeet_connector.messages import Channel, Copied, Copy, Done, Hello, Load, Save

log = logging.getLogger("vllm.lorakeet")


class AgentLink:
    """Serves one agent at a time. Without one, every transfer ends at once, with nothing loaded."""

    def __init__(self, path: Path, hello: Hello, copier: Copier) -> None:
        self.ended: deque[tuple[Load | Save, int]] = deque()
        """Each transfer that has ended, with the number of blocks that were loaded."""
        self._hello = hello
        self._copier = copier
        self._channel: Channel | None = None
        self._pending: dict[str, Load | Save] = {}
        self._lock = threading.Lock()
        self._announcer = ThreadPoolExecutor(1, "lorakeet-announce", copier.prepare_thread)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        path.chmod(0o600)  # Whoever connects can read every tenant's KV.
        self._listener.listen()
        threading.Thread(target=self._accept, name="lorakeet-copy", daemon=True).start()

    def announce(self, transfers: Sequence[Load | Save]) -> None:
        """Tell the agent of transfers, once the steps launched so far have left their blocks."""
        self._announcer.submit(self._announce, transfers, self._copier.fence())

    def _announce(self, transfers: Sequence[Load | Save], wait: Callable[[], None]) -> None:
        wait()
        with self._lock:
            if (channel := self._channel) is None:
                self.ended.extend((transfer, 0) for transfer in transfers)
                return
            self._pending.update((transfer.request, transfer) for transfer in transfers)
        for transfer in transfers:
            channel.send(transfer)

    def _accept(self) -> None:
        self._copier.prepare_thread()
        while True:
            channel = Channel(self._listener.accept()[0])
            try:
                self._serve(channel)
            except Exception:
                log.exception("the link to Lorakeet's agent has failed")
            channel.close()
            with self._lock:
                self._channel = None
                self.ended.extend((transfer, 0) for transfer in self._pending.values())
                self._pending.clear()

    def _serve(self, channel: Channel) -> None:
        """Serve an agent until it goes. Its memory is freed as this returns and unmaps it."""
        channel.send(self._hello)
        _, descriptors, _, _ = socket.recv_fds(channel.socket, 1, 1)
        if not descriptors:
            return
        mapping = mmap.mmap(descriptors[0], 0)
        os.close(descriptors[0])
        memory = torch.frombuffer(mapping, dtype=torch.uint8)
        with self._lock:
            self._channel = channel
        for message in channel:
            match message:
                case Copy():
                    self._copier.copy(message, memory)
                    channel.send(Copied())
                case Done(request, loaded):
                    with self._lock:
                        self.ended.append((self._pending.pop(request), loaded))
