import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from lorakeet_core.config.overrides import (
    LIVE_SETTINGS,
    as_settings,
    configured,
    overridden,
    validate_overrides,
)
from lorakeet_core.config.settings import KvSettings, PoolSettings
from lorakeet_core.quantities import (
    duration_text,
    format_seconds,
    parse_duration,
    parse_size,
    size_text,
)

KV = {"fast": {"path": "/kv", "dailyWriteBudget": "1Ti"}}
POOL = PoolSettings.model_validate({"model": "m", "kv": KV})


def test_every_tier_setting_but_a_path_is_live_and_has_help():
    tiers = KvSettings().model_dump(by_alias=True, exclude={"restore"})
    fixed = {"path", "maxSize"}
    keys = {f"kv.{tier}.{name}" for tier, own in tiers.items() for name in own.keys() - fixed}
    assert LIVE_SETTINGS.keys() == keys
    assert all(setting.help for setting in LIVE_SETTINGS.values())


@given(st.integers(0, 2**60), st.integers(0, 10**12))
def test_a_spelling_reads_back_exactly(size, milliseconds):
    assert parse_size(size_text(size)) == size
    assert round(1000 * parse_duration(duration_text(milliseconds / 1000))) == milliseconds


@pytest.mark.parametrize(
    ("key", "typed", "spelled"),
    [
        ("kv.ram.size", " 1536 MiB ", "1.5Gi"),
        ("kv.ram.size", "1.1Gi", "1.1Gi"),
        ("kv.ram.size", "1181116006", "1.1Gi"),
        ("kv.ram.size", "8", "8"),
        ("kv.fast.dailyWriteBudget", "300GB", "300G"),
        ("kv.fast.ttl", "7d", "168h"),
        ("kv.fast.ttl", "7", "7s"),
        ("kv.ram.size", 2**30, "1Gi"),
        ("kv.ram.size", "10G", "10G"),
        ("kv.ram.slots", "12", 12),
        ("kv.fast.ttl", "90m", "1h30m"),
        ("kv.fast.dailyWriteBudget", "None", "none"),
        ("kv.device.size", "auto", "auto"),
        ("kv.fast.enabled", True, True),
    ],
)
def test_a_value_has_one_spelling(key, typed, spelled):
    assert validate_overrides(POOL, {key: typed}) == ({key: spelled}, {})


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("kv.ram.size", "4Gb", "'4Gb' is ambiguous: write 4GB or 4GiB"),
        ("kv.ram.size", "-1", "is not a size"),
        ("kv.ram.size", "1e30", "at most 1Ei"),
        ("kv.ram.size", "none", "is not a size"),
        ("kv.ram.slots", "0", "greater than or equal to 1"),
        ("kv.ram.slots", "1.5", "not a whole number"),
        ("kv.ram.slots", "²", "not a whole number"),
        ("kv.ram.slots", True, "not a whole number"),
        ("kv.ram.slots", "9" * 5000, "at most 1,000,000,000"),
        ("kv.ram.slots", "0" * 19 + "12", "at most 20 digits"),
        ("kv.ram.enabled", "yes", "true or false"),
        ("kv.fast.ttl", "0.0001", "a ttl of 0 would keep nothing"),
        ("kv.fast.ttl", "soon", "is not a duration"),
        ("kv.cold.enabled", True, "set kv.cold.path"),
        ("kv.fast.path", "/etc", "no setting that can change live"),
        ("kv.ram.sise", "1Gi", "did you mean 'kv.ram.size'"),
    ],
)
def test_a_bad_value_is_refused_by_its_key(key, value, cause):
    usable, refusals = validate_overrides(POOL, {key: value, "kv.ram.minTokens": 1})
    assert usable == {"kv.ram.minTokens": 1} and cause in refusals[key] and len(refusals) == 1


def test_the_lines_for_a_config_file_mean_what_the_overrides_do():
    overrides = {"kv.ram.size": "1000", "kv.fast.dailyWriteBudget": "none", "kv.fast.ttl": "1m"}
    tiers = yaml.safe_load(yaml.safe_dump(as_settings(overrides)))
    kv = {tier: KV.get(tier, {}) | own for tier, own in tiers.items()}
    assert PoolSettings.model_validate({"model": "m", "kv": kv}) == overridden(POOL, overrides)
    assert configured(overridden(POOL, overrides)) == configured(POOL) | overrides | {
        "kv.ram.size": "1k"
    }


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0, "0 ms"), (0.00042, "0.42 ms"), (0.00999, "10 ms"), (0.9996, "1 s"), (1234.5, "1,234 s")],
)
def test_seconds_for_people(seconds, text):
    assert format_seconds(seconds) == text


def test_on_vllm_only_the_devices_size_cannot_change_live():
    usable, refusals = validate_overrides(
        POOL.model_copy(update={"engine": "vllm"}), configured(POOL)
    )
    assert list(refusals) == ["kv.device.size"] and "vLLM fixes" in refusals["kv.device.size"]
    assert usable.keys() == configured(POOL).keys() - refusals.keys()
