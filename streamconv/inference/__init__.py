"""Running a model for `sample`: in numpy and float32 with the weights streamed, or else through transformers."""
