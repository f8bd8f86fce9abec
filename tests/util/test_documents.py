import pydantic
import pytest
import yaml

from sharded_tbe._util.documents import Section, parse_yaml


def test_keys_are_text_and_exponents_are_numbers():
    assert parse_yaml("{on: 1e-8, 7: -2E3}") == {"on": 1e-8, "7": -2000.0}


def test_a_repeated_key_is_refused_with_its_line():
    with pytest.raises(yaml.YAMLError, match=r"(?s)the key 'a' appears twice.*line 3"):
        parse_yaml("a: 1\nb: 2\na: 3\n")


def test_a_merged_key_may_be_overridden():
    assert parse_yaml("a: &a {x: 1, z: 2}\nb: {<<: *a, x: 3}")["b"] == {"x": 3, "z": 2}


def test_a_document_cannot_build_python_objects():
    with pytest.raises(yaml.YAMLError):
        parse_yaml("!!python/name:os.getcwd")


class Rate(Section):
    lr: float = 0.1


@pytest.mark.parametrize("fields", [{"rate": 1}, {"lr": float("inf")}])
def test_a_section_refuses_unknown_keys_and_infinities(fields):
    with pytest.raises(pydantic.ValidationError):
        Rate(**fields)
