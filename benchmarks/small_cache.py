"""Runs `lorakeet`, except that SIGUSR1 makes the router's tokenizer cache a plain LRU of 32."""

import gc
import signal

from lorakeet_cli.main import main
from lorakeet_router.inference.models import Models

SIZE = 32


def shrink(*_):
    (models,) = (found for found in gc.get_objects() if type(found) is Models)
    models._residents = dict
    models.cache._resident = dict
    models.cache.capacity = lambda: SIZE
    models.cache.keep_only(())


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, shrink)
    main()
