from fxlathe.compression.text import read_calibration, read_chunks, read_text

__all__ = ["read_calibration", "read_chunks", "read_text"]
