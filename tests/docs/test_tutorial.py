"""The tutorial works when it is followed from top to bottom, and prints what it shows."""

import re

from tests.docs import stage
from tests.docs.pages import ROOT, samples_of

END_OF_STEP = "-- end of step --"
CLOCK = re.compile(r"^\d\d:\d\d:\d\d ")
# The PEAK and SUGGESTED columns of a summary, and the process id that ends a row of the status.
MEASURED = re.compile(r"(?<=MiB) \d+MiB \d+MiB(?= (-|\d+ out of memory)$)|(?<= local) \d+$")


def stable_lines(text):
    """Returns the lines without what varies between runs: times, column widths and measured values."""
    return {MEASURED.sub("", CLOCK.sub("", " ".join(line.split()))) for line in text.splitlines() if line.strip()}


def test_the_tutorial_prints_what_it_shows(processes, tmp_path):
    steps, shown = [], {}
    for sample in samples_of(ROOT / "docs/start/tutorial.md"):
        if sample.mark == stage.TUTORIAL_STEP:
            steps.append(f"{sample.code}echo '{END_OF_STEP}'\n")
        elif sample.mark == stage.TUTORIAL_OUTPUT:
            shown[len(steps) - 1] = sample
        else:
            assert sample.mark in stage.TUTORIAL_FILES, sample
            (tmp_path / sample.mark.split()[-1]).write_text(sample.code)

    printed = stage.shell(tmp_path, "".join(steps) + "wait $!").split(END_OF_STEP)

    assert shown
    for step, sample in shown.items():
        assert stable_lines(sample.code) - stable_lines(printed[step]) == set(), f"{sample}\n{printed[step]}"
    assert "shards-2" in (tmp_path / "run.html").read_text()
