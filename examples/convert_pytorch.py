"""Convert a PyTorch model, then mend and check it. Needs litert-torch and torchvision."""

import litert_torch
import torch
import torchvision
from ship import ship

model = torchvision.models.resnet18(weights=None).eval()
litert_torch.convert(model, (torch.randn(1, 3, 224, 224),)).export("converted.tflite")
ship("converted.tflite", "resnet18.tflite")
