"""Keras on torch, with validation."""

import os

os.environ["KERAS_BACKEND"] = "torch"
import keras
import numpy

x = numpy.random.randn(40_000, 64).astype("float32")
layers = [keras.layers.Dense(256, activation="relu") for _ in range(2)]
model = keras.Sequential([*layers, keras.layers.Dense(1, activation="sigmoid")])
model.compile("adam", "binary_crossentropy")
model.fit(x, x[:, 0] > x[:, 1], batch_size=64, epochs=14, validation_split=0.2, verbose=0)
