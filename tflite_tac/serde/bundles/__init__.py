"""Files that hold several models: MediaPipe's .task, and LiteRT-LM's .litertlm."""
