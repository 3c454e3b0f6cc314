"""The one YAML reader: what it makes of the tags that PyYAML writes."""

import pytest

from policyfuzz_services.domain.errors import LimitError, SetupError
from policyfuzz_services.runtime.yaml_files import PythonObject, read_training_config, read_yaml

NUMPY_SCALAR = """!!python/object/apply:numpy.core.multiarray.scalar
  - !!python/object/apply:numpy.dtype {args: [f8, false, true]}
  - !!binary AAAAAAAA+D8="""


@pytest.fixture
def write(tmp_path):
    def write(text):
        (file := tmp_path / "config.yml").write_text(text)
        return file

    return write


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("!!python/tuple [1, 2]", [1, 2]),
        ("!!python/object/apply:builtins.slice [1, null, 2]", slice(1, None, 2)),
        ("!!python/object/apply:collections.OrderedDict [[[a, 1]]]", {"a": 1}),
        (NUMPY_SCALAR, 1.5),
        ("!!python/name:lab.terms.height ''", PythonObject("lab.terms.height")),
    ],
)
def test_a_python_tag_is_read_only_where_a_trainer_wrote_the_file(write, text, value):
    file = write(f"key: {text}")
    assert read_training_config(file) == read_yaml(file, python_tags=True) == {"key": value}
    with pytest.raises(SetupError, match=r"config\.yml, line 1"):
        read_yaml(file)


def test_a_tag_that_names_a_function_does_not_call_it(write, tmp_path):
    folder = tmp_path / "made"
    config = read_training_config(write(f"key: !!python/object/apply:os.mkdir ['{folder}']"))
    assert config == {"key": PythonObject("os.mkdir", [str(folder)])}
    assert not folder.exists()


@pytest.mark.parametrize(
    ("text", "settings"), [("", {}), ("- - [a, 1]\n  - [b, 2]", {"a": 1, "b": 2})]
)
def test_a_training_config_may_be_empty_or_a_list_of_pairs(write, text, settings):
    assert read_training_config(write(text)) == settings


def test_a_repeated_key_is_refused_since_readers_differ_on_its_value(write):
    with pytest.raises(SetupError, match='duplicate key "normalize"'):
        read_training_config(write("normalize: false\nnormalize: true"))


def test_a_training_config_that_is_no_mapping_or_a_loop_is_refused(write):
    with pytest.raises(SetupError, match="keys and values"):
        read_training_config(write("[1, 2]"))
    with pytest.raises(LimitError):
        read_training_config(write("a: &loop {b: *loop}"))
