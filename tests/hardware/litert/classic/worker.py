"""The child process that hosts the classic GPU delegate, which MediaPipe's wheel links in.

It needs only the wheel's native module, and the NumPy 1 that this was built against. Arrays
therefore travel as bytes.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys
from pathlib import Path

from tflite_tac.process import serve

_INFERENCE = """
node {{
  calculator: "InferenceCalculator" input_stream: "TENSORS:inputs" output_stream: "TENSORS:outputs"
  options {{ [mediapipe.InferenceCalculatorOptions.ext] {{
    model_path: {path} delegate {{ gpu {{ {options} }} }} }} }}
}}"""
_FEED = """
input_stream: "matrix{0}"
node {{ calculator: "TensorConverterCalculator"
  input_stream: "MATRIX:matrix{0}" output_stream: "TENSORS:input{0}" }}"""
_SPLIT = """
node {{ calculator: "SplitTensorVectorCalculator" input_stream: "outputs" {}
  options {{ [mediapipe.SplitVectorCalculatorOptions.ext] {{ {} }} }} }}"""
_READ = """
output_stream: "floats{0}"
node {{ calculator: "TensorsToFloatsCalculator"
  input_stream: "TENSORS:output{0}" output_stream: "FLOATS:floats{0}" }}"""
_JOIN = 'node {{ calculator: "ConcatenateTensorVectorCalculator" {} output_stream: "inputs" }}'


def _native_module(folder):
    """The package around it would import plotting and vision libraries."""
    (path,) = Path(folder, "mediapipe", "python").glob("_framework_bindings*.so")
    spec = importlib.util.spec_from_file_location("_framework_bindings", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Worker:
    def start(self, folder):
        sys.path.insert(0, folder)
        os.environ["EGL_PLATFORM"] = "surfaceless"
        self.mediapipe = _native_module(folder)

    def load(self, path, quantized):
        """Only MediaPipe's other way into the delegate, its "advanced" one, takes quantized ops."""
        options = "use_advanced_gpu_api: true" if quantized else ""
        text = 'input_stream: "inputs"' + _INFERENCE.format(path=json.dumps(path), options=options)
        self._graph(text, [], [])

    def run(self, path, inputs, output_count):
        """Each input and output is the bytes of FLOAT32 values."""
        import numpy as np

        streams = " ".join(f'input_stream: "input{at}"' for at in range(len(inputs)))
        text = "".join(map(_FEED.format, range(len(inputs)))) + _JOIN.format(streams)
        text += _INFERENCE.format(path=json.dumps(path), options="")
        text += _SPLIT.format(
            " ".join(f'output_stream: "output{at}"' for at in range(output_count)),
            " ".join(f"ranges {{ begin: {at} end: {at + 1} }}" for at in range(output_count)),
        )
        text += "".join(map(_READ.format, range(output_count)))
        matrices = [np.frombuffer(data, np.float32).reshape(-1, 1) for data in inputs]
        outputs = self._graph(text, matrices, range(output_count))
        return [np.array(values, np.float32).tobytes() for values in outputs]

    def _graph(self, text, matrices, outputs):
        graph, found = self.mediapipe.calculator_graph.CalculatorGraph(graph_config=text), {}

        def keep(name, packet):
            found[name] = self.mediapipe._packet_getter.get_float_list(packet)

        for at in outputs:
            graph.observe_output_stream(f"floats{at}", keep)
        graph.start_run()
        for at, matrix in enumerate(matrices):
            packet = self.mediapipe._packet_creator.create_matrix(matrix).at(0)
            graph.add_packet_to_input_stream(f"matrix{at}", packet)
        graph.close()
        return [found[f"floats{at}"] for at in outputs]

    def answer(self, method, *arguments):
        """An error's text or None, and the result."""
        try:
            return None, getattr(self, method)(*arguments)
        except Exception as error:
            return str(error) or type(error).__name__, None


if __name__ == "__main__":
    serve(Worker().answer)
