import pytest

from fxlathe.compression.options import Options


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weigths": "int8"}, "'weigths' is not a valid option.*'weights'.*'split'"),
        ({"weights": "q4"}, "'q4' is not a valid format for weights.*'int4'"),
        ({"weights": ["int8"]}, "not a valid format"),
        ({"overrides": {"*": 8}}, "8 is not a valid format for the override '\\*'"),
        ({"overrides": ["*"]}, "overrides must be a dict"),
        ({"hadamard": True}, "True is not a valid value of hadamard.*'prerotated'"),
        ({"split": 2}, "split must be a dict"),
        ({"split": {"pieces": 2}}, "'pieces' is not a valid key of split.*'in_max_splits'"),
        ({"split": {"in_max_splits": 0}}, "in_max_splits must be a whole number"),
        ({"bits": float("nan")}, "bits must be a positive number"),
        ({"bits": 4.5, "weights": "int4"}, "Give one of them"),
        ({"placements": "auto"}, "placements needs the option mesh"),
        ({"mesh": (2,)}, "mesh must be a DeviceMesh"),
        ("int8", "options must be a dict"),
    ],
)
def test_errors_name_the_fix(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Options.parse(options)


def test_a_later_edit_of_the_callers_dicts_changes_nothing():
    overrides, split = {"a": "int8"}, {"in_max_splits": 2}
    options = Options.parse({"overrides": overrides, "split": split})
    overrides["a"], split["in_max_splits"] = "int4", 0
    assert options.format_for(["a"]) == "int8" and options.split == {"in_max_splits": 2}
    with pytest.raises(AttributeError):
        options.weights = "int4"


@pytest.mark.parametrize(
    ("weights", "expected"), [("int4", "int8"), ("int6", "int8"), ("bf16", "bf16"), (None, None)]
)
def test_vocabularies_stay_at_least_a_byte_wide(weights, expected):
    assert Options(weights).format_for(["embed.weight"], vocabulary=True) == expected


def test_the_last_matching_override_decides():
    options = Options("int4", overrides={"layers.*": "int8", "*.0.*": None, "head.weight": "int5"})
    assert options.format_for(["layers.1.fc.weight"]) == "int8"
    assert options.format_for(["layers.0.fc.weight"]) is None
    assert options.format_for(["embed.weight", "head.weight"], vocabulary=True) == "int5"
    assert options.format_for(["other.weight"]) == "int4"
