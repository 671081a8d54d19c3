"""A script gives the same results, output and files under Leaselet as under `ProcessPoolExecutor`."""

import ast
import os
from collections import Counter

import pytest

from tests.differential.scripts import INGREDIENTS, WAYS, generate, run, source_of

SEEDS = int(os.environ.get("DIFFERENTIAL_SEEDS", 6))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_generated_script_behaves_as_under_a_process_pool(tmp_path, seed):
    ingredients, source = generate(seed)
    expected = run(tmp_path / "pool", ingredients, source, "pool")
    assert (expected["code"], expected["err"]) == (0, "")
    assert run(tmp_path / "leaselet", ingredients, source, "leaselet") == expected


@pytest.fixture(scope="module")
def everything(cluster, tmp_path_factory):
    """One script with every ingredient, on a cluster that was started elsewhere."""
    source = source_of(INGREDIENTS, [(call, WAYS[0]) for one in INGREDIENTS for call in one.calls])
    seen = run(tmp_path_factory.mktemp("script"), INGREDIENTS, source, "leaselet", cluster.env)
    assert (seen["code"], seen["err"]) == (0, "")
    return seen


@pytest.mark.parametrize("ingredient", INGREDIENTS, ids=lambda one: one.name)
def test_each_ingredient_gives_the_right_values(everything, ingredient):
    results = dict(line.split(" -> ", 1) for line in everything["out"] if " -> " in line)
    for call, expected in ingredient.calls.items():
        # Text also stands for a value that has no literal.
        assert results[call] in (repr(expected), expected)


def test_the_right_things_are_printed_logged_and_written(everything):
    assert [line for line in everything["out"] if " -> " not in line] == ["é" * 50_000, "from C"]
    assert (everything["log.out"], everything["ledger.out"]) == (
        "NOTICE app ann has '***'\nINFO root 100%\nERROR app ünïcode\n",
        "row",
    )


def test_no_two_ingredients_define_one_name():
    def defined(source):
        statements = ast.parse(source).body
        targets = (target for node in statements if isinstance(node, ast.Assign) for target in node.targets)
        assigned = {
            n.id for t in targets for n in ast.walk(t) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
        }
        return assigned | {node.name for node in statements if isinstance(node, (ast.FunctionDef, ast.ClassDef))}

    counts = Counter(name for one in INGREDIENTS for name in defined(one.source))
    assert [name for name, count in counts.items() if count > 1] == []
