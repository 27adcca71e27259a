"""Convert pretrained PyTorch networks for the benchmarks, as an ordinary user would.

    python benchmarks/convert_networks.py FOLDER [NAME ...]

For each it writes NAME.tflite, and a realistic input as NAME.npz. It downloads the weights from
Hugging Face, and needs litert-torch, transformers and scikit-image. It does not need tflite-tac.
"""

import argparse
from pathlib import Path

import litert_torch
import numpy as np
import skimage
import torch
import transformers

SENTENCE = "Rain is likely in the hills tomorrow, so the ferry will leave an hour early."
TOKENS = 32
SAMPLE_RATE = 16_000


def text(repository, padding_side="right"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository, padding_side=padding_side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(SENTENCE, padding="max_length", max_length=TOKENS, return_tensors="pt")
    return {name: batch[name].int() for name in ("input_ids", "attention_mask")}


def prompt(repository):
    """Generation pads on the left, so the first rows of a causal mask are wholly masked."""
    return text(repository, padding_side="left")


def photograph(repository):
    pixels = skimage.transform.resize(skimage.data.coffee(), (224, 224))
    normalized = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return {"pixel_values": torch.tensor(normalized.transpose(2, 0, 1)[None].copy()).float()}


def sound(repository):
    """Two seconds of a rising, pulsing tone with overtones, over faint noise."""
    time = np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE
    tone = sum(np.sin(2 * np.pi * k * (140 + 30 * time) * time) / k for k in range(1, 12))
    wave = 0.1 * tone * np.sin(5 * time) ** 2 + np.random.default_rng(1).normal(0, 2e-3, time.size)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(repository)
    features = extractor(wave, sampling_rate=SAMPLE_RATE, return_tensors="pt")
    name = extractor.model_input_names[0]
    return {name: features[name].float()}


# The repository, the class that loads it, and what it takes.
NETWORKS = {
    "bert": ("google-bert/bert-base-uncased", "AutoModel", text),
    "distilbert": ("distilbert/distilbert-base-uncased", "AutoModel", text),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", text),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", "AutoModel", text),
    "t5-small-encoder": ("google-t5/t5-small", "T5EncoderModel", text),
    "flan-t5-small-encoder": ("google/flan-t5-small", "T5EncoderModel", text),
    "flan-t5-base-encoder": ("google/flan-t5-base", "T5EncoderModel", text),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM", prompt),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", prompt),
    "resnet-50": ("microsoft/resnet-50", "AutoModelForImageClassification", photograph),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification", photograph),
    "dinov2": ("facebook/dinov2-small", "AutoModel", photograph),
    "whisper-encoder": ("openai/whisper-tiny", "WhisperModel", sound),
    "wav2vec2": ("facebook/wav2vec2-base-960h", "AutoModelForCTC", sound),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, **inputs):
        return self.network(**inputs)[0]


def convert(name, folder):
    repository, loader, make_inputs = NETWORKS[name]
    network = getattr(transformers, loader).from_pretrained(repository, dtype=torch.float32)
    network.config.use_cache = False
    network = network.encoder if loader == "WhisperModel" else network
    inputs = make_inputs(repository)
    converted = litert_torch.convert(FirstOutput(network).eval(), sample_kwargs=inputs)
    converted.export(str(folder / f"{name}.tflite"))
    np.savez(folder / f"{name}.npz", **{key: value.numpy() for key, value in inputs.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(NETWORKS), help=", ".join(NETWORKS))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for each in arguments.names:
        convert(each, arguments.folder)
