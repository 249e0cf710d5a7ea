"""A real engine whose device holds one prompt of the tiny model, over the tiers named."""

import itertools
from dataclasses import replace

from lorakeet_core.protocol.block_keys import block_keys
from lorakeet_node_agent.kv.options import DiskOptions, RamOptions, TierOptions
from support.engines import run_engine
from support.models import BLOCK_BYTES, random_prompt

DEVICE_BLOCKS = 12
PROMPT = random_prompt(165)
CACHED = 160
LARGE = 2**24
_seeds = itertools.count(1000)


def tiered(model, folder, names, dtype="float32", device_blocks=DEVICE_BLOCKS, **options):
    """Options under a tier's name are that tier's."""
    own = {name: {"size": LARGE} | options.pop(name, {}) for name in names}
    tiers = TierOptions(
        RamOptions(**own.pop("ram", {})),
        tuple(DiskOptions(name, folder / name, **disk) for name, disk in own.items()),
        **{"always_restore": True} | options,
    )
    size = device_blocks * BLOCK_BYTES // (1 if dtype == "float32" else 2)
    return run_engine(model, kv_bytes=size, tiers=tiers, dtype=dtype)


def changed(options, **changes):
    """As in `tiered`, options under a tier's name are that tier's."""
    ram = replace(options.ram, **changes.pop("ram", {}))
    disks = tuple(replace(disk, **changes.pop(disk.name, {})) for disk in options.disks)
    return replace(options, ram=ram, disks=disks, **changes)


def ask(driver, prompt=PROMPT, count=8, slot=None, **options):
    return driver.run(driver.request(prompt, count, slot, **options))[0]


def crowd(driver, prompts=1):
    """Run prompts that each fill the device, and wait until what they evicted is written."""
    for _ in range(prompts):
        ask(driver, random_prompt(DEVICE_BLOCKS * 16 - 1, next(_seeds)), 1)
        wait_for_writes(driver)


def wait_for_writes(driver):
    disks = [disk for disk in driver.engine.kv_cache.store.disks if not disk.is_failing]
    driver.until(lambda: all(not disk.unwritten and disk.writer.is_idle for disk in disks))


def keys_of(prompt=PROMPT, slot=None):
    return block_keys(f"slot {slot}".encode(), prompt)


def holders(driver, key):
    kv_cache = driver.engine.kv_cache
    on_device = ["device"] * (kv_cache.device.find(key) is not None)
    return on_device + [tier.name for tier in kv_cache.store.tiers if tier.find(key)]


def push_down_to(driver, name, prompt=PROMPT, slot=None):
    """Crowd the cache until no tier above the named one has any of the prompt."""
    for _ in range(30):
        if holders(driver, keys_of(prompt, slot)[0])[:1] == [name]:
            return
        crowd(driver)
    raise AssertionError(f"it never got to {name}: {driver.tiers}")


def files_in(folder):
    return sorted(folder.rglob("*.lkv"))


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
