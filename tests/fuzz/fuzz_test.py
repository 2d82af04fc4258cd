"""No parser breaks a promise of its target on a fixed series of damaged inputs."""

import subprocess

import pytest

from tests.fuzz.corpus import SEEDS, write_corpus
from tests.support.server import baton_binary

NUM_MUTANTS = {"checkpoint": 300, "gguf": 500}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("target", SEEDS)
def test_damaged_inputs(target, tmp_path):
    corpus, last_input = tmp_path / "corpus", tmp_path / "last-input"
    num_seeds = write_corpus(target, corpus)
    num_mutants = NUM_MUTANTS.get(target, 2000)
    tool = baton_binary().parents[1] / "test-bin/fuzz_seeded"
    result = subprocess.run(
        [tool, target, corpus, str(num_mutants), last_input], capture_output=True, errors="replace"
    )
    assert result.returncode == 0, f"on {last_input}:\n{result.stderr}"

    # Inputs that are all refused, or all accepted, would reach little.
    seeds_accepted, mutants_accepted = map(int, result.stdout.split())
    assert seeds_accepted > num_seeds / 2
    assert 0 < mutants_accepted < num_mutants
