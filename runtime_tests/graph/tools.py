"""The tools that users run on a model after exporting it, each from one file to another."""

import functools
import warnings

import onnx.inliner
import onnxruntime
import onnxslim
from onnxconverter_common import float16 as common_float16
from onnxruntime import quantization
from onnxruntime.quantization.shape_inference import quant_pre_process
from onnxruntime.transformers import float16 as runtime_float16
from onnxruntime.transformers.optimizer import optimize_model

import l2norm


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.batches = iter([feeds])

    def get_next(self):
        return next(self.batches, None)


def _opset(model):
    return next(entry.version for entry in model.opset_import if not entry.domain)


def _pre_process(source, target, feeds):
    # Its symbolic step fails on a stock ReduceL2 whose axes are an input.
    quant_pre_process(source, target, skip_symbolic_shape=_opset(onnx.load(source)) >= 18)


def _static(source, target, feeds, **options):
    quantization.quantize_static(source, target, Calibration(feeds), **options)


def _dynamic(source, target, feeds):
    quantization.quantize_dynamic(source, target, weight_type=quantization.QuantType.QUInt8)


def _float16(converter, source, target, feeds, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about each epsilon that it rounds
        onnx.save(converter.convert_float_to_float16(onnx.load(source), **options), target)


def _optimised(source, target, feeds, kernel=False):
    """A target that ends in .ort is saved in that format."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(target), 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(source, l2norm.ort.register(options) if kernel else options)


def _transformers(source, target, feeds):
    optimize_model(str(source), opt_level=1).save_model_to_file(str(target))


def _slim(source, target, feeds):
    onnx.save(onnxslim.slim(onnx.load(source)), target)


def _inline(source, target, feeds):
    onnx.save(onnx.inliner.inline_local_functions(onnx.load(source)), target)


def _newer_opset(source, target, feeds):
    model = onnx.load(source)
    onnx.save(onnx.version_converter.convert_version(model, max(_opset(model), 21)), target)


_qdq = functools.partial(_static, quant_format=quantization.QuantFormat.QDQ)
_operators = functools.partial(
    _static,
    quant_format=quantization.QuantFormat.QOperator,
    activation_type=quantization.QuantType.QUInt8,
)
_runtime16 = functools.partial(_float16, runtime_float16)
_common16 = functools.partial(_float16, common_float16)
_with_library = functools.partial(_optimised, kernel=True)

PIPELINES = {
    "pre-process": [_pre_process],
    "pre-process, QDQ": [_pre_process, _qdq],
    "pre-process, QOperator": [_pre_process, _operators],
    "pre-process, dynamic": [_pre_process, _dynamic],
    "QDQ": [_qdq],
    "QOperator": [_operators],
    "dynamic": [_dynamic],
    "float16": [_runtime16],
    "float16, float32 ends": [functools.partial(_runtime16, keep_io_types=True)],
    "common float16": [_common16],
    "optimised, float16": [_optimised, _runtime16],
    "optimised, common float16": [_optimised, _common16],
    "optimised": [_optimised],
    "optimised with the library": [_with_library],
    "transformers optimiser": [_transformers],
    "onnxslim": [_slim],
    "inlined, onnxslim": [_inline, _slim],
    "inlined, float16": [_inline, _runtime16],
    "inlined, common float16": [_inline, _common16],
    "version converter": [_newer_opset],
    "ort": [_optimised],
    "ort with the library": [_with_library],
}


def through(pipeline, model, feeds, folder):
    """The path of the file that comes out."""
    folder.mkdir()
    onnx.save(model, path := folder / "0.onnx")
    for number, tool in enumerate(PIPELINES[pipeline], start=1):
        source, path = path, folder / f"{number}.{'ort' if pipeline.startswith('ort') else 'onnx'}"
        tool(source, path, feeds)
    return path
