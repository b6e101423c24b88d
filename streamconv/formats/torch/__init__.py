"""Read and write the files of torch.save, without importing torch."""
