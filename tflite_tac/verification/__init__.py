"""`verify`: run two models in LiteRT on the same inputs, and compare their outputs."""
