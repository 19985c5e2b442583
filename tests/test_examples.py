"""The examples run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

DIGITS = Path(__file__).parent.parent / "examples" / "digits.py"


def digits_accuracy(*arguments):
    output = subprocess.check_output([sys.executable, DIGITS, *arguments], text=True)
    return float(re.search(r"Test accuracy: ([\d.]+)%", output)[1])


def test_digits_reaches_97_percent():
    assert digits_accuracy() >= 97


def test_digits_only_guesses_before_training():
    assert digits_accuracy("--epochs", "0", "--seed", "1") < 30
