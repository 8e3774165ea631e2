"""One parser reads every duration, and refuses an ambiguous one."""

import pytest

from llmb_run.config.durations import AmbiguousDuration, parse_duration

JOB = "-w pretrain_llama3.1_tiny -d fp32 --scale 1"
# Where `{}` goes, and whether sbatch's short forms are documented there.
PLACES = {
    "prune --older-than {}": False,
    "jobs --since {}": False,
    "jobs --until {}": False,
    "report --format prometheus --max-age {}": False,
    "accept --dry-run --duration {}": False,
    "accept --dry-run --queue-time {}": False,
    f"tune {JOB} --sweep-env X=a,b --dry-run --trial-time {{}}": False,
    f"submit {JOB} --dry-run --set time_limit={{}}": True,
}


@pytest.mark.parametrize("as_sbatch", [False, True])
def test_the_common_forms(as_sbatch):
    for text in ("90m", "1h30m", "1H30M", "1h 30min", "1.5h", "5400s", "1:30:00", "0-01:30:00"):
        assert parse_duration(text, as_sbatch=as_sbatch) == 5400, text
    for text, expected in {"2w": 1_209_600, "3 days": 259_200, "1.1h": 3960, "0.2s": 1}.items():
        assert parse_duration(text, as_sbatch=as_sbatch) == expected
    for text in ("", "h", "-1h", "1m1h", "1h1h", "1h30", "1e3s", "٣h", "9" * 400 + "d", "1:2:3:4"):
        with pytest.raises(ValueError, match="must be a time such as"):
            parse_duration(text, as_sbatch=as_sbatch)


def test_the_short_forms_of_the_sbatch_manual_hold_only_for_sbatch():
    forms = {"30": 1800, "1:30": 90, "2-3": 183_600, "2-3:04": 183_840}
    for text, expected in forms.items():
        assert parse_duration(text, as_sbatch=True) == expected
        with pytest.raises(ValueError, match=r"ambiguous|must be"):
            parse_duration(text)


def test_an_ambiguous_one_is_refused_with_its_spellings():
    for text, spellings in {
        "3M": "3min for minutes or 90d for months",
        "3m": "3min for minutes or 90d for months",
        "2 months": "60d",
        "1y": "365d",
        "1:30": "1h30m or 1m30s",
        "30": "30s, 30min, 30h or 30d",
    }.items():
        with pytest.raises(AmbiguousDuration, match=f"Write {spellings}"):
            parse_duration(text, may_be_months=True)
    assert parse_duration("3m") == parse_duration("3min", may_be_months=True) == 180
    assert parse_duration("30m", may_be_months=True) == 1800


@pytest.mark.slow
@pytest.mark.parametrize(("line", "as_sbatch"), PLACES.items())
def test_every_flag_reads_the_same(install, line, as_sbatch):
    site = install()
    for text in ("1h30m", "1:30:00"):
        site.call(line.format(text))
    assert "3min for minutes" in site.call(line.format("3M"), code=1).err
    site.call(line.format("20"), code=0 if as_sbatch else 1)
