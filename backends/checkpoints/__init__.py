"""Checkpoint files: safetensors, .npy and .npz."""
