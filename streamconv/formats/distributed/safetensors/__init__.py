"""Ranks that torch's HuggingFaceStorageWriter saved as safetensors, as NeMo AutoModel, NeMo-RL and torchtitan do."""
