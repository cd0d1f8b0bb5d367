import re

import pytest
from processes import output_of


@pytest.mark.slow
def test_a_real_model_keeps_its_perplexity(tuning_folder):
    printed = output_of("examples/language_model.py", "--tokens", 12)

    def row(label):
        return map(
            float, re.search(rf"^{label}.*?  +([\d.]+) +([\d.]+)", printed, re.MULTILINE).groups()
        )

    assert int(re.search(r"\((\d+) tokens\)", printed)[1]) > 3000
    original, converted = row("perplexity")
    assert converted != original and abs(converted / original - 1) < 0.04
    original, converted = row("weight memory")
    assert converted < 0.65 * original
    assert "blue" in re.search(r"^FP8: .*", printed, re.MULTILINE)[0]
    assert list(tuning_folder.glob("*.json"))
