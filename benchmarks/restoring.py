"""Times one prompt's way back from a tier, inside the engine."""

import gc
import time

from figures import ratios, report
from raw_read import RawReader


def seconds_to_first_token(driver, prompt):
    started = time.perf_counter()
    (result,) = driver.run(driver.request(prompt, 1))
    return time.perf_counter() - started, result


def empty_the_device(driver):
    """Evict as a prompt that needs the whole device would, without the wait for its prefill."""
    kv_cache = driver.engine.kv_cache
    emptied = []

    def empty():
        blocks = kv_cache.device.acquire([], kv_cache.device.count)
        kv_cache.before_overwriting(blocks)
        kv_cache.release([], blocks, [], None)
        emptied.append(True)

    driver.engine._commands.put(empty)
    driver.until(lambda: emptied and not kv_cache.store.stager.lane.tasks)
    driver.flush()


def seconds_to_restore(driver, prompt, tier):
    """Time from the engine's hearing of the request to its having every block on the device."""
    before = driver.tiers[tier]
    request = driver.request(prompt, 1)
    started = time.perf_counter()
    driver.engine.expect(request)
    driver.until(lambda: driver.tiers[tier].hit_tokens > before.hit_tokens)
    seconds = time.perf_counter() - started
    driver.engine.abort(request.id)
    assert driver.tiers[tier].hit_tokens - before.hit_tokens == (len(prompt) - 1) // 16 * 16
    return seconds, driver.tiers[tier].read_bytes - before.read_bytes


def disk_bandwidth(driver, prompt, folder, rounds):
    """Compare restoring with a raw read. The folder must hold only the prompt's files."""
    ours = []
    raw = []
    reader = RawReader()
    files = list(folder.rglob("*.lkv"))
    gc.freeze()  # As an agent does.
    for _ in range(rounds + 1):
        empty_the_device(driver)
        seconds, size = seconds_to_restore(driver, prompt, "fast")
        ours.append(size / seconds / 1e9)
        raw.append(sum(file.stat().st_size for file in files) / reader.seconds(files) / 1e9)
    print(f"Restoring {len(prompt) - 1} tokens, {size / 1e6:.0f} MB, from disk")
    report("Lorakeet", ours[1:], "GB/s")
    report("raw read", raw[1:], "GB/s")
    report("ratio", ratios(ours[1:], raw[1:]), "x")
