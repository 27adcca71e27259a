"""Convert a Keras model, then mend and check it. Needs tensorflow."""

import tensorflow as tf
from ship import ship

model = tf.keras.applications.MobileNetV2(weights=None)
converter = tf.lite.TFLiteConverter.from_keras_model(model)
ship(converter.convert(), "mobilenet.tflite")
