"""The child process that runs the graph behind MediaPipe's FaceLandmarker, on the CPU."""

import json

from tests.hardware.litert.classic.worker import Worker
from tflite_tac.process import serve

# With no least confidence it finds a face in any picture, so the test needs no photograph.
_GRAPH = """
input_stream: "image" output_stream: "landmarks" output_stream: "blendshapes"
node {{
  calculator: "mediapipe.tasks.vision.face_landmarker.FaceLandmarkerGraph"
  input_stream: "IMAGE:image"
  output_stream: "NORM_LANDMARKS:landmarks" output_stream: "BLENDSHAPES:blendshapes"
  options {{ [mediapipe.tasks.vision.face_landmarker.proto.FaceLandmarkerGraphOptions.ext] {{
    base_options {{ model_asset {{ file_name: {path} }} }}
    face_detector_graph_options {{ num_faces: 1 min_detection_confidence: 0 }}
    face_landmarks_detector_graph_options {{ min_detection_confidence: 0 }}
  }} }}
}}"""


class Landmarker(Worker):
    def detect(self, path):
        """The landmarks and the blendshapes of one face, each as a serialized message."""
        import numpy as np

        native, found = self.mediapipe, {}
        graph = native.calculator_graph.CalculatorGraph(
            graph_config=_GRAPH.format(path=json.dumps(path))
        )

        def keep(name, packet):
            (found[name],) = native._packet_getter._get_serialized_proto_list(packet)

        for name in ("landmarks", "blendshapes"):
            graph.observe_output_stream(name, keep)
        graph.start_run()
        pixels = np.random.RandomState(0).randint(0, 256, (128, 128, 3), np.uint8)
        image = native._packet_creator._create_image_from_pixel_data(
            native.image_frame.ImageFormat.SRGB, pixels, True
        )
        graph.add_packet_to_input_stream("image", image.at(0))
        graph.close()
        return found


if __name__ == "__main__":
    serve(Landmarker().answer)
