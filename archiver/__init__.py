"""Pack a bundle into an archive, start TorchServe, and swap archives."""
