import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcpower.predict.tokens import MAX_TOKENS, script_tokens


def test_programs_and_modules_are_kept_in_order():
    script = b"""#!/bin/bash
#SBATCH -N 2
module load GROMACS/2023.1 cuda
cd "$SLURM_SUBMIT_DIR"
OMP_NUM_THREADS=4 srun -n 8 --mpi=pmix \\
    /opt/bin/gmx_mpi mdrun -s in.tpr > out.log 2>&1 && python3 plot.py
"""
    assert script_tokens(script) == ("module:gromacs", "module:cuda", "srun", "gmx_mpi", "python3")


@pytest.mark.parametrize(
    "script",
    [
        "export TOKEN=hunter2",
        "TOKEN=hunter2 solver",
        "solver --password hunter2",
        "solver --password \\\n hunter2",
        "solver --password \\\r\n hunter2",
        "solver 'a\nhunter2\n'",
        'solver "a \\" ;\nhunter2"',
        "solver 'never closed\nhunter2",
        'solver "$(fetch "a\nhunter2\n")"',
        "solver a\\;hunter2",
        "KEYS=(\nhunter2\n)",
        "login <<END\nhunter2\nEND",
        "login <<< hunter2",
        "> hunter2 solver",
        "solver &> hunter2",
        "# hunter2; hunter2",
        "srun --comment hunter2 solver",
        "case $1 in\na|hunter2) solver;;\nesac",
        "if [[ $1 =~ a|hunter2 ]]; then solver; fi",
        "#!/usr/bin/env python3\nhunter2 = 1",
        "exit 0\nhunter2",
    ],
)
def test_arguments_and_values_are_never_kept(script):
    assert not any("hunter2" in token for token in script_tokens(script.encode()))


def test_another_language_gives_only_its_interpreter():
    assert script_tokens(b"#!/usr/bin/env python3\nimport torch\n") == ("python3",)


@settings(derandomize=True, max_examples=200)
@given(st.binary() | st.text(" \n'\"\\;|&<>()`#$=ab").map(str.encode))
def test_any_bytes_give_a_few_short_tokens(script):
    tokens = script_tokens(script * 50)
    assert len(tokens) <= MAX_TOKENS
    assert all(len(token) <= 40 and token.isprintable() for token in tokens)
