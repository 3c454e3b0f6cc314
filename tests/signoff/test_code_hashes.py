"""The hashes by which a stored result knows the user's code."""

import sys

import pytest

from policyfuzz_services.runtime.identity import CodeHashes


def test_hashes_follow_imports_without_running_them(tmp_path):
    package = tmp_path / "own_package"
    (package / "parts").mkdir(parents=True)
    (package / "__init__.py").write_text("raise SystemExit")
    (package / "main.py").write_text("import scipy.stats\ndef act():\n    from .parts import leg\n")
    (package / "parts" / "leg.py").write_text("LENGTH = 1\n")
    (package / "train.py").write_text("")
    hashes = CodeHashes([f"{package / 'main.py'}:act"], {})
    assert sorted(hashes.code) == ["own_package", "own_package.main", "own_package.parts.leg"]
    assert list(hashes.libraries) == ["scipy"] and "own_package" not in sys.modules
    (package / "parts" / "leg.py").write_bytes(b"LENGTH = 1\r\n")
    assert CodeHashes([f"{package / 'main.py'}:act"], {}).code == hashes.code


@pytest.mark.parametrize(
    "line", ['register("Cart-v0", entry_point="own_cart:Cart")', 'import_module("own_cart")']
)
def test_hashes_follow_a_module_that_is_named_in_a_string(tmp_path, line):
    (tmp_path / "own_ids.py").write_text(line)
    (tmp_path / "own_cart.py").write_text("")
    hashes = CodeHashes([f"{tmp_path / 'own_ids.py'}:Cart-v0"], {})
    assert sorted(hashes.code) == ["own_cart", "own_ids"]


def test_a_live_function_is_known_by_its_code_and_its_constants():
    def hashed(gain):
        return CodeHashes(["live:agent"], {"live:agent": lambda x: gain * x}).code["live:agent"]

    assert hashed(1) == hashed(1) != hashed(2)
