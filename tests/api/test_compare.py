import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlathe


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.quiet, self.loud = nn.Linear(64, 64), nn.Linear(64, 64)
        self.dropout = nn.Dropout()

    def forward(self, x, attention_mask=None):
        return {"sum": self.dropout(self.quiet(x) + 3 * self.loud(x)), "count": torch.tensor(1)}


@pytest.fixture
def pair():
    dense = Branches()
    return dense, fxlathe.compress(copy.deepcopy(dense), weights="int5")


def test_the_figures_are_those_of_the_outputs(pair):
    x = torch.randn(6, 50, 64)
    report = fxlathe.compare(*pair, x.split(2))
    assert all(model.training for model in pair)
    right, near = (model.eval()(x)["sum"].detach() for model in pair)
    cosines = F.cosine_similarity(near, right, dim=-1)
    assert report.error == pytest.approx(float((near - right).norm() / right.norm()), rel=1e-4)
    assert report.max_error == pytest.approx(float((near - right).abs().max()), rel=1e-4)
    assert report.cosine == pytest.approx(float(cosines.mean()), abs=1e-6)
    assert report.min_cosine == pytest.approx(float(cosines.min()), abs=1e-6)


def test_layers_are_ranked_by_their_effect_on_the_outputs(pair):
    report = fxlathe.compare(*pair, [torch.randn(2000, 64)])
    loud, quiet = report.layers
    assert (loud.name, loud.layout) == ("loud.weight", "int5:64x64:g64:h64")
    assert loud.error == pytest.approx(quiet.error, rel=0.1)
    assert loud.share == pytest.approx(0.9, abs=0.02) and loud.share + quiet.share == pytest.approx(
        1
    )
    assert "loud.weight" in str(report).splitlines()[2]
    assert json.loads(json.dumps(report.to_dict()))["layers"][1]["name"] == "quiet.weight"


def test_padding_is_left_out(pair):
    x, mask = torch.randn(2, 8, 64), torch.arange(8) < torch.tensor([[8], [3]])
    padded = fxlathe.compare(*pair, [{"x": x.where(mask[..., None], 1e4), "attention_mask": mask}])
    bare = fxlathe.compare(*pair, [x[mask]])
    assert padded.error == pytest.approx(bare.error, rel=1e-4)
    errors = [{layer.name: layer.error for layer in report.layers} for report in (padded, bare)]
    assert errors[0] == pytest.approx(errors[1], rel=1e-4)


def test_a_mask_inside_a_dict_argument_counts(pair):
    class Features(nn.Sequential):
        def forward(self, features):
            return self[0](features["x"])

    x, mask = torch.randn(2, 8, 64), torch.arange(8) < torch.tensor([[8], [3]])
    features = {"x": x.where(mask[..., None], 1e4), "attention_mask": mask}
    padded = fxlathe.compare(*map(Features, pair), [(features,)])
    assert padded.max_error == pytest.approx(fxlathe.compare(*pair, [x[mask]]).max_error)


def test_equal_models_have_no_error(pair):
    report = fxlathe.compare(pair[0], copy.deepcopy(pair[0]), [torch.randn(3, 64)])
    assert (report.error, report.min_cosine, report.layers) == (0, 1, ())


def test_the_dense_model_must_still_be_dense(pair):
    for first in (pair[1], copy.deepcopy(pair[1])):
        with pytest.raises(ValueError, match="deepcopy"):
            fxlathe.compare(first, pair[1], [torch.randn(3, 64)])


def test_outputs_of_another_shape_are_refused(pair):
    with pytest.raises(ValueError, match="differ in shape"):
        fxlathe.compare(nn.Linear(64, 3), pair[1], [torch.randn(3, 64)])
