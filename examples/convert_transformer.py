"""Convert the encoder of Flan-T5, and save some real inputs with PyTorch's outputs for them.

python examples/convert_transformer.py
"""

import litert_torch
import numpy as np
import torch
import transformers

NAME = "google/flan-t5-small"
SENTENCES = ["Yes.", "Translate to German: the ferry will leave an hour early tomorrow."]


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = transformers.T5EncoderModel.from_pretrained(NAME)

    def forward(self, input_ids, attention_mask):
        return self.encoder(input_ids, attention_mask).last_hidden_state


tokenizer, model = transformers.AutoTokenizer.from_pretrained(NAME), Encoder().eval()
batch = tokenizer(SENTENCES, padding="max_length", max_length=32, return_tensors="pt")
# The GPU has no INT64. Each row is one sample, with a batch of 1.
samples = {name: batch[name].int()[:, None] for name in ("input_ids", "attention_mask")}
calls = [{name: rows[at] for name, rows in samples.items()} for at in range(len(SENTENCES))]

litert_torch.convert(model, sample_kwargs=calls[0]).export("encoder.tflite")
np.savez("samples.npz", **{name: rows.numpy() for name, rows in samples.items()})
with torch.no_grad():
    np.savez("expected.npz", np.stack([model(**call).numpy() for call in calls]))
