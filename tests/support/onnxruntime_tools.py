"""onnxruntime's optimisers and quantiser. Each tool takes a model's file, one to write, and inputs for calibration."""

from support.no_telemetry import onnxruntime
from support.pytorch import imported


def graph_optimiser(level="EXTENDED"):
    def tool(source, result, feeds):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
        options.optimized_model_filepath, options.log_severity_level = str(result), 4
        onnxruntime.InferenceSession(str(source), options, providers=["CPUExecutionProvider"])

    return tool


def transformer_optimiser(*, level=0, half=False):
    def tool(source, result, feeds):
        from onnxruntime.transformers.optimizer import optimize_model

        if level:
            imported("torch")  # onnxruntime asks it for the kind of GPU.
        model = optimize_model(str(source), "bert", opt_level=level)
        if half:
            model.convert_float_to_float16(keep_io_types=True)
        model.save_model_to_file(str(result))

    return tool


def dynamic_quantiser(**options):
    def tool(source, result, feeds):
        from onnxruntime import quantization

        # The quantiser cannot infer the types that fused operators give.
        quantization.quantize_dynamic(source, result, extra_options={"DefaultTensorType": 1}, **options)

    return tool


def static_quantiser(form, **options):
    def tool(source, result, feeds):
        from onnxruntime import quantization

        class Reader(quantization.CalibrationDataReader):
            batches = iter([feeds])

            def get_next(self):
                return next(self.batches, None)

        types = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(source, result, Reader(), **types, **options)

    return tool


def rewritten(source, folder, feeds, *tools):
    """The file that the tools give, one after another."""
    for number, tool in enumerate(tools):
        tool(source, result := folder / f"{number}.onnx", feeds)
        source = result
    return source
