"""Sizes and durations, as people write them."""

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from lorakeet_cli.options import DrainSeconds
from lorakeet_cli.simulator.profile import Profile
from lorakeet_core.config.layers import build_settings
from lorakeet_core.quantities import duration_text, parse_duration, parse_size, size_text

DAY = 86400


def test_sizes():
    sizes = {"300GB": 3 * 10**11, "300 gb": 3 * 10**11, "20 GiB": 20 * 2**30, "1.5tib": 3 * 2**39}
    sizes |= {"8B": 8, "8 bytes": 8, "2KB": 2000, "2kB": 2000, "1EB": 10**18, "1E3": 1000}
    assert {text: parse_size(text) for text in sizes} == sizes


def test_durations():
    durations = {"7d": 7 * DAY, "7 days": 7 * DAY, "2W": 14 * DAY, "1y": 365 * DAY, "7": 7}
    durations |= {"1h 30m": 5400, "1d12h": 1.5 * DAY, "5 min": 300, "1m1ms": 60.001, 1e-7: 1e-7}
    assert {text: parse_duration(text) for text in durations} == durations


@pytest.mark.parametrize("text", ["5m", "4g", "8K", "1Gb", "1 Gib", "2gi"])
def test_an_ambiguous_size_is_refused_with_both_meanings(text):
    with pytest.raises(ValueError, match=r"ambiguous: write (\d[KMG])B or \1iB$"):
        parse_size(text)


def test_a_capital_m_is_neither_minutes_nor_months():
    with pytest.raises(ValueError, match="ambiguous: write 1m for minutes"):
        parse_duration("1M")


@pytest.mark.parametrize("value", ["", "1,5", "1 5", "8b", "1h30", "1mo", "-1", True, float("nan")])
def test_what_is_neither(value):
    for parse in (parse_size, parse_duration):
        with pytest.raises(ValueError, match="is not a"):
            parse(value)


@given(st.integers(1, 999), st.integers(0, 999), st.sampled_from(["k", "G", "Mi", "Gi", "Ti"]))
def test_a_size_comes_back_no_longer_than_it_was_typed(whole, thousandths, unit):
    typed = f"{whole}.{thousandths:03}".rstrip("0").removesuffix(".") + unit
    back = size_text(parse_size(typed))
    assert len(back) <= len(typed) and parse_size(back) == parse_size(typed)


def test_days_are_written_as_days():
    assert duration_text(7.5 * DAY) == "7d12h"


def test_files_flags_and_profiles_read_them():
    document = {"pools": {"default": {"idleAfter": "2 hours"}}, "sources": {"maxSize": "2 GB"}}
    flags = ["kv.fast.ttl=7d", "kv.ram.size=20 GiB"]
    settings = build_settings(document, flags, model="m", default_model="m")
    pool = settings.pool("default")
    assert (pool.idle_after, pool.kv.fast.ttl) == (7200, 7 * DAY)
    assert (settings.sources.max_size, pool.kv.ram.size) == (2 * 10**9, 20 * 2**30)
    profile = Profile.model_validate({"step": "7ms", "prefillToken": "32us", "deviceBytes": "9GB"})
    assert (profile.step, profile.prefill_token, profile.device_bytes) == (7e-3, 32e-6, 9 * 10**9)

    def drain(drain_seconds: DrainSeconds = 110):
        print(drain_seconds)

    (app := typer.Typer()).command()(drain)
    for text, seconds in {"2 min": 120, "2d": 2 * DAY, "0.5": 0.5}.items():
        assert float(CliRunner().invoke(app, [f"--drain-seconds={text}"]).output) == seconds
