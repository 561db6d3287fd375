"""Files in and out: fxlathe's checkpoints, Hugging Face folders and gemma.cpp's files."""
