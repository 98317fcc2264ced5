import onnx
import pytest

import l2norm
from l2norm import spec
from runtime_tests.exporter.modules import assert_matches, fused_nodes, randn
from runtime_tests.exporter.spellings import NEAR_MISSES, SPELLINGS, TRAPS

_THROUGH_FLOAT16 = {"between_casts", "mixed_precision"}


def export_and_compare(name, model, shape, path, dynamo):
    x = randn(*shape)
    report = l2norm.export(model, (x,), path, dynamo=dynamo)
    onnx.checker.check_model(path, full_check=True)
    for factor in (1, -1, 1e-4, 1e-7, 1e-11, 0):
        assert_matches(
            path, model, x * factor, tolerance=2e-3 if name in _THROUGH_FLOAT16 else 1e-5
        )
    return report


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_fused(name, path, dynamo):
    model, shape, epsilons, axes, count = SPELLINGS[name]
    report = export_and_compare(name, model, shape, path, dynamo)
    assert len(report.sites) == len(fused_nodes(path)) == count
    assert not report.refusals
    expected = spec.Attributes(axes, **epsilons)
    for site in report.sites:
        assert site.attributes.epsilons == pytest.approx(expected.epsilons, rel=1e-6, abs=0)
    found = report.sites[0].attributes.axes
    assert spec.axis_span(found, len(shape)) == spec.axis_span(axes, len(shape))


@pytest.mark.parametrize("name", TRAPS)
def test_each_trap_is_right_or_reported(name, path, dynamo):
    if name == "in_a_branch" and not dynamo:
        with pytest.raises(RuntimeError):  # PyTorch cannot trace torch.cond.
            export_and_compare(name, *TRAPS[name], path, dynamo)
        return
    report = export_and_compare(name, *TRAPS[name], path, dynamo)
    assert report.sites or report.refusals


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_each_near_miss_is_left_alone(name, path, dynamo):
    assert not export_and_compare(name, *NEAR_MISSES[name], path, dynamo).sites
    assert not fused_nodes(path)
    assert not onnx.load(path).functions
